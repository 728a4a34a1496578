"""A folder that optimum-intel exported, run as it is."""

from collections.abc import Sequence

import numpy as np

from edgewise_core.engine import Facts, Logits, check_tokens
from edgewise_core.errors import ModelError
from edgewise_xpu_gen.ov import runtime
from edgewise_xpu_gen.weights.kinds import EXPORT, NamedModel

_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}
_CURE = "Export it again with `optimum-cli export openvino --task text-generation-with-past`."
# Exports give logits for every token, so a long prompt goes in pieces.
_MAX_CALL = 256


class ExportedEngine:
    def __init__(self, model: NamedModel, device: str, threads: int, precision: str) -> None:
        xml = model.folder / EXPORT
        self.cache_precision = precision
        with runtime.explained(f"load {xml}", _CURE):
            compiled = runtime.compile_model(xml, device, threads, precision)
            self._request = compiled.create_infer_request()
        self._names = [min(port.names & _INPUTS or port.names) for port in compiled.inputs]
        if unknown := [name for name in self._names if name not in _INPUTS]:
            raise ModelError(f"{xml} has an input that is not supported, {unknown[0]}. {_CURE}")
        _, rows, vocab_size = self._infer([0, 0], 0).shape
        cached = bool(self._request.query_state())
        self.facts = Facts(
            vocab_size=vocab_size,
            context_length=model.context_length,
            max_call=_MAX_CALL if cached else None,
            all_rows=rows == 2,
            cached=cached,
        )

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        check_tokens(self.facts, tokens, start)
        logits = self._infer(tokens, start)[0]
        last: Logits = logits[len(logits) - rows :]
        return last

    def _infer(self, tokens: Sequence[int], start: int) -> Logits:
        end = start + len(tokens)
        inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        with runtime.explained("run the model", _CURE):
            if start == 0:
                self._request.reset_state()
            given = {name: inputs[name] for name in self._names}
            return np.asarray(self._request.infer(given, share_outputs=True)["logits"], np.float32)
