"""What runs in the worker that holds the source model: plain transformers, on the same input."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from edgewise_core.chat import in_parts
from edgewise_core.engine import Logits
from edgewise_core.errors import ModelError
from edgewise_core.generation.answer import Answer
from edgewise_core.logits import kl_divergence
from edgewise_core.source.model import SourceModel
from edgewise_core.vision.gallery import Embeddings
from edgewise_et_eval.generation.values import FLOAT_ATOL, Check, Parting, Stage, Trace

QUANTISED_KL = 2.0
"""The default bound of a quantised model. Answers of a poor but sound 4-bit file reach 0.7."""
# One token of a sound file can reach 12 nats, so the default never judges fewer than these.
_FEWEST_ROWS = 8


def compare(
    folder: Path, threads: int, trace: Trace, answer: Answer, atol: float | None, kl: float | None
) -> Check:
    """The source is fed the model's answer, so one pass gives its greedy choice at every step."""
    source, processor = _load(folder, threads)
    if trace.seen and not source.sees:
        raise ModelError("The reference takes text only. Give the model that was exported.")
    if (size := source.model.config.get_text_config().vocab_size) != trace.logits.shape[1]:
        raise ModelError(
            f"The model's vocabulary has {trace.logits.shape[1]:,} tokens and the reference's has "
            f"{size:,}. Give --reference the model that was exported."
        )
    atol = FLOAT_ATOL if atol is None and not trace.quantised else atol
    bounds = _Bounds(atol, kl, QUANTISED_KL if kl is None and trace.quantised else None)
    run = _Source(source, processor, trace)
    other_prompt = run.prompt_difference()
    # Two different prompts have only their last rows in common.
    skipped = trace.prefill_rows - 1 if other_prompt else 0
    ours, prefill = trace.logits[skipped:], trace.prefill_rows - skipped
    theirs = run.logits(run.embeddings, len(ours))

    failures = bounds.broken(theirs, ours, prefill)
    stage: Stage | None = None
    if other_prompt:
        failures, stage = [other_prompt, *failures], "preprocessing"
    elif failures:
        stage = "decoder"
        for name, embeddings in run.handovers():
            if bounds.broken(theirs, run.logits(embeddings, len(ours)), prefill):
                stage = name
                break
    if not answer.text.strip():
        failures.append("the answer is empty")
    differences = np.abs(ours - theirs).max(axis=1)
    return Check(
        answer=answer,
        prefill_max_diff=float(differences[:prefill].max()),
        decode_max_diff=float(differences[prefill:].max(initial=0)),
        kl=float(kl_divergence(theirs, ours).mean()),
        first_difference=run.parting(theirs[prefill - 1 :]),
        stages=({} if other_prompt else run.distances()) | {"decoder": _distance(ours, theirs)},
        atol=bounds.atol,
        max_kl=bounds.default_kl or bounds.kl,
        failures=failures,
        diverges_at=stage,
    )


@functools.cache
def _load(folder: Path, threads: int) -> tuple[SourceModel, Any]:
    source = SourceModel(folder, threads)
    if not source.sees:
        return source, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    processor.image_processor = source.image_processor
    return source, processor


@dataclass(frozen=True)
class _Bounds:
    atol: float | None
    kl: float | None
    default_kl: float | None

    def broken(self, theirs: Logits, ours: Logits, prefill: int) -> list[str]:
        failures = []
        differences = np.abs(ours - theirs).max(axis=1)
        if self.atol is not None and not differences.max() <= self.atol:
            late = differences[:prefill].max() <= self.atol
            name, rows = ("decode", differences) if late else ("prefill", differences[:prefill])
            failures.append(f"{name} logits differ by {rows.max():.3g}, over {self.atol:g}")
        if self.kl is not None and not (kl := kl_divergence(theirs, ours).mean()) <= self.kl:
            failures.append(f"the KL is {kl:.3g}, over {self.kl:g}")
        if bound := self.default_kl:
            # The source soon learns to repeat what a broken model repeats, and the mean then falls.
            each = kl_divergence(theirs, ours)
            means = each.cumsum() / np.maximum(np.arange(1, len(each) + 1), _FEWEST_ROWS)
            if not (kl := means[min(prefill + _FEWEST_ROWS, len(each)) - 1 :].max()) <= bound:
                failures.append(f"the KL reaches {kl:.3g}, over the default --max-kl of {bound:g}")
        return failures


class _Source:
    """The source's own stages for a trace's question."""

    def __init__(self, source: SourceModel, processor: Any, trace: Trace) -> None:
        self._source, self._trace = source, trace
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._pixels = [source.pixels(seen.image, len(seen.features)) for seen in trace.seen]
        self._prompt = self._encode(processor)
        tokens = torch.tensor([*self._prompt, *trace.answer[:-1]])
        self._in_picture = (tokens < 0).numpy()
        with torch.inference_mode():
            table = source.model.get_input_embeddings()
            self.embeddings: Embeddings = table(tokens.clamp(min=0).to(source.device)).cpu().numpy()
        self.embeddings = self._with([source.features(pixels) for pixels in self._pixels])

    def _encode(self, processor: Any) -> list[int]:
        """The prompt's ids, with -1 for each row of a picture."""
        trace, sees = self._trace, self._source.sees
        text, options = trace.text, {}
        if trace.chat and processor.chat_template:
            message = {"role": "user", "content": text}
            text = processor.apply_chat_template(
                [in_parts(message) if sees else message],
                add_generation_prompt=True,
                tokenize=False,
                **trace.template_args,
            )
            bos = self._tokenizer.bos_token
            options["add_special_tokens"] = sees and not (bos and text.startswith(bos))
        if not trace.seen:
            return list(self._tokenizer(text, **options)["input_ids"])
        if hasattr(processor.image_processor, "do_image_splitting"):
            options["do_image_splitting"] = any(len(pixels) > 1 for pixels in self._pixels)
        ids = processor(text=[text], images=[seen.image for seen in trace.seen], **options)
        mark = self._source.model.config.image_token_id
        return [-1 if id_ == mark else int(id_) for id_ in ids["input_ids"][0]]

    def prompt_difference(self) -> str | None:
        ours = [max(-1, token) for token in self._trace.prompt]
        for index, pair in enumerate(zip_longest(ours, self._prompt)):
            if pair[0] != pair[1]:
                mine, other = (
                    "nothing" if n is None else "a picture" if n < 0 else repr(self._spell(n))
                    for n in pair
                )
                return f"the prompt's token {index} is {mine} where the source's is {other}"
        return None

    def logits(self, embeddings: Embeddings, rows: int) -> Logits:
        inputs = torch.from_numpy(embeddings)[None].to(self._source.device)
        with torch.inference_mode():
            result = self._source.model(inputs_embeds=inputs, logits_to_keep=rows, use_cache=False)
        logits: Logits = result.logits[0, -rows:].cpu().numpy()
        return logits

    def handovers(self) -> Iterator[tuple[Stage, Embeddings]]:
        """The decoder's input when the shipped model does all up to a stage, and no more."""
        trace = self._trace
        if self.distances().get("preprocessing"):
            features = [self._source.features(s.pixels) for s in trace.seen if s.pixels is not None]
            yield "preprocessing", self._with(features)
        if trace.seen:
            yield "image encoder", self._with([seen.features for seen in trace.seen])
        if trace.embeddings is not None:
            yield "embedding", trace.embeddings

    def distances(self) -> dict[Stage, float]:
        trace, found = self._trace, dict[Stage, float]()
        if pixels := [seen.pixels for seen in trace.seen if seen.pixels is not None]:
            found["preprocessing"] = _distance(np.concatenate(pixels), np.concatenate(self._pixels))
        if trace.embeddings is not None:
            ours, theirs, rows = trace.embeddings, self.embeddings, self._in_picture
            if trace.seen:
                found["image encoder"] = _distance(ours[rows], theirs[rows])
            found["embedding"] = _distance(ours[~rows], theirs[~rows])
        return found

    def parting(self, logits: Logits) -> Parting | None:
        choices = zip(self._trace.answer, logits.argmax(axis=1).tolist(), strict=True)
        for index, (ours, theirs) in enumerate(choices):
            if ours != theirs:
                return Parting(
                    index=index,
                    token=ours,
                    text=self._spell(ours),
                    source_token=theirs,
                    source_text=self._spell(theirs),
                )
        return None

    def _spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token]))

    def _with(self, features: list[Embeddings]) -> Embeddings:
        embeddings = self.embeddings.copy()
        if features:
            embeddings[self._in_picture] = np.concatenate(features)
        return embeddings


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        raise ModelError(
            f"A stage gives {list(ours.shape)} values and the reference's gives "
            f"{list(theirs.shape)}. Give --reference the model that was exported."
        )
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
