"""MNN's language model runtime as an Engine."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import MNN.llm
import numpy as np

from edgewise_core.engine import Facts, Logits, Segment
from edgewise_core.errors import ModelError
from edgewise_mnn_eval.engine.cut import CutGraph
from edgewise_mnn_eval.engine.tree import Graph
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.settings import FIXED

# MNN gives one row of logits or all. Past this many unwanted rows, a second call costs less.
_SPARE_ROWS = 16
MAX_CALL = 256


class MnnEngine:
    def __init__(self, folder: ModelFolder, threads: int) -> None:
        # First, so that it is freed first: a variable that outlives its model crashes.
        self._output: Any = None
        self.llm = _load(folder, threads)
        self.graph: CutGraph | Graph | None = None
        self._held = 0
        self._all_logits = False
        # Not token 0 alone: a padding token's logits can all be zero.
        row = self._run([0, 1, 2, 3], all_logits=False)
        # MNN does not say whether it found half precision here, but its output does.
        with np.errstate(over="ignore"):
            half = np.array_equal(row.astype(np.float16), row, equal_nan=True)
        self.arithmetic = "float16" if half else "float32"
        self.facts = Facts(
            vocab_size=row.size,
            context_length=folder.context_length,
            max_call=MAX_CALL,
            # Up to MNN 3.0.5, graphs had no logits_index and gave the last row alone.
            all_rows=len(self._run([0, 0], all_logits=True)) == 2,
        )

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        if start == 0:
            self.llm.reset()
        elif start < self._held:
            self.llm.erase_history(start, 0)
        self._held = start
        if rows > 1 and len(tokens) - rows > _SPARE_ROWS:
            self._run(tokens[:-rows], all_logits=False)
            tokens = tokens[-rows:]
        logits = self._run(tokens, all_logits=rows > 1)
        return logits[len(logits) - rows :]

    def forward_tree(
        self, tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]
    ) -> Logits:
        assert self.graph is not None
        return self.graph.tree(tokens, parents, rows)

    def forward_many(self, segments: Sequence[Segment]) -> Logits:
        assert isinstance(self.graph, CutGraph)
        try:
            return self.graph.many(segments).reshape(-1, self.facts.vocab_size)
        except (MemoryError, SystemError, RuntimeError, ValueError) as error:
            raise ModelError(
                "MNN could not run several sequences at once, most likely for lack of memory. "
                "Run them one by one: --no-share for eval, or --batch-size 1 for generate."
            ) from error

    def share_prefix(self, slot: int, source: int, length: int) -> None:
        assert isinstance(self.graph, CutGraph)
        self.graph.slots.share_prefix(slot, source, length)

    def _run(self, tokens: Sequence[int], *, all_logits: bool) -> Logits:
        if all_logits != self._all_logits:
            self.llm.set_config(json.dumps({"all_logits": all_logits}))
            self._all_logits = all_logits
        if len(tokens) > 1:
            # Otherwise MNN takes the call for a decoding step, and clones the graph for its length.
            self.llm.generate_init()
        self._output = None
        try:
            # What `read` returns is borrowed from this, so it is kept until the next call.
            self._output = self.llm.forward([int(token) for token in tokens])
            output = np.asarray(self._output.read())
            logits: Logits = output.reshape(-1, output.shape[-1])
        except (SystemError, RuntimeError, AttributeError, IndexError) as error:
            raise ModelError(
                "MNN could not run the model: memory ran out, or its graph, weights and "
                "llm_config.json do not belong together. Copy or export the model again."
            ) from error
        self._held += len(tokens)
        return logits


def _load(folder: ModelFolder, threads: int) -> Any:
    config = {**folder.config, **FIXED, "thread_num": threads}
    config.pop("chunk_limits", None)
    llm = create(folder, config)
    # Only now: set before loading, it would change attention_mode 10 to 9.
    llm.set_config('{"reuse_kv": true}')
    return llm


def create(folder: ModelFolder, config: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        # MNN gets the settings that we checked in one file, and finds no second one to merge.
        path = Path(scratch).resolve() / "config.json"
        config.update(base_dir=f"{folder.base.resolve()}/", llm_config="already merged")
        path.write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
        # The Python wrapper hides `erase_history` and the result of `load`.
        llm = MNN.llm.create(str(path))._c_obj
    # The graph's size was checked, so a crash here is the tokenizer's. The parent quotes this.
    print(f"Reading {folder.file('tokenizer_file')}", flush=True)
    if not llm.load():
        raise ModelError(
            f"MNN could not load {folder.file('llm_model')} with "
            f"{folder.file('tokenizer_file').name}. Copy or export the model again."
        )
    print(f"Loaded {folder.file('llm_model')}", flush=True)
    return llm
