"""Choosing each group's scale and zero. It needs no torch."""

import itertools

import numpy as np

from edgewise_quant import kernels
from edgewise_quant.grid import Floats, Grid, Rounded

_SYMMETRIC = np.linspace(-1, 0.75, 16, dtype=np.float32)[:, None].repeat(2, 1)
_ASYMMETRIC = np.array([*itertools.product([-0.2, 0.15, 0.5, 0.9], repeat=2)], np.float32)
_UNCLIPPED = np.zeros((1, 2), np.float32)
_LARGEST = 1e15  # whose square is still a float32


def round_matrix(values: Floats, grid: Grid, importance: Floats | None = None) -> Rounded:
    """The nearest codes, on the scales that lose least. `importance` weights each column's error.

    Raises ValueError, with a phrase that can follow "has", if the grid cannot hold the values.
    """
    values = np.require(values, np.float32, ["C", "W"])
    scales, zeros = find_scales(values, grid, importance)
    codes = np.empty(values.shape, np.int8)
    low, high = map(np.float32, grid.codes)
    kernels.nearest(values, grid.width(values.shape[1]), low, high, scales, zeros, codes)
    return Rounded(grid, codes, scales, zeros if grid.zero else None)


def find_scales(values: Floats, grid: Grid, importance: Floats | None) -> tuple[Floats, Floats]:
    """[rows, groups] scales and zeros; the zeros are 0 on a grid that has none."""
    rows, columns = values.shape
    peak = np.maximum(values.max(), -values.min())
    if not np.isfinite(peak):
        raise ValueError("NaN or infinite values")
    if peak > _LARGEST:
        raise ValueError("values too large to quantise")
    weights = np.ones(columns, np.float32)
    if importance is not None and importance.any():
        weights[:] = np.maximum(importance / importance.mean(), 1e-6)
    tries = _UNCLIPPED if grid.bits >= 8 else _ASYMMETRIC if grid.zero else _SYMMETRIC
    scales, zeros = np.empty((2, rows, grid.groups(columns)), np.float32)
    low, high = map(np.float32, grid.codes)
    width = grid.width(columns)
    kernels.search(values, weights, width, low, high, grid.zero, grid.signed, tries, scales, zeros)
    if not grid.signed:
        scales = np.maximum(scales, np.float32(2.0 ** (-24 if grid.scale == "float16" else -40)))
    scales, zeros = grid.storable(scales), grid.storable(zeros)
    if not (np.isfinite(scales).all() and np.isfinite(zeros).all()):
        raise ValueError("values too large to quantise")
    return scales, zeros
