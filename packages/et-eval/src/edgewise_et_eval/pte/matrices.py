"""The matrices in a .pte file's XNNPACK delegates, and its embedding tables, read in place.

ExecuTorch's own reader turns the whole program into JSON with flatc, and copies every weight.
The numbers here are those of fields in its program.fbs, flat_tensor.fbs and XNNPACK's schema.fbs.
"""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgewise_et_eval.pte.flat import Flat, mapped
from edgewise_quant.matching import Stored

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
_PRODUCT, _QUANTISED_VALUE, _KERNEL_CALL, _DELEGATE_CALL, _TENSOR = 2, 2, 1, 2, 5
_PER_CHANNEL, _PER_TOKEN, _PER_GROUP = 1, 3, 4
_XNN_BITS = {1: 32, 2: 16, 6: 8, 8: 4, 10: 4}
_SCALARS = {0: "u1", 1: "i1", 5: "f2", 6: "f4", 15: "u2"}
_LOOK_UPS = {
    "aten::embedding": 32,
    "quantized_decomposed::embedding_byte": 8,
    "quantized_decomposed::embedding_4bit": 4,
}


class Matrix(NamedTuple):
    stored: Stored
    bits: int
    rounds_inputs: bool


def _segments(data: Any, base: int, segments: list[Flat]) -> list[Any]:
    starts = (base + segment.number(0, "Q") for segment in segments)
    return [data[at : at + one.number(1, "Q")] for at, one in zip(starts, segments, strict=True)]


class Program:
    """Raises ValueError, LookupError or struct.error for a form that it does not know."""

    def __init__(self, path: Path, ptd: Path | None, method: str | None) -> None:
        data = mapped(path)
        self._root = root = Flat(data)
        base = struct.unpack_from("<Q", data, 24)[0] if data[8:12] == b"eh00" else 0
        self._segments = _segments(data, base, root.children(4))
        self._named = {one.text(0): self._segments[one.number(1)] for one in root.children(7)}
        if ptd:
            extra = Flat(data := mapped(ptd))
            held = _segments(data, struct.unpack_from("<Q", data, 32)[0], extra.children(1))
            self._named |= {one.text(0): held[one.number(1)] for one in extra.children(2)}
        self._plans = {plan.text(0): plan for plan in root.children(1)}
        names = (method, "forward", "text_decoder", "text_model", "decode", *self._plans)
        self._main = next(self._plans[name] for name in names if name in self._plans)

    def matrices(self) -> Iterator[Matrix]:
        """Of the language model, in the order of their use."""
        delegates, inline = self._main.children(7), self._root.children(3)
        for call in _calls(self._main, _DELEGATE_CALL):
            if (delegate := delegates[call.number(0)]).text(0) != "XnnpackBackend":
                continue
            place = delegate.child(1)
            index = place.number(1)
            blob = self._segments[index] if place.number(0, "B") else inline[index].array(0, "u1")
            yield from self._products(memoryview(blob))

    def _products(self, blob: Any) -> Iterator[Matrix]:
        start, size, constants = 0, len(blob), 0
        if blob[4:8] == b"XH00":
            start, size, constants = struct.unpack_from("<III", blob, 10)
        graph = Flat(blob[start : start + size])
        nodes = [node.child(1) for node in graph.children(1) if node.number(0, "B") == _PRODUCT]
        if not nodes:
            return
        places, values = graph.children(8), dict[int, tuple[Flat, int, Flat | None]]()
        for value in graph.children(2):
            tensor, kind, grid = value.child(1), 0, None
            if value.number(0, "B") == _QUANTISED_VALUE:
                tensor, kind, grid = tensor.child(0), tensor.number(1, "B"), tensor.child(2)
            values[tensor.number(6)] = tensor, kind, grid

        def constant(index: int) -> Bytes:
            place = places[index]
            at, key = constants + place.number(0, "Q"), place.text(2)
            data = self._named[key] if key else blob[at : at + place.number(1, "Q")]
            return np.frombuffer(data, np.uint8)

        for node in nodes:
            tensor, kind, grid = values[node.number(1)]
            bits = _XNN_BITS.get(tensor.number(0, "h"))
            if not bits or not tensor.number(3) or node.number(4):  # not constant, or transposed
                continue
            rows, columns = tensor.array(2, "u4").tolist()
            codes, scales = constant(tensor.number(3)).reshape(rows, -1), None
            if grid and kind in (_PER_CHANNEL, _PER_GROUP):
                scales = grid.array(0, "f4")
                if index := grid.number(2 if kind == _PER_CHANNEL else 4):
                    scales = constant(index).view("f4" if kind == _PER_CHANNEL else "u2")
                scales = scales.reshape(rows, -1)
            form = {32: "f4", 16: "f2", 8: "i1", 4: "low first"}[bits]
            read = functools.partial(_values, codes, form, scales, None, columns)
            yield Matrix(Stored(rows, columns, read), bits, values[node.number(0)][1] == _PER_TOKEN)

    def tables(self) -> Iterator[Stored]:
        for plan in self._plans.values():
            names, values = [op.text(0) for op in plan.children(6)], plan.children(2)
            for call in _calls(plan, _KERNEL_CALL):
                if not (bits := _LOOK_UPS.get(names[call.number(0)])):
                    continue
                arguments = [values[n] for n in call.array(1, "i4")[: 1 if bits == 32 else 3]]
                codes, scales, zeros = [*map(self._constant, arguments), None, None][:3]
                if codes is None or codes.ndim != 2:
                    continue
                columns = codes.shape[1] * (2 if bits == 4 else 1)
                form = "high first" if bits == 4 else codes.dtype.str
                read = functools.partial(_values, codes, form, scales, zeros, columns)
                yield Stored(len(codes), columns, read)

    def _constant(self, value: Flat) -> Any:
        """None for what is no tensor, or is computed. bfloat16 comes as uint16."""
        if value.number(0, "B") != _TENSOR:
            return None
        tensor = value.child(1)
        if not (index := tensor.number(5)):
            try:
                data = self._named[tensor.child(9).text(1)]
            except (KeyError, ValueError):
                return None
        elif len(buffers := self._root.children(2)) > 1:
            data = buffers[index].array(0, "u1")
        else:
            constants = self._root.child(5)
            data = self._segments[constants.number(0)][int(constants.array(1, "u8")[index]) :]
        shape, dtype = tensor.array(2, "i4").tolist(), _SCALARS[tensor.number(0, "b")]
        flat = np.frombuffer(data, dtype, int(np.prod(shape)))
        return flat.reshape(shape[0], -1)


def _calls(plan: Flat, kind: int) -> Iterator[Flat]:
    for chain in plan.children(5):
        yield from (step.child(1) for step in chain.children(2) if step.number(0, "B") == kind)


def _floats(values: Any) -> Floats:
    if values.dtype == np.uint16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return np.array(values, np.float32)


def _values(codes: Any, form: str, scales: Any, zeros: Any, columns: int, rows: Any) -> Floats:
    chosen = codes[rows]
    if form.endswith("first"):
        halves = [chosen & 15, chosen >> 4][:: 1 if form == "low first" else -1]
        chosen = np.stack(halves, axis=-1).reshape(len(chosen), -1)[:, :columns].view(np.int8) - 8
    values = _floats(chosen if form.endswith("first") else np.ascontiguousarray(chosen).view(form))
    if scales is not None:
        groups = values.reshape(len(values), scales.shape[1], -1)
        if zeros is not None:
            groups -= _floats(zeros[rows])[..., None]
        groups *= _floats(scales[rows])[..., None]
    return values
