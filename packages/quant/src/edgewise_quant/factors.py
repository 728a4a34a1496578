"""Cholesky's factor L of H = x'x + diag(damping), for [tokens, columns] inputs x.

It is made a panel of columns at a time, so that nearly all the work is in matrix products, which
run twice as fast as LAPACK's own factoring.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

PANEL = 256
Panels = Iterator[tuple[slice, Tensor, Tensor]]
"""Last first: a panel's columns, its square on L's diagonal, and L[later, columns]' errors[later].
The caller fills in a panel's errors before it asks for the next."""


class Dense:
    def __init__(self, x: Tensor, damping: Tensor) -> None:
        self._factor = factor = x.new_zeros(len(damping), len(damping))
        for own in _panels(len(damping)):
            before, onward = slice(own.start), slice(own.start, None)
            panel = x[:, onward].T @ x[:, own]
            panel.diagonal().add_(damping[own])
            panel.addmm_(factor[onward, before], factor[own, before].T, alpha=-1)
            factor[own, own] = corner = torch.linalg.cholesky(panel[:PANEL])
            factor[own.stop :, own] = _divide(corner, panel[PANEL:].T).T

    def panels(self, errors: Tensor) -> Panels:
        for own in reversed(_panels(len(errors))):
            below = self._factor[own.stop :, own]
            yield own, self._factor[own, own], below.T @ errors[own.stop :]

    def solve(self, products: Tensor) -> Tensor:
        """products @ inverse(H)"""
        halfway = _divide(self._factor, products.T)
        return torch.linalg.solve_triangular(self._factor.T, halfway, upper=True).T


class LowRank:
    """The same factor, with half the work where there are four columns for each token.

    What is left of H after a panel is diag(damping) + x' M x, with M of [tokens, tokens]. So L
    below a panel is x' U', with U of [panel, tokens].
    """

    def __init__(self, x: Tensor, damping: Tensor) -> None:
        self._x, self._parts = x, []
        left = torch.eye(len(x), device=x.device)
        for own in _panels(len(damping)):
            seen = x[:, own].T @ left
            corner = torch.linalg.cholesky(torch.diag(damping[own]).addmm_(seen, x[:, own]))
            below = _divide(corner, seen)
            left.addmm_(below.T, below, alpha=-1)
            self._parts.append((own, corner, below))

    def panels(self, errors: Tensor) -> Panels:
        outputs = errors.new_zeros(len(self._x), errors.shape[1])
        for own, corner, below in reversed(self._parts):
            yield own, corner, below @ outputs
            outputs.addmm_(self._x[:, own], errors[own])


def _panels(columns: int) -> list[slice]:
    return [slice(start, start + PANEL) for start in range(0, columns, PANEL)]


def _divide(lower: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, values, upper=False)
