"""Linear layers, norms and the other operations on rows."""

import numpy as np

from edgewise_xpu_gen.native import simd, tiles
from edgewise_xpu_gen.native.instructions import Record
from edgewise_xpu_gen.native.jit import kernel
from edgewise_xpu_gen.native.simd import LANES, floats, keep, load, splat, store
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, GROUP, SCALE_BYTES, TILE

_INT8_BLOCK = BLOCK_BYTES[8]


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
def linear(op: Record, weight: int, task: int, first_row: int, rows: int) -> None:
    """One task's tiles of a matrix, for all rows."""
    first, stop = task * op.task_tiles, min((task + 1) * op.task_tiles, op.size)
    if not op.head_tiles:
        # An input that changed from tile to tile would cost every model 13% of its prefill.
        _tiles(op, weight, op.x, first, stop, first_row, rows)
        return
    for index in range(first, stop):
        inputs = op.x + index // op.head_tiles * op.head_stride
        _tiles(op, weight, inputs, index, index + 1, first_row, rows)


@kernel
def _tiles(
    op: Record, weight: int, inputs: int, first: int, stop: int, first_row: int, rows: int
) -> None:
    groups = (op.width + GROUP - 1) // GROUP
    most = tiles.FLOAT_ROWS if op.bits == 32 else tiles.INTEGER_ROWS
    passes = (rows + most - 1) // most
    # Memory is kept busy throughout: each pass over a tile asks for its share of the next one.
    step = op.tile_bytes // (groups * passes)
    distance = tiles.AHEAD if passes == 1 else op.tile_bytes
    for index in range(first, stop):
        tile = weight + index * op.tile_bytes
        row, ahead = first_row, tile + distance
        for left in range(passes, 0, -1):
            count = (first_row + rows - row) // left
            x, out = inputs + row * op.x_stride, op.out + row * op.out_stride + 4 * TILE * index
            if op.bits == 4:
                tiles.int4_tile(
                    count, x, op.x_stride, tile, groups, out, op.out_stride, ahead, step
                )
            elif op.bits == 8:
                tiles.int8_tile(
                    count, x, op.x_stride, tile, groups, out, op.out_stride, ahead, step
                )
            else:
                float_product(4, count, x, op.x_stride, tile, op.width, out, op.out_stride)
            row, ahead = row + count, ahead + step * groups


@kernel
def embed(op: Record, token: int, out: int) -> None:
    tile, lane = op.weight + token // TILE * op.tile_bytes, token % TILE
    for column in range(op.width):
        if op.bits == 32:
            floats(out)[column] = floats(tile)[column * TILE + lane]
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
