"""From a float matrix, or from its codes, to the blocks of `layout`."""

import numpy as np

from edgewise_quant import Grid, Rounded, round_matrix
from edgewise_xpu_gen.weights.layout import GROUP, SCALE_BYTES, TILE, Bytes, Floats, block_shape

GRIDS = {bits: Grid(bits, GROUP, "float16", signed=True) for bits in (4, 8)}


def quantise(matrix: Floats, bits: int) -> Bytes:
    """Raises ValueError if the grid cannot hold the values."""
    if bits < 32:
        return pack(round_matrix(matrix, GRIDS[bits]))
    tiles, groups, _ = shape = block_shape(len(matrix), matrix.shape[1], bits)
    padded = np.zeros((tiles * TILE, groups * GROUP), np.float32)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    columns = np.ascontiguousarray(padded.reshape(tiles, TILE, -1).transpose(0, 2, 1))
    return columns.view(np.uint8).reshape(shape)


def pack(matrix: Rounded) -> Bytes:
    bits, (rows, columns) = matrix.grid.bits, matrix.codes.shape
    tiles, groups, _ = shape = block_shape(rows, columns, bits)
    codes = np.full((tiles * TILE, groups * GROUP), 2 ** (bits - 1), np.uint8)
    codes[:rows, :columns] += matrix.codes.view(np.uint8)
    words = codes.view(np.uint32).reshape(tiles, TILE, groups, -1)
    if bits == 4:
        words = words[..., 0::2] | words[..., 1::2] << np.uint32(4)
    scales = np.zeros((tiles * TILE, groups), np.float16)
    scales[:rows] = matrix.scales
    blocks = np.empty(shape, np.uint8)
    blocks[..., :SCALE_BYTES].view(np.float16)[:] = scales.reshape(tiles, TILE, -1).swapaxes(1, 2)
    lanes = words.transpose(0, 2, 3, 1).reshape(tiles, groups, -1)
    blocks[..., SCALE_BYTES:].view(np.uint32)[:] = lanes
    return blocks
