"""What runs in the worker that holds the shipped model, once it has answered."""

from typing import cast

import numpy as np
import torch

from edgewise_core.backend import Model
from edgewise_core.generation.answer import Answer, Options
from edgewise_core.generation.prompts import Prompt
from edgewise_et_eval.engine.callee import CalleeEngine
from edgewise_et_eval.generation.values import KEPT_ROWS, Seen, Trace


def trace(model: Model, prompt: Prompt, options: Options, answer: Answer) -> Trace:
    callee, tokens = cast(CalleeEngine, model.engine).callee, answer.tokens[: KEPT_ROWS.answer]
    embeddings, seen = None, []
    if embedder := callee.embedder:
        ids = torch.tensor([answer.prompt_tokens + tokens[:-1]], dtype=callee.inputs[0][1])
        with torch.no_grad():
            embeddings = embedder(ids)[0].float().cpu().numpy()
        for number, picture in enumerate(prompt.images):
            image, pixels = picture.read(), None
            tiles = embedder.preprocessor.tiles(image)
            if embedder.encoder and embedder.encoder.takes_bytes:
                (image,) = tiles  # with its border, which the source would crop instead
            else:
                pixels = np.stack([embedder.preprocessor.pixels(tile) for tile in tiles])
            features = embedder.gallery.embedding(number)
            seen.append(Seen(image=image, pixels=pixels, features=features))
    assert answer.logits is not None
    return Trace(
        text=prompt.text(None, None),
        chat=not options.raw,
        template_args=options.chat_template_args,
        prompt=answer.prompt_tokens,
        answer=tokens,
        seen=seen,
        embeddings=embeddings,
        logits=answer.logits,
        prefill_rows=len(answer.logits) - len(tokens) + 1,
        quantised=callee.quantised,
    )
