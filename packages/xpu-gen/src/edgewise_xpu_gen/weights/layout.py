"""How a matrix lies in weights.bin.

Rows are cut into tiles of 32 and columns into groups of 32, both padded with zeros. A tile's
groups follow each other, each as one block:

- 4 bits: 32 float16 scales, then bytes [4, 32 rows, 4]. Byte [j, row, i] holds column 8j + i in
  its low half and column 8j + 4 + i in its high half. A value is scale * (code - 8).
- 8 bits: 32 float16 scales, then bytes [8, 32 rows, 4] for column 4j + i: scale * (code - 128).
- 32 bits: float32 [32 columns, 32 rows].

So one vector load holds four columns of many rows, and a product needs no sum across lanes.
"""

import numpy as np
from numpy.typing import NDArray

TILE = 32
GROUP = 32
SCALE_BYTES = 2 * TILE
BLOCK_BYTES = {4: SCALE_BYTES + 16 * TILE, 8: SCALE_BYTES + 32 * TILE, 32: 4 * GROUP * TILE}

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def block_shape(rows: int, columns: int, bits: int) -> tuple[int, int, int]:
    return pieces(rows, TILE), pieces(columns, GROUP), BLOCK_BYTES[bits]


def unpack(blocks: Bytes, bits: int) -> tuple[Bytes, NDArray[np.float16]]:
    """Row-major codes [rows, groups, bytes], low half first, and scales [rows, groups, 1]."""
    tiles, groups, _ = blocks.shape
    scales = blocks[..., :SCALE_BYTES].view(np.float16).transpose(0, 2, 1)
    words = blocks[..., SCALE_BYTES:].view(np.uint32).reshape(tiles, groups, -1, TILE)
    words = np.ascontiguousarray(words.transpose(0, 3, 1, 2))
    if bits == 4:
        # A word's nibbles are columns 0 4 1 5 2 6 3 7; two swaps sort them.
        for shift, mask in (4, 0x00F000F0), (8, 0x0000FF00):
            swap = (words ^ (words >> shift)) & mask
            words ^= swap ^ (swap << shift)
    codes = words.view(np.uint8).reshape(tiles * TILE, groups, -1)
    return codes, np.ascontiguousarray(scales).reshape(tiles * TILE, groups, 1)


def values(blocks: Bytes, bits: int) -> Floats:
    """The matrix that the blocks stand for, with its padding."""
    rows = len(blocks) * TILE
    if bits == 32:
        columns = blocks.view(np.float32).reshape(len(blocks), -1, TILE)
        return np.ascontiguousarray(columns.transpose(0, 2, 1)).reshape(rows, -1)
    codes, scales = unpack(blocks, bits)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(rows, -1, GROUP)
    return np.asarray((codes - np.float32(2 ** (bits - 1))) * scales, np.float32).reshape(rows, -1)
