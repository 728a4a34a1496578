"""Linear layers, norms and the other operations on rows."""

import numpy as np

from edgewise_xpu_gen.native import simd, tiles
from edgewise_xpu_gen.native.instructions import Record
from edgewise_xpu_gen.native.jit import kernel
from edgewise_xpu_gen.native.simd import LANES, floats, keep, load, splat, store
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, GROUP, SCALE_BYTES, TILE

_INT4_BLOCK, _INT8_BLOCK = BLOCK_BYTES[4], BLOCK_BYTES[8]
# Unpacking pays from this many rows. This many unpacked blocks stay in the first-level cache.
_UNPACK_ROWS, _UNPACK_GROUPS = 16, 16
UNPACK_BYTES = _UNPACK_GROUPS * tiles.UNPACKED_BYTES


@kernel
def float_product(
    size: int, rows: int, x: int, x_stride: int, tile: int, columns: int, out: int, out_stride: int
) -> None:
    """Up to FLOAT_ROWS rows times a tile of floats of `size` bytes."""
    if size == 2:
        tiles.float16_tile(rows, x, x_stride, tile, columns, out, out_stride)
    else:
        tiles.float32_tile(rows, x, x_stride, tile, columns, out, out_stride)


@kernel
def linear(op: Record, weight: int, task: int, first_row: int, rows: int, scratch: int) -> None:
    """One task's tiles of a matrix, for all rows."""
    for index in range(task * op.task_tiles, min((task + 1) * op.task_tiles, op.size)):
        x, tile = op.x + first_row * op.x_stride, weight + index * op.tile_bytes
        if op.head_tiles:
            x += index // op.head_tiles * op.head_stride
        out = op.out + first_row * op.out_stride + 4 * TILE * index
        if tiles.UNPACKS and op.bits == 4 and rows >= _UNPACK_ROWS:
            _unpacking(op, tile, rows, x, out, scratch)
        else:
            _packed(op, tile, rows, x, out)


@kernel
def _packed(op: Record, tile: int, rows: int, x: int, out: int) -> None:
    groups = (op.width + GROUP - 1) // GROUP
    most = tiles.FLOAT_ROWS if op.bits == 32 else tiles.INTEGER_ROWS
    passes = (rows + most - 1) // most
    # Memory is kept busy throughout: each pass over a tile asks for its share of the next one.
    step = op.tile_bytes // (groups * passes)
    ahead = tile + (tiles.AHEAD if passes == 1 else op.tile_bytes)
    for left in range(passes, 0, -1):
        count = rows // left
        if op.bits == 4:
            tiles.int4_tile(count, x, op.x_stride, tile, groups, out, op.out_stride, ahead, step)
        elif op.bits == 8:
            tiles.int8_tile(count, x, op.x_stride, tile, groups, out, op.out_stride, ahead, step)
        else:
            float_product(4, count, x, op.x_stride, tile, op.width, out, op.out_stride)
        x, out = x + count * op.x_stride, out + count * op.out_stride
        rows, ahead = rows - count, ahead + step * groups


@kernel
def _unpacking(op: Record, tile: int, rows: int, x: int, out: int, scratch: int) -> None:
    """Take the codes out of their nibbles once for all rows, a few blocks at a time."""
    left, most = (op.width + GROUP - 1) // GROUP, tiles.INTEGER_ROWS
    step, ahead = _INT4_BLOCK // ((rows + most - 1) // most), tile + op.tile_bytes
    for piece in range((left + _UNPACK_GROUPS - 1) // _UNPACK_GROUPS, 0, -1):
        groups = left // piece
        for group in range(groups):
            tiles.unpack(tile + group * _INT4_BLOCK, scratch + group * tiles.UNPACKED_BYTES)
        for row in range(0, rows, most):
            count, own = min(most, rows - row), out + row * op.out_stride
            for i in range(count):
                simd.prefetch(own + (most + i) * op.out_stride)
                simd.prefetch(own + (most + i) * op.out_stride + 64)
                if left * GROUP >= op.width:
                    store(own + i * op.out_stride, splat(0))
            inputs = x + row * op.x_stride
            tiles.unpacked_tile(
                count, inputs, op.x_stride, scratch, groups, own, op.out_stride, ahead, step
            )
            ahead += step * groups
        tile, x = tile + groups * _INT4_BLOCK, x + groups * simd.QUANTISED_BYTES
        left -= groups


@kernel
def embed(op: Record, token: int, out: int) -> None:
    tile, lane = op.weight + token // TILE * op.tile_bytes, token % TILE
    for column in range(op.width):
        if op.bits == 32:
            floats(out)[column] = floats(tile)[column * TILE + lane]
        elif op.bits == 4:
            block = tile + column // GROUP * _INT4_BLOCK
            at = block + SCALE_BYTES + 4 * (column % GROUP // 8 * TILE + lane) + column % 4
            code = np.int64(simd.load_byte(at)) >> (column & 4) & 15
            floats(out)[column] = (code - 8.0) * simd.load_half(block + 2 * lane)
        else:
            block = tile + column // GROUP * _INT8_BLOCK
            at = block + SCALE_BYTES + 4 * (column % GROUP // 4 * TILE + lane) + column % 4
            floats(out)[column] = (simd.load_byte(at) - 128.0) * simd.load_half(block + 2 * lane)


@kernel
def norm(op: Record, x: int, out: int) -> None:
    for run in range(0, 4 * op.width, 4 * op.size):
        squares = splat(0)
        for i in range(0, op.size, LANES):
            value = keep(load(x + run + 4 * i), op.size - i, 0)
            squares = squares + value * value
        scale = splat(1 / np.sqrt(simd.total(squares) / op.size + op.factor))
        for at in range(0, 4 * op.size, 4 * LANES):
            store(out + run + at, load(x + run + at) * scale * load(op.weight + at))


@kernel
def copy(count: int, x: int, out: int) -> None:
    for at in range(0, 4 * count, 4 * LANES):
        store(out + at, load(x + at))


@kernel
def add(op: Record, x: int, y: int, out: int) -> None:
    for at in range(0, 4 * op.width, 4 * LANES):
        store(out + at, load(x + at) + load(y + at))


@kernel
def scale(op: Record, x: int, out: int) -> None:
    for at in range(0, 4 * op.width, 4 * LANES):
        store(out + at, load(x + at) * splat(op.factor))


@kernel
def swiglu(op: Record, x: int, y: int, out: int) -> None:
    for at in range(0, 4 * op.width, 4 * LANES):
        gate = slope = load(x + at)
        if op.gelu:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
            slope = gate * (splat(1.5957691216) + splat(0.0713548163) * gate * gate)
        store(out + at, gate * load(y + at) / (splat(1) + simd.exp(splat(0) - slope)))


@kernel
def quantise(op: Record, x: int, out: int) -> None:
    for group in range((op.width + GROUP - 1) // GROUP):
        values = keep(load(x + 4 * GROUP * group), op.width - GROUP * group, 0)
        simd.store_quantised(values, out + simd.QUANTISED_BYTES * group)
