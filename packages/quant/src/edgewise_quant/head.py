"""The head of the source and of a file, a block of rows at a time.

With 150,000 tokens, one float32 copy of it is as large as four layers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from edgewise_quant.matching import Stored

_BLOCK_VALUES = 2**20
Rows = Callable[[slice], Tensor]


class Head:
    def __init__(self, linear: Any, turn: Tensor) -> None:
        """The export's transform multiplies the rows of the source's `linear` by `turn`."""
        self._weight, self._bias, self._turn = linear.weight, linear.bias, turn
        count, width = self._weight.shape
        self.stored = Stored(count, width, lambda rows: (self._own(rows) @ turn).numpy())
        """The source's, transformed."""
        self.file: Stored | None = None
        """None takes the source's for it."""

    def of_source(self, x: Tensor) -> Tensor:
        return self._forward(self._own, x @ self._turn.T)

    def of_file(self, x: Tensor) -> Tensor:
        return self._forward(self._read, x) if self.file else self.of_source(x)

    def back_halfway(self, gradient: Tensor) -> Tensor:
        """The gradient at the input of the mean of both."""
        source = self._back(self._own, gradient) @ self._turn
        return (source + self._back(self._read, gradient)) / 2 if self.file else source

    def _own(self, rows: Any) -> Tensor:
        return self._weight[rows].float()

    def _read(self, rows: slice) -> Tensor:
        assert self.file is not None
        return torch.from_numpy(self.file.read(rows))

    def _blocks(self) -> Iterator[slice]:
        step = max(256, _BLOCK_VALUES // self.stored.columns)
        return (slice(start, start + step) for start in range(0, self.stored.rows, step))

    def _forward(self, read: Rows, x: Tensor) -> Tensor:
        scores = x.new_empty(len(x), self.stored.rows)
        for rows in self._blocks():
            torch.mm(x, read(rows).T, out=scores[:, rows])
        return scores if self._bias is None else scores.add_(self._bias)

    def _back(self, read: Rows, gradient: Tensor) -> Tensor:
        total = gradient.new_zeros(len(gradient), self.stored.columns)
        for rows in self._blocks():
            total.addmm_(gradient[:, rows], read(rows))
        return total
