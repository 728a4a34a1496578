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
    pointer,
    read,
    spread,
    write,
)
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, GROUP, SCALE_BYTES, TILE

_VNNI = vector_path() == "avx512"
_LANES = 16 if _VNNI else 8
_BYTES, _SHORTS, _INTS, _FLOATS, _HALVES = (
    ir.VectorType(kind, count * _LANES)
    for kind, count in ((I8, 4), (I16, 2), (I32, 1), (F32, 1), (F16, 1))
)
# As many rows as the registers hold.
INTEGER_ROWS = 5 if _VNNI else 4
FLOAT_ROWS = 8 if _VNNI else 3
SHORT_ROWS, SHORT_COLUMNS, KEY_SCALE_BYTES = 4, 16, 12
# How far ahead of their use bytes are asked for.
AHEAD = 4096
# An unpacked block has float32 scales, and then one code in each byte, laid out as at 8 bits.
UNPACKED_BYTES = 4 * TILE + GROUP * TILE
UNPACKS = not _VNNI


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


def _pin(b: Builder, x: Value) -> Value:
    """Keep this value's place among the others. Left alone, LLVM reorders the integer sums until
    they no longer fit AVX2's sixteen registers, which costs a fifth of the speed."""
    if _VNNI:
        return x
    return b.asm(ir.FunctionType(x.type, [x.type]), "", "=x,0", [x], side_effect=True)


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


def _codes(b: Builder, bits: int, block: Value, step: int, first: int) -> Value:
    """Four columns of the tile's rows from `first`, a code in each byte."""
    codes = read(b, block, _BYTES, SCALE_BYTES + 4 * (step * bits // 8 * TILE + first))
    if bits == 8:
        return codes
    if step % 2:
        codes = b.bitcast(b.lshr(b.bitcast(codes, _SHORTS), filled(_SHORTS, 4)), _BYTES)
    return b.and_(codes, filled(_BYTES, 15))


def _scales(b: Builder, block: Value, first: int) -> Value:
    return b.fpext(read(b, block, _HALVES, 2 * first), _FLOATS)


def _dots(
    b: Builder, bits: int, sums: list[Value], codes: list[Value], inputs: Value
) -> list[Value]:
    """Add, to each lane of each sum, the products of its four codes with the same four inputs."""
    if _VNNI:
        name = "llvm.x86.avx512.vpdpbusd.512"
        pairs = zip(sums, codes, strict=True)
        return [call(b, name, _INTS, old, b.bitcast(own, _INTS), inputs) for old, own in pairs]
    inputs = b.bitcast(inputs, _BYTES)

    def product(own: Value) -> Value:
        if bits == 4:  # a whole group's products fit 16 bits
            return call(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, own, inputs)
        # Two products of 255 would overflow, so the sign moves from the weight to the input.
        signed = b.xor(own, filled(_BYTES, -128))
        sizes = b.select(b.icmp_signed("<", signed, filled(_BYTES, 0)), b.neg(signed), signed)
        turned = call(b, "llvm.x86.avx2.psign.b", _BYTES, inputs, signed)
        return _widen(b, call(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, sizes, turned))

    products = [_pin(b, product(own)) for own in codes]
    return [_pin(b, b.add(*terms)) for terms in zip(sums, products, strict=True)]


def _widen(b: Builder, shorts: Value) -> Value:
    return call(b, "llvm.x86.avx2.pmadd.wd", _INTS, shorts, filled(_SHORTS, 1))


def _group(
    b: Builder,
    bits: int,
    block: Value,
    x: list[Value],
    totals: dict[int, list[Value]],
    unpacked: bool = False,
) -> None:
    """One block times one group of each row. `totals` is as from `_zeros`."""

    def start(row: Value) -> Value:
        return spread(b, read(b, row, I32, START_AT[bits]), _LANES)

    narrow = bits == 4 and not _VNNI
    empty = filled(_SHORTS, 0) if narrow else filled(_INTS, BIAS_BITS)
    for firsts in ((first, first + _LANES) for first in range(0, TILE, 2 * _LANES)):
        sums = [[start(row) if _VNNI else empty] * 2 for row in x]
        for step in range(8):
            if unpacked:
                codes = [read(b, block, _BYTES, 4 * ((step + 1) * TILE + i)) for i in firsts]
            else:
                codes = [_codes(b, bits, block, step, i) for i in firsts]
            codes = [_pin(b, own) for own in codes]
            for index, row in enumerate(x):
                inputs = spread(b, read(b, row, I32, 4 * step), _LANES)
                sums[index] = _dots(b, bits, sums[index], codes, inputs)
        scales = [
            read(b, block, _FLOATS, 4 * i) if unpacked else _scales(b, block, i) for i in firsts
        ]
        for index, (row, wholes) in enumerate(zip(x, sums, strict=True)):
            scale, unbias = (
                spread(b, read(b, row, F32, at), _LANES) for at in (SCALE_AT, UNBIAS_AT)
            )
            if narrow:
                wholes = [_pin(b, _widen(b, whole)) for whole in wholes]
                wholes = [_pin(b, b.add(whole, start(row))) for whole in wholes]
            scaled = [_pin(b, fma(b, b.bitcast(n, _FLOATS), scale, unbias)) for n in wholes]
            for first, value, factors in zip(firsts, scaled, scales, strict=True):
                total = totals[first][index]
                b.store(_pin(b, fma(b, value, factors, b.load(total))), total)


def _integer_tile(bits: int, unpacked: bool = False) -> Callable[..., None]:
    def emit(b: Builder, *arguments: Value) -> None:
        rows, x, x_stride, tile, groups, out, out_stride, ahead, ahead_step = arguments
        for count in _cases(b, rows, INTEGER_ROWS):
            starts = [_at(b, x, row, x_stride) for row in range(count)]
            if unpacked:
                outs = [_at(b, out, row, out_stride) for row in range(count)]
                totals = {
                    first: [pointer(b, row, _FLOATS, 4 * first) for row in outs]
                    for first in range(0, TILE, _LANES)
                }
            else:
                totals = _zeros(b, count)
            with cgutils.for_range(b, groups) as loop:
                for line in range(0, 128 if unpacked else BLOCK_BYTES[bits], 64):
                    fetch(b, _at(b, ahead, loop.index, ahead_step), line)
                size = UNPACKED_BYTES if unpacked else BLOCK_BYTES[bits]
                inputs = [_at(b, start, loop.index, QUANTISED_BYTES) for start in starts]
                for row in inputs if unpacked else ():
                    fetch(b, _at(b, row, INTEGER_ROWS, x_stride))
                _group(b, bits, _at(b, tile, loop.index, size), inputs, totals, unpacked)
            if not unpacked:
                _write_totals(b, totals, out, out_stride)

    return emit


def _unpack(b: Builder, block: Value, out: Value) -> None:
    for first in range(0, TILE, _LANES):
        write(b, out, _scales(b, block, first), 4 * first)
    for step in range(8):
        for first in range(0, TILE, _LANES):
            write(b, out, _codes(b, 4, block, step, first), 4 * ((step + 1) * TILE + first))


def _short_product(
    b: Builder, rows: list[Value], step: int, columns: Value, pairs: Value, ahead: Value | None
) -> list[list[Value]]:
    """Rows of int16 pairs, `step` bytes apart, times a matrix [pairs, SHORT_COLUMNS, 2].

    `pairs` is a multiple of 4. Sums wrap round, so only the results must fit 32 bits. They come as
    floats, in vectors that together hold a row.
    """
    name = "llvm.x86.avx512.pmaddw.d.512" if _VNNI else "llvm.x86.avx2.pmadd.wd"
    firsts = range(0, SHORT_COLUMNS, _LANES)
    sums = [[cgutils.alloca_once(b, _INTS) for _ in firsts] for _ in rows]
    for total in (total for row_sums in sums for total in row_sums):
        b.store(filled(_INTS, 0), total)
    with cgutils.for_range(b, b.lshr(pairs, I64(2))) as loop:
        block = _at(b, columns, loop.index, 16 * SHORT_COLUMNS)
        if ahead:
            fetch(b, _at(b, ahead, loop.index, 16 * len(rows)))
        for pair in range(4):
            own = [read(b, block, _SHORTS, 4 * (pair * SHORT_COLUMNS + i)) for i in firsts]
            for row, row_sums in zip(rows, sums, strict=True):
                inputs = read(b, _at(b, row, loop.index, 4 * step), I32, pair * step)
                inputs = b.bitcast(spread(b, inputs, _LANES), _SHORTS)
                products = [_pin(b, call(b, name, _INTS, column, inputs)) for column in own]
                for total, product in zip(row_sums, products, strict=True):
                    b.store(_pin(b, b.add(b.load(total), product)), total)
    return [[b.sitofp(b.load(total), _FLOATS) for total in row_sums] for row_sums in sums]


def _score_tile(b: Builder, *arguments: Value) -> None:
    keys, stride, scales, queries, query_scales, first, second, out = arguments
    starts = [_at(b, keys, row, stride) for row in range(SHORT_ROWS)]
    ahead = _at(b, keys, SHORT_ROWS, stride)
    for part, (before, pairs) in enumerate([(I64(0), first), (first, second)]):
        rows = [_at(b, start, before, 4) for start in starts]
        columns, later = (
            _at(b, at, before, 4 * n) for at, n in ((queries, SHORT_COLUMNS), (ahead, SHORT_ROWS))
        )
        for row, sums in enumerate(_short_product(b, rows, 4, columns, pairs, later)):
            scale = spread(b, read(b, scales, F32, KEY_SCALE_BYTES * row + 4 * part), _LANES)
            for at, score in zip(range(0, 4 * SHORT_COLUMNS, 4 * _LANES), sums, strict=True):
                factors = read(b, query_scales, _FLOATS, 4 * SHORT_COLUMNS * part + at)
                at += 4 * SHORT_COLUMNS * row
                old = read(b, out, _FLOATS, at) if part else filled(_FLOATS, 0)
                write(b, out, fma(b, b.fmul(score, scale), factors, old), at)


def _value_tile(b: Builder, *arguments: Value) -> None:
    weights, scales, values, pairs, out, out_stride = arguments
    rows = [b.add(weights, I64(4 * row)) for row in range(SHORT_ROWS)]
    for row, sums in enumerate(_short_product(b, rows, 4 * SHORT_COLUMNS, values, pairs, None)):
        scale = spread(b, read(b, scales, F32, 4 * row), _LANES)
        for index, mixed in enumerate(sums):
            write(b, _at(b, out, row, out_stride), b.fmul(mixed, scale), 4 * _LANES * index)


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
# The same on unpacked blocks, with the same bits, but it adds to `out`, which is aligned.
unpacked_tile = emits(types.void, *_PARAMETERS, ADDRESS, COUNT)(_integer_tile(4, UNPACKS))
unpack = emits(types.void, ADDRESS, ADDRESS)(_unpack)
# (keys, their stride, their scales, queries, their scales, pairs in each of two parts, out)
score_tile = emits(types.void, *[ADDRESS] * 8)(_score_tile)
# (weights, their scales, values, pairs, out, out's stride)
value_tile = emits(types.void, *[ADDRESS] * 6)(_value_tile)
# (rows, x, x's stride, tile, columns, out, out's stride)
float16_tile = emits(types.void, *_PARAMETERS)(_float_tile(2))
float32_tile = emits(types.void, *_PARAMETERS)(_float_tile(4))
