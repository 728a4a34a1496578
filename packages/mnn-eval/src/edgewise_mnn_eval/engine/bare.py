"""MNN's own loop with the shipped settings, for `edgewise bench`."""

import random
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from edgewise_core.bench.loop import Lap, UnfitError
from edgewise_mnn_eval.engine.llm import create
from edgewise_mnn_eval.engine.tokenizer import read_header
from edgewise_mnn_eval.files.folder import ModelFolder

# Any id of the vocabulary would not do: some stand for pictures.
_WORDS = (
    "The ferry left at 7:45, in fog, with nine passengers and a crate of bees. Nobody on board "
    "knew why the captain kept checking his watch, or what def parse(text): was meant to return."
)


class MnnLoop:
    name = "MNN's own loop"

    def __init__(self, folder: ModelFolder, threads: int) -> None:
        config = {**folder.config, **_never_stopping(folder.config, read_header(folder)[1])}
        if kind := config.get("speculative_type"):
            raise UnfitError(
                f"what speculative_type={kind} gains depends on the text, so it is left off"
            )
        # MNN would trust what another model left in the app's folder for mapped weights.
        self._scratch = tempfile.TemporaryDirectory(prefix="edgewise-")
        config.update(thread_num=threads, tmp_path=self._scratch.name)
        self._llm = create(folder, config)
        self._words = self._llm.tokenizer_encode(_WORDS)

    def lap(self, prompt_tokens: int, new_tokens: int) -> Lap:
        llm, prompt = self._llm, random.Random(0).choices(self._words, k=prompt_tokens)
        llm.reset()
        llm.generate_init()
        started = time.perf_counter()
        # Each of its steps draws a token and runs it.
        count = len(llm.generate(prompt, new_tokens))
        seconds = time.perf_counter() - started
        # Reading the context crashes on text that ends inside a character.
        llm.set_context({"generate_str": ""})
        context = llm.get_context()
        if context["all_seq_len"] != prompt_tokens + new_tokens:
            raise UnfitError(f"MNN's loop ended after {count} of {new_tokens} tokens")
        drawing = context["sample_us"] / 1e6
        decoding = context["decode_us"] / 1e6 + drawing
        return Lap(seconds - decoding + drawing / max(count, 1), decoding, count)


def _never_stopping(config: Mapping[str, Any], stop_ids: list[int]) -> dict[str, Any]:
    """The same sampler, without the stop tokens. Only the type `mixed` can ban any."""
    changes: dict[str, Any] = {"banned_tokens": [*config.get("banned_tokens", []), *stop_ids]}
    if (kind := config.get("sampler_type", "mixed")) != "mixed":
        last = [config.get("penalty_sampler", "greedy")] if kind == "penalty" else []
        changes.update(sampler_type="mixed", mixed_samplers=[kind, *last])
    return changes
