"""Latent attention, in which all heads attend to one cached vector for each position.

Its start is the latent, which is also the value, and its end is the part that RoPE turns. That
takes 3.4 times the arithmetic of Moonlight's expanded heads, so it is done in 16-bit integers,
which multiply faster than floats and round no worse than float16. The latent and the end differ
greatly in size, so each has its own scale.

A layer's part of a page is codes [positions, key_dim], and then for each position the two scales
and the latent's largest size. Heads go in blocks of 16, one to a lane: a block's queries are codes
[key_dim / 2, 16, 2] and scales [2, 16]. A vector of scores holds two positions.
"""

import numpy as np

from edgewise_xpu_gen.native import simd, tiles
from edgewise_xpu_gen.native.attention import PART_HEADER, rotate
from edgewise_xpu_gen.native.instructions import PAGE, QUERY_BLOCK, Record
from edgewise_xpu_gen.native.jit import kernel
from edgewise_xpu_gen.native.kernels import copy
from edgewise_xpu_gen.native.simd import LANES, floats, ints, keep, larger, load, splat, store
from edgewise_xpu_gen.native.tiles import KEY_SCALE_BYTES, SHORT_ROWS
from edgewise_xpu_gen.native.tiles import SHORT_COLUMNS as HEADS

_LARGEST = 32767
# No product of two vectors this long passes 2**31, with room for their rounding.
_LONGEST = 46000
# The same for a sum of weighted values: rounding the weights adds less than the difference.
_LARGEST_SUM = 2.1e9
_LINE = 4 * HEADS
_PAIRS_BYTES = _LINE * PAGE // 2
_WEIGHTS_BYTES = _PAIRS_BYTES + 4 * LANES
SCRATCH_BYTES = _LINE * PAGE + QUERY_BLOCK * _WEIGHTS_BYTES


@kernel
def _round(x: int, count: int, out: int) -> tuple[np.float32, np.float32]:
    """Write the codes. Returns their scale, which keeps a NaN, and the largest size in x."""
    peaks = squares = splat(0)
    for at in range(0, 4 * count, 4 * LANES):
        value = load(x + at)
        peaks, squares = larger(peaks, larger(value, splat(0) - value)), squares + value * value
    peak, by_length = simd.largest(peaks), np.sqrt(simd.total(squares)) / _LONGEST + 1e-20
    scale = np.float32(peak / _LARGEST if peak / _LARGEST > by_length else by_length)
    for i in range(0, count, LANES):
        simd.store_shorts(out + 2 * i, load(x + 4 * i) * splat(1 / scale))
    return scale, peak


@kernel
def remember(op: Record, run: Record, row: int, scratch: int) -> None:
    """Round a row's queries (x, with their ends in z) into `out`, and cache its key (y, w)."""
    rank, position = op.value_dim, ints(run.positions)[row]
    rotation = run.rotation + row * run.rotation_stride + op.rotation_at
    turned, codes = scratch + 4 * (op.key_dim + LANES), scratch + 8 * (op.key_dim + LANES)
    blocks = (op.heads + HEADS - 1) // HEADS
    for head in range(op.heads + 1):
        if head < op.heads:
            own, factor = op.x + row * op.x_stride + 4 * rank * head, op.factor
            end = op.z + row * op.z_stride + op.head_stride * (head + 1) - 4 * op.key_end
        else:
            own, end, factor = op.y + row * op.y_stride, op.w + row * op.w_stride, np.float32(1)
        copy(rank, own, scratch)
        copy(op.key_end, end, scratch + 4 * rank)
        rotate(op, scratch, rotation, factor, turned)
        scale, peak = _round(turned, rank, codes)
        end_scale, _ = _round(turned + 4 * rank, op.key_end, codes + 2 * rank)
        pairs = op.key_dim // 2
        if head < op.heads:
            out = floats(op.out + (row * blocks + head // HEADS) * op.out_stride + head % HEADS * 4)
            for pair in range(pairs):
                out[HEADS * pair] = floats(codes)[pair]
            out[HEADS * pairs], out[HEADS * (pairs + 1)] = scale, end_scale
        else:
            keys = ints(ints(run.pages)[row])[position // PAGE] + op.page_offset
            out = floats(keys + 4 * pairs * (position % PAGE))
            for pair in range(pairs):
                out[pair] = floats(codes)[pair]
            out = floats(keys + 4 * pairs * PAGE + KEY_SCALE_BYTES * (position % PAGE))
            out[0], out[1], out[2] = scale, end_scale, peak


@kernel
def attend(op: Record, run: Record, task: int, scratch: int) -> None:
    """The parts of a block of rows, for one page and one of `kv_heads` blocks of heads."""
    block, which = run.blocks + 24 * (task // op.kv_heads), task % op.kv_heads
    first, rows, index = ints(block)[0], ints(block)[1], ints(block)[2]
    keys, stride = ints(ints(run.pages)[first])[index] + op.page_offset, 2 * op.key_dim
    scales, seen = keys + stride * PAGE, ints(run.positions)[first] + 1 - index * PAGE
    heads, row_bytes = min(HEADS, op.heads - HEADS * which), op.heads * op.part_bytes
    parts = run.parts + (index * run.rows + first) * row_bytes + HEADS * which * op.part_bytes
    weights, pairs, end_pairs = scratch + _LINE * PAGE, op.value_dim // 2, op.key_end // 2
    for row in range(rows):
        queries = op.x + ((first + row) * op.kv_heads + which) * op.x_stride
        factors, visible = queries + HEADS * stride, min(PAGE, seen + row)
        for i in range(0, visible, SHORT_ROWS):
            key, own, out = keys + stride * i, scales + KEY_SCALE_BYTES * i, scratch + _LINE * i
            tiles.score_tile(key, stride, own, queries, factors, pairs, end_pairs, out)
        _softmax(scratch, visible, scales, weights + row * _WEIGHTS_BYTES)
        for head in range(heads):
            part = floats(parts + row * row_bytes + head * op.part_bytes)
            part[0], part[1] = floats(scratch)[head], floats(scratch)[LANES + head]

    for column in range(0, op.value_dim, LANES):
        for i in range(0, min(PAGE, seen + rows - 1), 2):
            key, out = keys + stride * i + 2 * column, scratch + _LINE * i // 2
            simd.interleave(key, key + stride, out, out + _PAIRS_BYTES)
        for row in range(rows):
            own, count = weights + row * _WEIGHTS_BYTES, (min(PAGE, seen + row) + 7) // 8 * 4
            for head in range(0, heads, SHORT_ROWS):
                out = parts + row * row_bytes + head * op.part_bytes + PART_HEADER + 4 * column
                codes, factors = own + 4 * head, own + _PAIRS_BYTES + 4 * head
                for half in range(2):
                    values, at = scratch + half * _PAIRS_BYTES, out + half * _LINE
                    tiles.value_tile(codes, factors, values, count, at, op.part_bytes)


@kernel
def _softmax(scores: int, visible: int, scales: int, out: int) -> None:
    """Write the weights of the latents' codes, [positions / 2, 16, 2] with zeros up to a multiple
    of 8 positions, and then their scales. In `scores`, leave a vector of the heads' largest scores,
    and one of their sums of weights."""
    count, peaks = (visible + 7) // 8 * 8, splat(-np.inf)
    for i in range(0, visible, 2):
        peaks = larger(peaks, keep(load(scores + _LINE * i), HEADS * (visible - i), -np.inf))
    peaks = larger(peaks, simd.swap_halves(peaks))
    sums = most = bound = splat(0)
    for i in range(0, count, 2):
        own, lanes = floats(scales + KEY_SCALE_BYTES * i), HEADS * (visible - i)
        shares = simd.exp(load(scores + _LINE * i) - peaks)
        weights = keep(shares * simd.splat_halves(own[0], own[3]), lanes, 0)
        store(scores + _LINE * i, weights)
        sums, most = sums + keep(shares, lanes, 0), larger(most, weights)
        bound = bound + keep(shares * simd.splat_halves(own[2], own[5]), lanes, 0)
    most, bound = larger(most, simd.swap_halves(most)), bound + simd.swap_halves(bound)
    scale = larger(most / splat(_LARGEST), bound / splat(_LARGEST_SUM))
    inverse = splat(1) / scale
    for i in range(0, count, 2):
        simd.store_pairs(out + _LINE * i // 2, load(scores + _LINE * i) * inverse)
    store(out + _PAIRS_BYTES, scale)
    store(scores, peaks)
    store(scores + 4 * LANES, sums + simd.swap_halves(sums))
