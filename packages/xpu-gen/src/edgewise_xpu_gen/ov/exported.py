"""A folder that optimum-intel exported, with its own weights and arithmetic."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgewise_core.engine import Facts, Logits, check_tokens, tree_layout
from edgewise_core.errors import ModelError
from edgewise_core.probes import probe_tokens, rewind_is_exact, tree_is_exact
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_xpu_gen.ov import runtime, surgery
from edgewise_xpu_gen.ov.runtime import ov
from edgewise_xpu_gen.ov.surgery import HIDDEN, WANTED
from edgewise_xpu_gen.weights.kinds import EMBEDDINGS, EXPORT, LANGUAGE

_INPUTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "beam_idx"),
    *("token_type_ids", "visual_pos_masks", "deepstack_visual_embeds"),
    *(HIDDEN, WANTED),
}
_CURE = "Check that the folder is whole, and that this OpenVINO is no older than its exporter's."
_MAX_CALL = 256
_MAX_TREE = 512
_WINDOW_KEY = re.compile(r"(sliding_)?window(_size)?|attention_(chunk|window)_size")


class ExportedEngine:
    def __init__(self, model: Checkpoint, setup: runtime.Setup, *, scoring: bool) -> None:
        sees = not (model.folder / EXPORT).exists()
        xml = model.folder / (LANGUAGE if sees else EXPORT)
        with runtime.explained(f"load {xml}", _CURE):
            network = runtime.core().read_model(xml)
            self._ports = _ports(network, xml.name)
            surgery.add_wanted_rows(network)
            if scoring and "position_ids" in self._ports:
                surgery.add_tree_mask(network)
            network.validate_nodes_and_infer_types()
            self._ports = _ports(network, xml.name)
            self.compiled = runtime.compile_model(network, setup)
            self._request = self.compiled.create_infer_request()
            self._tree_request = self.compiled.create_infer_request()
            if sees:
                self._embed = runtime.compile_model(model.folder / EMBEDDINGS, setup)
        vision = model.config.get("vision_config") or {}
        self._picture_layers = len(vision.get("deepstack_visual_indexes") or [0])
        self._held: list[int] = []
        rows, vocab_size = self._chain([0, 0], 0, 2).shape
        cached = bool(self._request.query_state())
        self.facts = Facts(
            vocab_size=vocab_size,
            context_length=model.context_length,
            max_call=_MAX_CALL if cached else None,
            all_rows=rows == 2,
            cached=cached,
        )
        self._axes = self._position_axes() if cached else None
        if self._axes:
            self.facts = replace(self.facts, rewind=True)
            self.facts = replace(self.facts, rewind=rewind_is_exact(self, "never wraps"))
        if HIDDEN in self._ports and rows == 2 and tree_is_exact(self) and self._takes_positions():
            # A window counts places in the call, which in a tree are more than the positions.
            windows = [v for k, v in model.text_config.items() if _WINDOW_KEY.fullmatch(k)]
            limits = [n for n in (*windows, model.context_length) if type(n) is int and n > 0]
            self.facts = replace(self.facts, max_tree=min([_MAX_TREE, *limits]))

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        check_tokens(self.facts, tokens, start)
        return self._chain(tokens, start, rows)

    def forward_tree(
        self, tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]
    ) -> Logits:
        mask, depths = tree_layout(parents)
        return self._infer(self._tree_request, tokens, 0, rows, depths, mask)

    def _chain(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        if start > len(self._held):
            raise ModelError(f"Cannot go on from position {start}: {len(self._held)} are held.")
        kept = self._held[:start]
        if 0 < start < len(self._held) and not self._cut(start):
            for at in range(0, start, _MAX_CALL):
                self._chain(kept[at : at + _MAX_CALL], at, 0)
        count, self._held = len(tokens), []
        positions = np.arange(start, start + count)
        logits = self._infer(self._request, tokens, start, range(count - rows, count), positions)
        self._held = [*kept, *tokens]
        return logits

    def _cut(self, length: int) -> bool:
        """False if a state does not hold every position, as when a window has dropped some."""
        if not self._axes:
            return False
        with runtime.explained("cut the cache", _CURE):
            for state in self._request.query_state():
                whole, axis = state.state, self._axes[state.name]
                if whole.shape[axis] != len(self._held):
                    return False
                state.state = ov.Tensor(np.take(whole.data, np.arange(length), axis))
        return True

    def _position_axes(self) -> dict[str, int] | None:
        """The axis along which each state grows. None if one does not, as in a recurrent layer."""

        def shapes() -> dict[str, list[int]]:
            return {state.name: list(state.state.shape) for state in self._request.query_state()}

        before = shapes()
        self._chain([0], 2, 0)
        axes = {}
        for name, shape in shapes().items():
            grown = [axis for axis, size in enumerate(shape) if size != before[name][axis]]
            if len(grown) != 1 or shape[grown[0]] != 3:
                return None
            axes[name] = grown[0]
        return axes

    def _takes_positions(self) -> bool:
        """Whether a branch after a sibling is much nearer to its own sequence than to one with a
        gap. Rounding differs between these calls, so they cannot be equal."""
        tokens = probe_tokens(self.facts, 20, seed=0)
        own, rows = tokens[:4] + tokens[16:], range(4, 8)
        plain = self._infer(self._tree_request, own, 0, rows, np.arange(8)).copy()
        gapped = self._infer(self._tree_request, own, 0, rows, np.r_[0:4, 16:20]).copy()
        branch = self.forward_tree(tokens, [*range(-1, 15), 3, 16, 17, 18], range(16, 20))
        return bool(4 * np.abs(branch - plain).mean() < np.abs(gapped - plain).mean())

    def _infer(
        self,
        request: Any,
        tokens: Sequence[int],
        start: int,
        rows: Sequence[int],
        positions: Any,
        hidden: Logits | None = None,
    ) -> Logits:
        ids = np.array([tokens], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones((1, start + len(tokens)), np.int64),
            "position_ids": positions.astype(np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
            "token_type_ids": np.zeros_like(ids),
            "visual_pos_masks": np.zeros_like(ids, bool),
            WANTED: np.array(rows or [0], np.int64),
            HIDDEN: np.zeros((1, 1, 1, 1), np.float32) if hidden is None else hidden[None, None],
        }
        ports = self._ports
        with runtime.explained("run the model", _CURE):
            if "inputs_embeds" in ports:
                inputs["inputs_embeds"] = self._embed(ids)[0]
            if "position_ids" in ports and len(shape := ports["position_ids"]) == 3:
                # Qwen's models have positions in time, height and width, which for text are equal.
                inputs["position_ids"] = np.stack([inputs["position_ids"]] * (shape[0] or 3))
            if "deepstack_visual_embeds" in ports:
                size = (self._picture_layers, *inputs["inputs_embeds"].shape[1:])
                inputs["deepstack_visual_embeds"] = np.zeros(size, np.float32)
            if start == 0:
                request.reset_state()
            given = {name: inputs[name] for name in ports}
            logits = np.asarray(request.infer(given, share_outputs=True)["logits"][0], np.float32)
        if WANTED in ports or len(logits) < len(tokens):
            return logits[: len(rows)]
        return logits[list(rows)]


def _ports(network: Any, file: str) -> dict[str, list[int | None]]:
    """Each input's shape."""
    ports = {}
    for port in network.inputs:
        name = min(port.names & _INPUTS or port.names)
        if name not in _INPUTS:
            stateless = name.startswith("past_key_values")
            raise ModelError(
                f"{file} has an input that is not supported, {name}. "
                + (
                    "Export the model without --disable-stateful."
                    if stateless
                    else "Run this model with optimum-intel or OpenVINO GenAI."
                )
            )
        ports[name] = [n.get_length() if n.is_static else None for n in port.partial_shape]
    if not any("logits" in port.names for port in network.outputs):
        raise ModelError(
            f"{file} gives no logits. Export it with --task text-generation-with-past."
        )
    return ports
