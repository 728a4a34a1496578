"""Spending a file's bytes on the matrices that gain most."""

import math
from collections.abc import Hashable, Mapping, Sequence

from edgewise_core.errors import UsageError
from edgewise_quant.grid import Grid
from edgewise_quant.target import Matrix, Target

MB = 1_000_000


def size_in_words(size: int) -> str:
    """Rounded up, so that --max-mb can be given the same number."""
    digits = 1 if size >= 10 * MB else 3
    return f"{math.ceil(size * 10**digits / MB) / 10**digits:.{digits}f}"


def too_small(max_mb: float, needed: int) -> UsageError:
    least = size_in_words(needed)
    return UsageError(
        f"--max-mb is {max_mb:g}, and the smallest export of this model takes {least} MB. "
        f"Give --max-mb {least} or more."
    )


class Budget:
    def __init__(self, matrices: Sequence[Matrix], target: Target, max_mb: float | None) -> None:
        self._target = target
        self.choices = {m: list(grids) for m in matrices if (grids := target.grids(m))}
        least = sum(_size(matrix, grids[0]) for matrix, grids in self.choices.items())
        if max_mb is not None:
            self.spare = round(max_mb * MB) - target.other_bytes - least
            if self.spare < 0:
                raise too_small(max_mb, target.other_bytes + least)
        elif usual := target.usual:
            plain = sum(_size(matrix, usual(matrix)) for matrix in self.choices)
            self.spare = max(0, plain - plain // 500 - least)  # the record takes some room too
        else:
            self.spare = 0

    def has_room(self, extra: Matrix) -> bool:
        grids = self._target.grids(extra)
        return bool(grids) and _size(extra, grids[-1]) <= self.spare

    def add(self, extra: Matrix) -> None:
        """On its finest grid."""
        self.choices[extra] = [self._target.grids(extra)[-1]]
        self.spare -= _size(extra, self.choices[extra][0])

    @property
    def open(self) -> dict[str, list[Grid]]:
        """The choices of the matrices whose gains `spend` needs: none, if all fit or none does."""
        units = [unit for unit in self._units() if 0 < self._cost(unit, 0, 1) <= self.spare]
        if sum(self._cost(unit, 0, -1) for unit in units) <= self.spare:
            return {}
        return {matrix.name: self.choices[matrix] for unit in units for matrix in unit}

    def spend(self, losses: Mapping[tuple[str, Grid], float]) -> dict[str, Grid]:
        """Take the step up with the most gain for each byte, for as long as one fits."""
        picks, spare = dict.fromkeys(self._units(), 0), self.spare

        def gain(unit: tuple[Matrix, ...]) -> float:
            now, then = (
                sum(losses.get((m.name, self._grid(m, pick)), 0) for m in unit)
                for pick in (picks[unit], picks[unit] + 1)
            )
            return (now - then) / step(unit)

        def step(unit: tuple[Matrix, ...]) -> int:
            return self._cost(unit, picks[unit], picks[unit] + 1)

        while fitting := [unit for unit in picks if 0 < step(unit) <= spare]:
            unit = max(fitting, key=gain)
            spare -= step(unit)
            picks[unit] += 1
        return {m.name: self._grid(m, pick) for unit, pick in picks.items() for m in unit}

    def size(self, grids: Mapping[str, Grid]) -> int:
        return sum(_size(matrix, grids[matrix.name]) for matrix in self.choices)

    def _units(self) -> list[tuple[Matrix, ...]]:
        units: dict[Hashable, list[Matrix]] = {}
        for matrix in self.choices:
            units.setdefault(self._target.together(matrix), []).append(matrix)
        return [tuple(unit) for unit in units.values()]

    def _grid(self, matrix: Matrix, pick: int) -> Grid:
        return self.choices[matrix][min(pick, len(self.choices[matrix]) - 1)]

    def _cost(self, unit: Sequence[Matrix], old: int, new: int) -> int:
        return sum(_size(m, self._grid(m, new)) - _size(m, self._grid(m, old)) for m in unit)


def _size(matrix: Matrix, grid: Grid) -> int:
    return grid.size(matrix.rows, matrix.columns)
