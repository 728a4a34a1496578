"""Routing tokens to experts.

A token has one copy for each of its experts, and the copies are sorted by expert, so that each
expert that is used runs once, on consecutive rows. The routing table holds int64s: the number of
experts used, their (expert, first row, rows), and then the row of each copy. Their shares of the
result are floats, in `y`.
"""

import numpy as np

from edgewise_xpu_gen.native import kernels, simd
from edgewise_xpu_gen.native.instructions import Record
from edgewise_xpu_gen.native.jit import kernel
from edgewise_xpu_gen.native.simd import LANES, floats, ints, keep, load, splat, store


def table_size(experts: int, copies: int) -> int:
    return 1 + 3 * experts + copies


@kernel
def _places(op: Record) -> int:
    address: int = op.routing + 8 * (1 + 3 * op.experts)
    return address


@kernel
def _take_best(scores: int, count: int) -> int:
    """The index of the largest, which is then struck out. Always in range, even among NaNs."""
    best = 0
    for index in range(count):
        if floats(scores)[index] > floats(scores)[best]:
            best = index
    floats(scores)[best] = -np.inf
    return best


@kernel
def _rule_out_groups(op: Record, choices: int, sums: int) -> None:
    size = op.experts // op.groups
    for group in range(op.groups):
        best = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            choice = floats(choices)[expert]
            best, second = max(best, choice), max(second, min(best, choice))
        floats(sums)[group] = best + second
    for _ in range(op.kept_groups):
        _take_best(sums, op.groups)
    for expert in range(op.experts):
        if floats(sums)[expert // size] > -np.inf:
            floats(choices)[expert] = -np.inf


@kernel
def _softmax(count: int, logits: int, out: int) -> None:
    peaks, sums = splat(-np.inf), splat(0)
    for i in range(0, count, LANES):
        peaks = simd.larger(peaks, keep(load(logits + 4 * i), count - i, -np.inf))
    for i in range(0, count, LANES):
        weights = keep(simd.exp(load(logits + 4 * i) - splat(simd.largest(peaks))), count - i, 0)
        store(out + 4 * i, weights)
        sums = sums + weights
    for i in range(0, count, LANES):
        store(out + 4 * i, load(out + 4 * i) / splat(simd.total(sums)))


@kernel
def route(op: Record, rows: int, scratch: int) -> None:
    """From the router's logits (x) to the table and the shares (out)."""
    stride = 4 * (op.experts + LANES)
    scores, choices, places = scratch, scratch + stride, ints(_places(op))
    for row in range(rows):
        logits = op.x + row * op.x_stride
        if op.softmax:
            _softmax(op.experts, logits, scores)
            kernels.copy(op.experts, logits, choices)
        else:
            for at in range(0, 4 * op.experts, 4 * LANES):
                score = splat(1) / (splat(1) + simd.exp(splat(0) - load(logits + at)))
                store(scores + at, score)
                store(choices + at, score + load(op.weight + at))
        if op.kept_groups < op.groups:
            _rule_out_groups(op, choices, choices + stride)
        shares, whole = floats(op.out + row * op.out_stride), 1e-20
        for pick in range(op.per_token):
            expert = _take_best(choices, op.experts)
            places[row * op.per_token + pick], shares[pick] = expert, floats(scores)[expert]
            whole += shares[pick]
        for pick in range(op.per_token):
            shares[pick] *= op.factor / whole if op.normalise else op.factor

    table, cursors = ints(op.routing), ints(scratch)
    for expert in range(op.experts):
        cursors[expert] = 0
    for copy in range(rows * op.per_token):
        cursors[places[copy]] += 1
    used = first = 0
    for expert in range(op.experts):
        count, cursors[expert] = cursors[expert], first
        if count:
            table[1 + 3 * used], table[2 + 3 * used], table[3 + 3 * used] = expert, first, count
            used, first = used + 1, first + count
    table[0] = used
    for copy in range(rows * op.per_token):
        expert = places[copy]
        places[copy] = cursors[expert]
        cursors[expert] += 1


@kernel
def scatter(op: Record, row: int, x: int) -> None:
    for copy in range(row * op.per_token, (row + 1) * op.per_token):
        kernels.copy(op.width, x, op.out + ints(_places(op))[copy] * op.out_stride)


@kernel
def combine(op: Record, row: int, shares: int, out: int) -> None:
    for at in range(0, 4 * op.width, 4 * LANES):
        mixed = splat(0)
        for pick in range(op.per_token):
            result = op.x + ints(_places(op))[row * op.per_token + pick] * op.x_stride
            mixed = mixed + load(result + at) * splat(floats(shares)[pick])
        store(out + at, mixed)
