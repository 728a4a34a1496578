"""The inner loops: a few rows of input times one tile of a matrix, held in registers.

Each loop is written out once for every number of rows. A row's arithmetic is the same in all of
them, so its result does not depend on the rows beside it.
"""

from collections.abc import Callable, Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from edgewise_xpu_gen.native.processor import vector_path
from edgewise_xpu_gen.native.simd import (
    ADDRESS,
    BIAS_BITS,
    COUNT,
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    QUANTISED_BYTES,
    SCALE_AT,
    START_AT,
    UNBIAS_AT,
    Builder,
    Value,
    call,
    emits,
    fetch,
    filled,
    fma,
    read,
    spread,
    write,
)
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, SCALE_BYTES, TILE

_VNNI = vector_path() == "avx512"
_LANES = 16 if _VNNI else 8
_BYTES, _SHORTS, _INTS, _FLOATS, _HALVES = (
    ir.VectorType(kind, count * _LANES)
    for kind, count in ((I8, 4), (I16, 2), (I32, 1), (F32, 1), (F16, 1))
)
# As many rows as the registers hold.
INTEGER_ROWS = 5 if _VNNI else 4
FLOAT_ROWS = 8 if _VNNI else 3
# How far ahead of their use bytes are asked for.
AHEAD = 4096


def _cases(b: Builder, rows: Value, most: int) -> Iterator[int]:
    end = b.append_basic_block()
    switch = b.switch(rows, end)
    for count in range(1, most + 1):
        block = b.append_basic_block()
        switch.add_case(I64(count), block)
        b.position_at_end(block)
        yield count
        b.branch(end)
    b.position_at_end(end)


def _at(b: Builder, base: Value, index: Value | int, stride: Value | int) -> Value:
    index, stride = (I64(n) if isinstance(n, int) else n for n in (index, stride))
    return b.add(base, b.mul(index, stride))


def _zeros(b: Builder, rows: int) -> dict[int, list[Value]]:
    """A total for each row of input, by the first of the tile's rows that it covers."""
    return {
        first: [cgutils.alloca_once_value(b, filled(_FLOATS, 0)) for _ in range(rows)]
        for first in range(0, TILE, _LANES)
    }


def _write_totals(b: Builder, totals: dict[int, list[Value]], out: Value, stride: Value) -> None:
    for first, row_totals in totals.items():
        for row, total in enumerate(row_totals):
            write(b, _at(b, out, row, stride), b.load(total), 4 * first)


def _dot(b: Builder, bits: int, sums: Value, codes: Value, inputs: Value) -> Value:
    """Add, to each lane, the products of its four codes with the same four inputs."""
    if _VNNI:
        return call(b, "llvm.x86.avx512.vpdpbusd.512", _INTS, sums, b.bitcast(codes, _INTS), inputs)
    inputs = b.bitcast(inputs, _BYTES)
    if bits == 4:  # a whole group's products fit 16 bits
        return b.add(sums, call(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, codes, inputs))
    # Two products of 255 would overflow, so the sign moves from the weight to the input.
    signed = b.xor(codes, filled(_BYTES, -128))
    sizes = b.select(b.icmp_signed("<", signed, filled(_BYTES, 0)), b.neg(signed), signed)
    inputs = call(b, "llvm.x86.avx2.psign.b", _BYTES, inputs, signed)
    return b.add(sums, _widen(b, call(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, sizes, inputs)))


def _widen(b: Builder, shorts: Value) -> Value:
    return call(b, "llvm.x86.avx2.pmadd.wd", _INTS, shorts, filled(_SHORTS, 1))


def _group(
    b: Builder, bits: int, block: Value, x: list[Value], totals: dict[int, list[Value]]
) -> None:
    """One block times one group of each row, for the tile's rows that start at the keys."""
    starts = [spread(b, read(b, row, I32, START_AT[bits]), _LANES) for row in x]
    empty = filled(_SHORTS, 0) if bits == 4 else filled(_INTS, BIAS_BITS)
    sums = {first: list(starts) if _VNNI else [empty] * len(x) for first in totals}
    for step in range(8):
        for first, row_sums in sums.items():
            codes = read(b, block, _BYTES, SCALE_BYTES + 4 * (step * bits // 8 * TILE + first))
            if bits == 4:
                if step % 2:
                    codes = b.bitcast(b.lshr(b.bitcast(codes, _SHORTS), filled(_SHORTS, 4)), _BYTES)
                codes = b.and_(codes, filled(_BYTES, 15))
            for index, row in enumerate(x):
                inputs = spread(b, read(b, row, I32, 4 * step), _LANES)
                row_sums[index] = _dot(b, bits, row_sums[index], codes, inputs)
    for first, row_sums in sums.items():
        scales = b.fpext(read(b, block, _HALVES, 2 * first), _FLOATS)
        for row, whole, start, total in zip(x, row_sums, starts, totals[first], strict=True):
            if bits == 4 and not _VNNI:
                whole = b.add(_widen(b, whole), start)
            scale, unbias = (
                spread(b, read(b, row, F32, at), _LANES) for at in (SCALE_AT, UNBIAS_AT)
            )
            scaled = fma(b, b.bitcast(whole, _FLOATS), scale, unbias)
            b.store(fma(b, scaled, scales, b.load(total)), total)


def _integer_tile(bits: int) -> Callable[..., None]:
    def emit(b: Builder, *arguments: Value) -> None:
        rows, x, x_stride, tile, groups, out, out_stride, ahead, ahead_step = arguments
        for count in _cases(b, rows, INTEGER_ROWS):
            totals = _zeros(b, count)
            starts = [_at(b, x, row, x_stride) for row in range(count)]
            with cgutils.for_range(b, groups) as loop:
                for line in range(0, BLOCK_BYTES[bits], 64):
                    fetch(b, _at(b, ahead, loop.index, ahead_step), line)
                block = _at(b, tile, loop.index, BLOCK_BYTES[bits])
                inputs = [_at(b, start, loop.index, QUANTISED_BYTES) for start in starts]
                for first in range(0, TILE, 2 * _LANES):
                    _group(b, bits, block, inputs, {i: totals[i] for i in (first, first + _LANES)})
            _write_totals(b, totals, out, out_stride)

    return emit


def _float_tile(size: int) -> Callable[..., None]:
    def emit(b: Builder, *arguments: Value) -> None:
        rows, x, x_stride, tile, columns, out, out_stride = arguments
        for count in _cases(b, rows, FLOAT_ROWS):
            totals = _zeros(b, count)
            starts = [_at(b, x, row, x_stride) for row in range(count)]
            with cgutils.for_range(b, columns) as loop:
                at = _at(b, tile, loop.index, size * TILE)
                fetch(b, at, AHEAD)
                values = [
                    spread(b, read(b, _at(b, start, loop.index, 4), F32), _LANES)
                    for start in starts
                ]
                # One register of the column at a time, or AVX2's sixteen would not be enough.
                for first, row_totals in totals.items():
                    column = read(b, at, _FLOATS if size == 4 else _HALVES, size * first)
                    column = column if size == 4 else b.fpext(column, _FLOATS)
                    for value, total in zip(values, row_totals, strict=True):
                        b.store(fma(b, value, column, b.load(total)), total)
            _write_totals(b, totals, out, out_stride)

    return emit


_PARAMETERS = (COUNT, ADDRESS, COUNT, ADDRESS, COUNT, ADDRESS, COUNT)
# (rows, x, x's stride, tile, groups, out, out's stride, where to prefetch, its step for a group)
int4_tile = emits(types.void, *_PARAMETERS, ADDRESS, COUNT)(_integer_tile(4))
int8_tile = emits(types.void, *_PARAMETERS, ADDRESS, COUNT)(_integer_tile(8))
# (rows, x, x's stride, tile, columns, out, out's stride)
float16_tile = emits(types.void, *_PARAMETERS)(_float_tile(2))
float32_tile = emits(types.void, *_PARAMETERS)(_float_tile(4))
