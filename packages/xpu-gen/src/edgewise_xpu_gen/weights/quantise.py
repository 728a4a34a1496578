"""From a float matrix to the blocks of `layout`."""

import numpy as np
from numpy.typing import NDArray

from edgewise_xpu_gen.jit import entry
from edgewise_xpu_gen.weights.layout import GROUP, SCALE_BYTES, TILE, Bytes, Floats, block_shape

# The codes that a group's largest value is tried at. Beyond -8 it is clipped, which gives the
# other values a finer grid.
_TARGETS = {4: np.linspace(-7, -8.75, 16, dtype=np.float32), 8: np.array([-127], np.float32)}
# Errors in large values count for more. A plain least-squares fit clips them, and makes a worse
# model than no search at all.
_EVEN_WEIGHT = np.float32(0.4)


def quantise(matrix: Floats, bits: int) -> Bytes:
    """The values must be finite. Raises ValueError if a scale does not fit float16."""
    tiles, groups, _ = shape = block_shape(len(matrix), matrix.shape[1], bits)
    padded = np.zeros((tiles * TILE, groups * GROUP), np.float32)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    columns = np.ascontiguousarray(padded.reshape(tiles, TILE, -1).transpose(0, 2, 1))
    if bits == 32:
        return columns.view(np.uint8).reshape(shape)
    blocks = np.zeros(shape, np.uint8)
    scales = np.empty((tiles * groups, TILE), np.float32)
    codes = blocks.reshape(tiles * groups, -1).view(np.uint32)
    _search(columns.reshape(-1, GROUP, TILE), _TARGETS[bits], bits, scales, codes)
    if not np.abs(scales).max() <= np.finfo(np.float16).max:
        raise ValueError("values too large to quantise")
    blocks[..., :SCALE_BYTES] = scales.astype(np.float16).view(np.uint8).reshape(tiles, groups, -1)
    return blocks


@entry
def _search(
    blocks: Floats, targets: Floats, bits: int, scales: Floats, words: NDArray[np.uint32]
) -> None:
    """For each target, round, fit the scale by weighted least squares, and keep the best fit.

    Inner loops run over a tile's rows, which become the lanes of a vector.
    """
    zero = np.float32(0)
    low = np.float32(-(1 << (bits - 1)))
    high = np.float32(-low - 1)
    lanes = blocks.shape[2]
    work = np.empty((6, lanes), np.float32)
    peak, step, cross, square, best, best_step = (
        work[0],
        work[1],
        work[2],
        work[3],
        work[4],
        work[5],
    )
    for index in range(len(blocks)):
        x, scale = blocks[index], scales[index]
        for row in range(lanes):
            peak[row] = best[row] = best_step[row] = scale[row] = zero
        for column in range(GROUP):
            for row in range(lanes):
                value = x[column, row]
                peak[row] = value if abs(value) > abs(peak[row]) else peak[row]
        for target in targets:
            for row in range(lanes):
                step[row] = target / peak[row] if abs(peak[row]) > 1e-10 else zero
                cross[row] = square[row] = zero
            for column in range(GROUP):
                for row in range(lanes):
                    value = x[column, row]
                    code = min(max(np.rint(value * step[row]), low), high)
                    weight = abs(value) + _EVEN_WEIGHT * abs(peak[row])
                    cross[row] += weight * code * value
                    square[row] += weight * code * code
            for row in range(lanes):
                fit = cross[row] / square[row]
                if fit * cross[row] > best[row]:
                    best[row], best_step[row], scale[row] = fit * cross[row], step[row], fit
        for column in range(GROUP):
            first = SCALE_BYTES // 4 + column * bits // 32 * TILE
            shift = 8 * (column % 4) + (column & 4 if bits == 4 else 0)
            out = words[index, first : first + TILE]
            for row in range(lanes):
                code = min(max(np.rint(x[column, row] * best_step[row]), low), high)
                out[row] |= np.uint32(np.int32(code - low) << shift)
