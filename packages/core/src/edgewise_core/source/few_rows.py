"""A few rows times a bfloat16 matrix, which is read where it lies.

A BLAS needs the matrix widened, and then repacks it. For a step of generation, those two take
longer than the product.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
from numpy.typing import NDArray

from edgewise_core.system.files import content_hash
from edgewise_core.system.jit import F, compiled

Floats = NDArray[np.float32]
_TILE = 3
# Fewer weights are done before another thread has woken.
_WEIGHTS_A_THREAD = 2**18
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}}


def product(inputs: Floats, weights: NDArray[np.int16], threads: int) -> Floats:
    """inputs @ weights.T, with the same bits for any number of threads."""
    rows, count = len(inputs), len(weights)
    outputs = np.empty((rows + -rows % _TILE, count + -count % _TILE), np.float32)
    parts = max(1, min(threads, weights.size // _WEIGHTS_A_THREAD))
    step = _TILE * -(-count // (_TILE * parts))
    run = functools.partial(_tiles, inputs, weights, outputs, step)
    others = [_pool(os.getpid()).submit(run, first) for first in range(step, count, step)]
    run(0)
    for other in others:
        other.result()
    return outputs[:rows, :count]


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, as a fork has no threads."""
    return ThreadPoolExecutor(os.cpu_count())


def _compiled(function: F) -> F:
    return compiled(function, lambda: content_hash([Path(__file__)]), **_OPTIONS)


@numba.njit(**_OPTIONS)  # type: ignore[untyped-decorator]
def _wide(bits: np.int16) -> np.float32:
    return np.int32(np.int32(bits) << 16).view(np.float32)


@_compiled
def _tiles(
    inputs: Floats, weights: NDArray[np.int16], outputs: Floats, step: int, first: int
) -> None:
    """Nine sums at a time fill the registers of AVX2. At an edge, the last row is done again."""
    end, last = len(weights) - 1, len(inputs) - 1
    for n in range(first, min(first + step, len(weights)), _TILE):
        w0, w1, w2 = weights[n], weights[min(n + 1, end)], weights[min(n + 2, end)]
        for m in range(0, len(inputs), _TILE):
            x0, x1, x2 = inputs[m], inputs[min(m + 1, last)], inputs[min(m + 2, last)]
            a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = np.float32(0)
            if m == last:
                for k in range(len(w0)):
                    p, q, r = _wide(w0[k]), _wide(w1[k]), _wide(w2[k])
                    a0, a1, a2 = a0 + p * x0[k], a1 + q * x0[k], a2 + r * x0[k]
            else:
                for k in range(len(w0)):
                    p, q, r = _wide(w0[k]), _wide(w1[k]), _wide(w2[k])
                    a0, a1, a2 = a0 + p * x0[k], a1 + q * x0[k], a2 + r * x0[k]
                    b0, b1, b2 = b0 + p * x1[k], b1 + q * x1[k], b2 + r * x1[k]
                    c0, c1, c2 = c0 + p * x2[k], c1 + q * x2[k], c2 + r * x2[k]
            outputs[m, n], outputs[m, n + 1], outputs[m, n + 2] = a0, a1, a2
            outputs[m + 1, n], outputs[m + 1, n + 1], outputs[m + 1, n + 2] = b0, b1, b2
            outputs[m + 2, n], outputs[m + 2, n + 1], outputs[m + 2, n + 2] = c0, c1, c2
