"""Reading a graph: its matrices, how long its weight file must be, and where it can be cut."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from flatbuffers.table import Table

from edgewise_core.errors import ModelError

# Field numbers in MNN's schema (MNN.fbs, CaffeOp.fbs and Tensor.fbs).
_NET_OPS, _NET_SUBGRAPHS, _SUBGRAPH_OPS, _OP_KIND, _OP_MAIN = 3, 10, 4, 1, 2
_EXTERNAL = {7: 9, 9: 6, 88: 5}  # by kind of parameter: Blob, Convolution2D, LayerNorm
_CONVOLUTION, _CONVOLUTION_QUANT, _QUANT_TYPE, _FLOAT16 = 9, 3, 2, 3
_NET_TENSOR_NAMES, _OP_INPUTS, _LAYER_NORM = 7, 0, 88
_OP_OUTPUTS, _OP_TYPE, _INPUT, _ATTENTION = 4, 5, 34, 299
MAX_OPS, _MAX_PARTS = 2_000_000, 64
_ROWS, _COLUMNS, _QUANT_BITS, _QUANT_LEAST, _QUANT_ZEROS, _QUANT_SCALES = 10, 11, 7, 8, 9, 15


class Product(NamedTuple):
    rows: int
    columns: int
    bits: int
    offset: int
    weight_bytes: int
    scale_bytes: int
    scale_type: str
    zeros: bool
    """Whether each block has a zero before its scale."""
    least: int
    """The code that a block's zero stands for."""

    @property
    def blocks(self) -> int:
        return self.scale_bytes // int(self.scale_type[1]) // (1 + self.zeros)


class Stretch(NamedTuple):
    """A part of a graph, by the names of the tensors that enter it and that leave it."""

    inputs: list[str]
    outputs: list[str]


def stretches(graph: Path) -> list[Stretch]:
    """The graph, cut before and after each Attention op: those are the parts at odd places.

    Raises ValueError if it has none, or has graphs inside it.
    """
    data = graph.read_bytes()
    net = Table(data, Table(data, 0).Indirect(0))
    names = net.Vector(_field(net, _NET_TENSOR_NAMES))
    parts: list[tuple[list[int], list[int]]] = [([], [])]
    made_in: dict[int, int] = {}  # all but constants, which each part makes for itself
    for op in _tables(net, _NET_OPS):
        kind, outputs = _number(op, _OP_TYPE), _indices(op, _OP_OUTPUTS)
        inputs = [index for index in _indices(op, _OP_INPUTS) if index in made_in]
        if kind == _INPUT:
            made_in |= dict.fromkeys(outputs, -1)
        if not inputs:
            continue
        if kind == _ATTENTION:
            parts.append(([], []))
        for index in inputs:
            if made_in[index] != len(parts) - 1:
                parts[-1][0].append(index)
                if made_in[index] >= 0:
                    parts[made_in[index]][1].append(index)
        made_in |= dict.fromkeys(outputs, len(parts) - 1)
        if kind == _ATTENTION:
            parts.append(([], []))
    if len(parts) == 1 or _length(net, _NET_SUBGRAPHS):
        raise ValueError

    def named(indices: list[int]) -> list[str]:
        return [net.String(names + 4 * index).decode() for index in dict.fromkeys(indices)]

    found = [Stretch(named(inputs), named(outputs)) for inputs, outputs in parts]
    found[-1].outputs.append("logits")
    return found


def weight_bytes(graph: Path) -> int:
    return _largest(graph, _end)


def is_quantised(graph: Path) -> bool:
    return bool(_largest(graph, _has_codes))


def activations(graph: Path) -> list[str]:
    """The names of the tensors that go into norms and matrices, in the order of their use."""
    data = graph.read_bytes()
    net = Table(data, Table(data, 0).Indirect(0))
    firsts = [
        struct.unpack_from("<i", data, op.Vector(_field(op, _OP_INPUTS)))[0]
        for op in _tables(net, _NET_OPS)
        if _kind(op) in (_CONVOLUTION, _LAYER_NORM)
    ]
    names = net.Vector(_field(net, _NET_TENSOR_NAMES))
    return [net.String(names + 4 * index).decode() for index in dict.fromkeys(firsts)]


def products(graph: Path) -> list[Product]:
    """The main graph's matrices that lie in the weight file, in the order of their use."""
    data = graph.read_bytes()
    ops = _tables(Table(data, Table(data, 0).Indirect(0)), _NET_OPS)
    found = (_product(_child(op, _OP_MAIN)) for op in ops if _kind(op) == _CONVOLUTION)
    return [product for product in found if product]


def cache_values(graph: Path) -> int:
    """How many keys and values a token leaves in the cache: twice the rows of the matrix that
    each attention's values come from. 0 for a graph that cannot be read so; loading judges it."""
    data, total = graph.read_bytes(), 0
    widths: dict[int, int] = {}
    with contextlib.suppress(struct.error, IndexError, TypeError, ValueError):
        ops = _tables(Table(data, Table(data, 0).Indirect(0)), _NET_OPS)
        for op in itertools.islice(ops, MAX_OPS):
            inputs, outputs = (_indices(op, number) for number in (_OP_INPUTS, _OP_OUTPUTS))
            width = widths.get(inputs[0], 0) if inputs else 0
            if _kind(op) == _CONVOLUTION:
                width = _number(_child(_child(op, _OP_MAIN), 0), _ROWS)
            elif _number(op, _OP_TYPE) == _ATTENTION:
                total += 2 * widths.get(inputs[2], 0)
            widths.update(dict.fromkeys(outputs, width))
    return total


def _indices(op: Table, number: int) -> tuple[int, ...]:
    count = min(_length(op, number), _MAX_PARTS)
    return (
        struct.unpack_from(f"<{count}i", op.Bytes, op.Vector(_field(op, number))) if count else ()
    )


def _product(main: Table) -> Product | None:
    external = _EXTERNAL[_CONVOLUTION]
    if _length(main, external) < 3 or not _field(main, _CONVOLUTION_QUANT):
        return None
    offset, weights, scales = struct.unpack_from(
        "<3q", main.Bytes, main.Vector(_field(main, external))
    )
    common, quant = _child(main, 0), _child(main, _CONVOLUTION_QUANT)
    rows, columns = _number(common, _ROWS), _number(common, _COLUMNS)
    half = _number(quant, _QUANT_TYPE) == _FLOAT16
    bits = 16 if half else _number(quant, _QUANT_BITS)
    # A header holds the shape and every level. Without that many, the codes are packed otherwise.
    header = weights - rows * columns * bits // 8
    if not 0 < bits <= 16 or header not in ((0,) if half else (6 + 2**bits, 10 + 2**bits)):
        return None
    zeros, least = bool(_number(quant, _QUANT_ZEROS)), _number(quant, _QUANT_LEAST)
    scale_type = "f2" if _number(quant, _QUANT_SCALES, "b") else "f4"
    least = 0 if least > 0 or not zeros else least or -128
    return Product(rows, columns, bits, offset, weights, scales, scale_type, zeros, least)


def _number(table: Table, number: int, form: str = "i") -> int:
    offset = _field(table, number)
    return struct.unpack_from(f"<{form}", table.Bytes, table.Pos + offset)[0] if offset else 0


def _largest(graph: Path, measure: Callable[[Table], int]) -> int:
    data = graph.read_bytes()
    try:
        net = Table(data, Table(data, 0).Indirect(0))
        ops = [(net, _NET_OPS)] + [(sub, _SUBGRAPH_OPS) for sub in _tables(net, _NET_SUBGRAPHS)]
        if not 0 < sum(_length(*vector) for vector in ops) <= MAX_OPS:
            raise ValueError
        return max(measure(op) for vector in ops for op in _tables(*vector))
    except (struct.error, IndexError, TypeError, ValueError):
        raise ModelError(
            f"{graph} is cut short, damaged or not an MNN graph. Copy or export it again."
        ) from None


def _field(table: Table, number: int) -> int:
    offset: int = table.Offset(4 + 2 * number)
    return offset


def _length(table: Table, number: int) -> int:
    offset = _field(table, number)
    return table.VectorLen(offset) if offset else 0


def _tables(table: Table, number: int) -> Iterator[Table]:
    for index in range(_length(table, number)):
        yield Table(table.Bytes, table.Indirect(table.Vector(_field(table, number)) + 4 * index))


def _child(table: Table, number: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Pos + _field(table, number)))


def _kind(op: Table) -> int:
    offset = _field(op, _OP_KIND)
    return op.Bytes[op.Pos + offset] if offset else 0


def _has_codes(op: Table) -> bool:
    if _kind(op) != _CONVOLUTION or not _field(main := _child(op, _OP_MAIN), _CONVOLUTION_QUANT):
        return False
    quant = _child(main, _CONVOLUTION_QUANT)
    offset = _field(quant, _QUANT_TYPE)
    return not offset or quant.Bytes[quant.Pos + offset] != _FLOAT16


def _end(op: Table) -> int:
    """An op's `external` list is an offset followed by the sizes of its parts."""
    if (number := _EXTERNAL.get(_kind(op))) is None:
        return 0
    main = _child(op, _OP_MAIN)
    if not (count := _length(main, number)):
        return 0
    if count > _MAX_PARTS:
        raise ValueError
    return sum(struct.unpack_from(f"<{count}q", op.Bytes, main.Vector(_field(main, number))))
