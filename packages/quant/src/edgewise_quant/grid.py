"""The values that a runtime can store, and a matrix of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Grid:
    """A value is code * scale, plus a zero if there is one. A group of columns shares them."""

    bits: int
    group: int
    """0 for a whole row. A row's last group may be short."""
    scale: Literal["float32", "float16", "bfloat16"] = "float32"
    """The type of the scales and the zeros."""
    zero: bool = False
    signed: bool = False
    """Whether a scale may be negative, or 0."""

    @property
    def codes(self) -> tuple[int, int]:
        """The lowest and the highest. Some symmetric 8-bit kernels overflow on -128."""
        high = 2 ** (self.bits - 1) - 1
        return -high - (self.zero or self.bits < 8), high

    def width(self, columns: int) -> int:
        return self.group or columns

    def groups(self, columns: int) -> int:
        return -(-columns // self.width(columns))

    def size(self, rows: int, columns: int) -> int:
        """The bytes of a matrix, with its last group filled up."""
        numbers = (1 + self.zero) * (4 if self.scale == "float32" else 2)
        return rows * self.groups(columns) * (self.width(columns) * self.bits // 8 + numbers)

    def storable(self, numbers: Floats) -> Floats:
        """The nearest numbers of the scales' type; infinite for one that is too large."""
        if self.scale == "bfloat16":
            return ((numbers.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
        with np.errstate(over="ignore"):
            return numbers.astype(self.scale).astype(np.float32)


@dataclass(frozen=True)
class Rounded:
    grid: Grid
    codes: NDArray[np.int8]
    """[rows, columns]"""
    scales: Floats
    """[rows, groups], already exact in the grid's type, as the zeros are."""
    zeros: Floats | None

    def values(self) -> Floats:
        (rows, columns), groups = self.codes.shape, self.scales.shape[1]
        values = np.zeros((rows, groups * self.grid.width(columns)), np.float32)
        values[:, :columns] = self.codes
        grouped = values.reshape(rows, groups, self.grid.width(columns))
        grouped *= self.scales[..., None]
        if self.zeros is not None:
            grouped += self.zeros[..., None]
        return np.ascontiguousarray(values[:, :columns])

    def take(self, rows: slice | NDArray[np.intp]) -> "Rounded":
        zeros = None if self.zeros is None else self.zeros[rows]
        return Rounded(self.grid, self.codes[rows], self.scales[rows], zeros)


def stack(parts: Sequence[Rounded]) -> Rounded:
    """The rows of matrices that have one grid."""
    (grid,) = {part.grid for part in parts}
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return Rounded(
        grid,
        np.concatenate([part.codes for part in parts]),
        np.concatenate([part.scales for part in parts]),
        np.concatenate(zeros) if zeros else None,
    )
