"""Reading from a graph how long its weight file must be."""

import struct
from collections.abc import Iterator
from pathlib import Path

from flatbuffers.table import Table

from edgewise_core.errors import ModelError

# Field numbers in MNN's schema (MNN.fbs, CaffeOp.fbs and Tensor.fbs).
_NET_OPS, _NET_SUBGRAPHS, _SUBGRAPH_OPS, _OP_KIND, _OP_MAIN = 3, 10, 4, 1, 2
_EXTERNAL = {7: 9, 9: 6, 88: 5}  # by kind of parameter: Blob, Convolution2D, LayerNorm
MAX_OPS, _MAX_PARTS = 2_000_000, 64


def weight_bytes(graph: Path) -> int:
    data = graph.read_bytes()
    try:
        net = Table(data, Table(data, 0).Indirect(0))
        ops = [(net, _NET_OPS)] + [(sub, _SUBGRAPH_OPS) for sub in _tables(net, _NET_SUBGRAPHS)]
        if not 0 < sum(_length(*vector) for vector in ops) <= MAX_OPS:
            raise ValueError
        return max(_end(op) for vector in ops for op in _tables(*vector))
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


def _end(op: Table) -> int:
    """An op's `external` list is an offset followed by the sizes of its parts."""
    kind = _field(op, _OP_KIND)
    number = _EXTERNAL.get(op.Bytes[op.Pos + kind]) if kind else None
    if number is None:
        return 0
    main = Table(op.Bytes, op.Indirect(op.Pos + _field(op, _OP_MAIN)))
    if not (count := _length(main, number)):
        return 0
    if count > _MAX_PARTS:
        raise ValueError
    return sum(struct.unpack_from(f"<{count}q", op.Bytes, main.Vector(_field(main, number))))
