"""RoPE, the cache and attention.

In a page, each layer and key-value head has its keys as tiles [positions / 32, key_dim, 32], and
then its values as tiles [value_dim / 32, positions, 32]: both are matrices for `float_product`.
Queries lie as [kv_heads, rows, heads per kv head], so that those of one task are evenly spaced.
"""

import numpy as np

from edgewise_xpu_gen.native import simd
from edgewise_xpu_gen.native.instructions import PAGE, Record
from edgewise_xpu_gen.native.jit import kernel
from edgewise_xpu_gen.native.kernels import copy, float_product
from edgewise_xpu_gen.native.simd import LANES, floats, ints, keep, load, splat, store
from edgewise_xpu_gen.native.tiles import FLOAT_ROWS
from edgewise_xpu_gen.weights.layout import TILE

# A part is the largest score and the sum of weights, in a cache line, and then the values.
PART_HEADER = 64
SCORE_BYTES = 4 * PAGE * FLOAT_ROWS


@kernel
def rotate(op: Record, head: int, rotation: int, scale: np.float32, out: int) -> None:
    plain, half = 4 * (op.key_dim - 2 * op.pairs), 4 * op.pairs
    for at in range(0, plain, 4 * LANES):
        store(out + at, load(head + at) * splat(scale))
    # One half after the other, because a store may run past its own half.
    for at in range(0, half, 4 * LANES):
        first, second = load(head + plain + at), load(head + plain + half + at)
        turned = first * load(rotation + at) - second * load(rotation + half + at)
        store(out + plain + at, turned * splat(scale))
    for at in range(0, half, 4 * LANES):
        first, second = load(head + plain + at), load(head + plain + half + at)
        turned = second * load(rotation + at) + first * load(rotation + half + at)
        store(out + plain + half + at, turned * splat(scale))


@kernel
def _query(op: Record, run: Record, kv_head: int, row: int) -> int:
    index: int = (kv_head * run.rows + row) * (op.heads // op.kv_heads)
    return index


@kernel
def remember(op: Record, run: Record, row: int, scratch: int) -> None:
    """Turn a row's queries (x) into `out`, and put its keys (y, w) and values (z) in the cache."""
    position, group = ints(run.positions)[row], op.heads // op.kv_heads
    page, place = ints(ints(run.pages)[row])[position // PAGE], position % PAGE
    rotation = run.rotation + row * run.rotation_stride + op.rotation_at
    own = op.key_dim - op.key_end
    turned = scratch + 4 * (op.key_dim + LANES)
    for kv_head in range(op.kv_heads):
        for member in range(group):
            head = op.x + row * op.x_stride + 4 * op.key_dim * (kv_head * group + member)
            out = op.out + (_query(op, run, kv_head, row) + member) * op.out_stride
            rotate(op, head, rotation, op.factor, out)
        copy(own, op.y + row * op.y_stride + 4 * own * kv_head, scratch)
        copy(op.key_end, op.w + row * op.w_stride, scratch + 4 * own)
        rotate(op, scratch, rotation, np.float32(1), turned)
        keys = page + op.page_offset + kv_head * op.head_bytes
        column = keys + op.size * (place // TILE * TILE * op.key_dim + place % TILE)
        for i in range(op.key_dim):
            if op.size == 2:
                simd.store_half(column + 2 * TILE * i, floats(turned)[i])
            else:
                floats(column)[TILE * i] = floats(turned)[i]
        for i in range(0, op.value_dim, TILE):
            value = load(op.z + row * op.z_stride + 4 * (op.value_dim * kv_head + i))
            value = keep(value, op.value_dim - i, 0)
            at = keys + op.size * (PAGE * (op.key_dim + i) + TILE * place)
            if op.size == 2:
                simd.store_halves(at, value)
            else:
                store(at, value)


@kernel
def attend(op: Record, run: Record, task: int, scores: int) -> None:
    """The parts of a block of rows, for one page and one key-value head."""
    block, kv_head = run.blocks + 24 * (task // op.kv_heads), task % op.kv_heads
    row, rows, index = ints(block)[0], ints(block)[1], ints(block)[2]
    group = op.heads // op.kv_heads
    keys = ints(ints(run.pages)[row])[index] + op.page_offset + kv_head * op.head_bytes
    seen = ints(run.positions)[row] + 1 - index * PAGE
    if seen - op.window >= PAGE:
        return
    first, values = _query(op, run, kv_head, row), keys + op.size * PAGE * op.key_dim
    for done in range(0, rows * group, FLOAT_ROWS):
        count = min(FLOAT_ROWS, rows * group - done)
        most = min(PAGE, seen + (done + count - 1) // group)
        queries = op.x + (first + done) * op.x_stride
        parts = run.parts + (index * run.rows * op.heads + first + done) * op.part_bytes
        for i in range(0, most, TILE):
            tile = keys + op.size * op.key_dim * i
            float_product(
                op.size, count, queries, op.x_stride, tile, op.key_dim, scores + 4 * i, 4 * PAGE
            )
        for query in range(count):
            end = seen + (done + query) // group
            for i in range(min(PAGE, end - op.window)):
                floats(scores)[PAGE * query + i] = -np.inf
            visible = min(PAGE, end)
            _softmax(scores + 4 * PAGE * query, visible, most, parts + query * op.part_bytes)
        for i in range(0, op.value_dim, TILE):
            tile, out = values + op.size * PAGE * i, parts + PART_HEADER + 4 * i
            float_product(op.size, count, scores, 4 * PAGE, tile, most, out, op.part_bytes)


@kernel
def _softmax(scores: int, visible: int, count: int, part: int) -> None:
    """Unnormalised, with zeros from `visible` to `count`."""
    peaks = splat(-np.inf)
    for i in range(0, visible, LANES):
        peaks = simd.larger(peaks, keep(load(scores + 4 * i), visible - i, -np.inf))
    peak, sums = simd.largest(peaks), splat(0)
    for i in range(0, count, LANES):
        weights = keep(simd.exp(load(scores + 4 * i) - splat(peak)), visible - i, 0)
        store(scores + 4 * i, weights)
        sums = sums + weights
    floats(part)[0], floats(part)[1] = peak, simd.total(sums)


@kernel
def merge(op: Record, run: Record, row: int, out: int, shares: int) -> None:
    """Join the parts of the pages in a row's window."""
    position, group = ints(run.positions)[row], op.heads // op.kv_heads
    behind = max(0, position + 1 - op.window) // PAGE
    pages = position // PAGE + 1 - behind
    stride = run.rows * op.heads * op.part_bytes
    for head in range(op.heads):
        first = run.parts + (_query(op, run, head // group, row) + head % group) * op.part_bytes
        first += behind * stride
        peak, whole = floats(first)[0], np.float32(0)
        for page in range(pages):
            floats(shares)[page] = floats(first + page * stride)[0]
            peak = max(peak, floats(shares)[page])
        for at in range(0, 4 * pages, 4 * LANES):
            store(shares + at, simd.exp(load(shares + at) - splat(peak)))
        for page in range(pages):
            whole += floats(shares)[page] * floats(first + page * stride)[1]
        for at in range(0, 4 * op.value_dim, 4 * LANES):
            mixed = splat(0)
            for page in range(pages):
                values = load(first + page * stride + PART_HEADER + at)
                mixed = mixed + values * splat(floats(shares)[page])
            store(out + 4 * op.value_dim * head + at, mixed * splat(np.float32(1) / whole))
