"""The inner loops. Rows become the lanes of a vector, so no sum is ever reordered."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgewise_core.system.files import content_hash
from edgewise_core.system.jit import F, compiled
from edgewise_quant.grid import Floats

_LANES = 64
# Errors in large values count for more. A plain least-squares fit clips them, and makes a worse
# model than no search at all.
_EVEN_WEIGHT = np.float32(0.4)
_0, _1, _TINY = np.float32(0), np.float32(1), np.float32(1e-10)


def _compiled(function: F) -> F:
    # Without "nnan", min and max do not become vector code. Callers refuse what is not finite.
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"nnan", "nsz"}}
    return compiled(function, lambda: content_hash([Path(__file__)]), **options)


@_compiled
def search(
    values: Floats,
    importance: Floats,
    width: int,
    low: np.float32,
    high: np.float32,
    has_zero: bool,
    signed: bool,
    tries: Floats,
    scales: Floats,
    zeros: Floats,
) -> None:
    """Round each group at each of `tries`, fit it by weighted least squares, and keep the best.

    A try says how many codes past the grid's two ends the group's extremes land. Clipping them
    gives the other values a finer grid.
    """
    rows, columns = values.shape
    x, w = np.zeros((width, _LANES), np.float32), np.zeros((width, _LANES), np.float32)
    least, most = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    step, shift = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    total, mean = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    plain, square = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    cross, best = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    scale, zero = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
    centre = _1 if has_zero else _0
    for top in range(0, rows, _LANES):
        lanes = min(_LANES, rows - top)
        for group in range(scales.shape[1]):
            left = group * width
            count = min(width, columns - left)
            for r in range(lanes):
                row = values[top + r, left : left + count]
                for c in range(count):
                    x[c, r] = row[c]
            for r in range(lanes):
                least[r] = most[r] = centre * x[0, r]
                total[r] = mean[r] = best[r] = _0
            for c in range(count):
                for r in range(lanes):
                    least[r] = min(least[r], x[c, r])
                    most[r] = max(most[r], x[c, r])
            for c in range(count):
                share = importance[left + c]
                for r in range(lanes):
                    peak = max(most[r], -least[r], _TINY)
                    w[c, r] = share * (abs(x[c, r]) / peak + _EVEN_WEIGHT)
                    total[r] += w[c, r]
                    mean[r] += w[c, r] * x[c, r]
            for r in range(lanes):
                mean[r] *= centre / total[r]
            for attempt in range(len(tries)):
                bottom, ceiling = low - tries[attempt, 0], high + tries[attempt, 1]
                for r in range(lanes):
                    up, down = max(most[r], _TINY), min(least[r], -_TINY)
                    if has_zero:
                        step[r] = (ceiling - bottom) / max(most[r] - least[r], _TINY)
                    elif signed:
                        step[r] = bottom / (up if up > -down else down)
                    else:
                        step[r] = min(ceiling / up, bottom / down)
                    shift[r] = centre * (bottom - least[r] * step[r])
                    plain[r] = square[r] = cross[r] = _0
                if attempt == 0:
                    for r in range(lanes):
                        scale[r], zero[r] = _1 / step[r], -shift[r] / step[r]
                if len(tries) == 1:
                    break
                for c in range(count):
                    for r in range(lanes):
                        code = min(max(np.rint(x[c, r] * step[r] + shift[r]), low), high)
                        weighted = w[c, r] * code
                        plain[r] += weighted
                        square[r] += weighted * code
                        cross[r] += weighted * (x[c, r] - mean[r])
                for r in range(lanes):
                    mean_code = centre * plain[r] / total[r]
                    spread = square[r] - mean_code * plain[r]
                    fit = cross[r] / max(spread, _TINY)
                    if spread > np.float32(1e-3) * square[r] and fit * cross[r] > best[r]:
                        best[r], scale[r], zero[r] = fit * cross[r], fit, mean[r] - fit * mean_code
            for r in range(lanes):
                scales[top + r, group], zeros[top + r, group] = scale[r], zero[r]


@_compiled
def nearest(
    values: Floats,
    width: int,
    low: np.float32,
    high: np.float32,
    scales: Floats,
    zeros: Floats,
    codes: NDArray[np.int8],
) -> None:
    for row in range(len(values)):
        for group in range(scales.shape[1]):
            scale, zero = scales[row, group], zeros[row, group]
            step = _1 / scale if scale else _0
            x = values[row, group * width : (group + 1) * width]
            out = codes[row, group * width : (group + 1) * width]
            for c in range(len(x)):
                out[c] = np.int32(min(max(np.rint((x[c] - zero) * step), low), high))


@_compiled
def feed_back(
    columns: Floats,
    pull: Floats,
    factor: Floats,
    groups: NDArray[np.int64],
    low: np.float32,
    high: np.float32,
    scales: Floats,
    zeros: Floats,
    codes: NDArray[np.int8],
) -> None:
    """Round a block of [columns, rows], last first, so that each makes up for those after it.

    `pull` is what the later blocks ask of each. `columns` is left holding the errors.
    """
    count, rows = columns.shape
    wanted = np.empty(256, np.float32)
    for top in range(0, rows, 256):
        stop = min(rows, top + 256)
        for k in range(count - 1, -1, -1):
            x, asked, out = columns[k, top:stop], pull[k, top:stop], codes[k, top:stop]
            scale, zero = scales[groups[k], top:stop], zeros[groups[k], top:stop]
            for r in range(len(x)):
                wanted[r] = x[r] + asked[r] - zero[r]
            for j in range(k + 1, count):
                share, error = factor[j, k], columns[j, top:stop]
                for r in range(len(x)):
                    wanted[r] += share * error[r]
            for r in range(len(x)):
                code = min(max(np.rint(wanted[r] / (scale[r] if scale[r] else _1)), low), high)
                out[r] = np.int32(code)
                x[r] -= code * scale[r] + zero[r]
