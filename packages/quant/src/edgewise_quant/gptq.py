"""Rounding a matrix so that its output moves least on the inputs that it really gets.

This is GPTQ in the form of LDLQ, which needs one Cholesky factor and no inverse.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from edgewise_quant import factors, kernels
from edgewise_quant.grid import Floats, Grid, Rounded, stack
from edgewise_quant.search import find_scales

T = TypeVar("T")
_BLOCK = 32
_DAMPING = 0.02
_SHRINK = 0.25
# Values rounded at a time. It bounds the memory that a large head takes.
_VALUES = 2**24


class Inputs:
    """The damped second moments H of [tokens, columns] inputs, each token with its weight."""

    def __init__(self, x: Tensor, weights: Tensor | None = None, *, solves: bool = False) -> None:
        x = x if weights is None else x * weights
        tokens, columns = x.shape
        squares = torch.stack([rows.square().sum(0) for rows in x.split(256)]).sum(0)
        # Few tokens show correlations that are not there, so H is shrunk toward its diagonal.
        damping = _DAMPING * squares.mean() + _SHRINK * columns / tokens * squares + 1e-20
        self.importance: Floats = (squares + damping).cpu().numpy()
        self.order = squares.argsort(stable=True)
        kind = factors.Dense if solves or columns < 3 * tokens else factors.LowRank
        self.factor = kind(x.index_select(1, self.order), damping[self.order])

    def solve(self, products: Tensor) -> Tensor:
        """products @ inverse(H), if `solves` was asked for."""
        assert isinstance(self.factor, factors.Dense)
        solved = self.factor.solve(products.index_select(1, self.order))
        return solved.index_select(1, self.order.argsort())

    def round(self, weight: Tensor, grid: Grid) -> Rounded:
        return stack([self._round(part, grid) for part in weight.split(rows_at_a_time(weight))])

    def _round(self, weight: Tensor, grid: Grid) -> Rounded:
        """The columns with the largest inputs go first, while most others can make up for them."""
        values = weight.contiguous().cpu().numpy()
        found = in_threads(lambda part: find_scales(part, grid, self.importance), values)
        scales, zeros = (np.concatenate(parts) for parts in zip(*found, strict=True))
        by_group = np.ascontiguousarray(scales.T), np.ascontiguousarray(zeros.T)
        groups = self.order.cpu().numpy() // grid.width(weight.shape[1])
        errors = weight.T.contiguous().index_select(0, self.order)  # once they are rounded
        codes = np.empty(errors.shape, np.int8)
        low, high = map(np.float32, grid.codes)
        for own, corner, later_panels in self.factor.panels(errors):
            sizes, x = corner.diagonal(), errors[own].cpu()
            factor, pulls = (corner / sizes).cpu(), later_panels.div_(sizes[:, None]).cpu()
            for left in reversed(range(0, len(x), _BLOCK)):
                block, later = slice(left, left + _BLOCK), slice(left + _BLOCK, None)
                pull = pulls[block].addmm_(factor[later, block].T, x[later])
                within = factor[block, block].contiguous().numpy()
                arrays = x[block].numpy(), pull.numpy(), within, groups[own][block]
                kernels.feed_back(*arrays, low, high, *by_group, codes[own][block])
            errors[own] = x
        in_place = torch.from_numpy(codes[self.order.argsort().cpu().numpy()]).T.contiguous()
        return Rounded(grid, in_place.numpy(), scales, zeros if grid.zero else None)


def rows_at_a_time(weight: Tensor) -> int:
    return max(256, _VALUES // int(weight.shape[1]))


def in_threads(work: Callable[[Floats], T], values: Floats) -> list[T]:
    """Share the rows of a matrix among torch's number of threads."""
    parts = np.array_split(values, min(torch.get_num_threads(), len(values)))
    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(work, parts))


def round_inputs(x: Tensor, group: int | None, symmetric: bool = False) -> Tensor:
    """As a runtime rounds activations: to 8 bits, from each group's least value to its greatest."""
    if group is None:
        return x
    groups = x.unflatten(-1, (-1, group if group and not x.shape[-1] % group else x.shape[-1]))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    step = (torch.maximum(high, -low) / 127 if symmetric else (high - low) / 255).clamp(min=1e-30)
    return (groups / step).round_().mul_(step).flatten(-2)
