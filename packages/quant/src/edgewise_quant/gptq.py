"""Rounding a matrix so that its output moves least on the inputs that it really gets.

This is GPTQ in the form of LDLQ, which needs one Cholesky factor and no inverse.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from edgewise_quant import kernels
from edgewise_quant.grid import Floats, Grid, Rounded, stack
from edgewise_quant.search import find_scales

T = TypeVar("T")
_BLOCK = 64
_DAMPING = 0.02
_SHRINK = 0.25
# Values rounded at a time. It bounds the memory that a large head takes.
_VALUES = 2**24


class Inputs:
    """The damped second moments H of [tokens, columns] inputs, each token with its weight."""

    def __init__(self, x: Tensor, weights: Tensor | None = None) -> None:
        x = x if weights is None else x * weights
        tokens, columns = x.shape
        squares = torch.linalg.vector_norm(x, dim=0).square()
        # Few tokens show correlations that are not there, so H is shrunk toward its diagonal.
        damping = _DAMPING * squares.mean() + _SHRINK * columns / tokens * squares + 1e-20
        self.importance: Floats = (squares + damping).cpu().numpy()
        self.order = squares.argsort(stable=True)
        x = x.index_select(1, self.order)
        moments = x.new_zeros(columns, columns)
        for left in range(0, columns, 512):  # the lower half is enough
            moments[left:, left : left + 512] = x[:, left:].T @ x[:, left : left + 512]
        del x
        moments.diagonal().add_(damping[self.order])
        self.factor = torch.linalg.cholesky(moments)

    def solve(self, products: Tensor) -> Tensor:
        """products @ inverse(H)"""
        solved = torch.cholesky_solve(products.index_select(1, self.order).T, self.factor).T
        return solved.index_select(1, self.order.argsort())

    def round(self, weight: Tensor, grid: Grid) -> Rounded:
        step = max(256, _VALUES // weight.shape[1])
        return stack([self._round(part, grid) for part in weight.split(step)])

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
        for left in reversed(range(0, len(errors), _BLOCK)):
            block = slice(left, left + _BLOCK)
            factor = self.factor[left:, block] / self.factor.diagonal()[block]
            pull = factor[_BLOCK:].T @ errors[block.stop :]
            x, asked, within = (
                t.contiguous().cpu().numpy() for t in (errors[block], pull, factor[:_BLOCK])
            )
            kernels.feed_back(x, asked, within, groups[block], low, high, *by_group, codes[block])
            errors[block] = torch.from_numpy(x)
        in_place = torch.from_numpy(codes[self.order.argsort().cpu().numpy()]).T.contiguous()
        return Rounded(grid, in_place.numpy(), scales, zeros if grid.zero else None)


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
