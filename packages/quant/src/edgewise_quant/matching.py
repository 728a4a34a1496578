"""Which of a file's matrices stands for which of the source's.

A .pte file names none of them, and exporters name, split and reorder them as they please. So they
are told by their content, and a matrix that resembles nothing by its place.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from edgewise_quant.grid import Floats

# Unrelated rows of even 64 values stay below this.
_ALIKE = 0.5


class Stored(NamedTuple):
    """A matrix that is read in parts."""

    rows: int
    columns: int
    read: Callable[[Any], Floats]
    """The values of some rows, by a slice or a list of indices."""


def held(values: Floats) -> Stored:
    return Stored(len(values), values.shape[1], values.__getitem__)


def cosine(a: Floats, b: Floats) -> float:
    norms = float(np.linalg.norm(a)) * float(np.linalg.norm(b))
    return float(np.vdot(a, b)) / norms if 0 < norms < np.inf else 0


class Matcher:
    """`stored` is in the order in which the file uses them. Ask for layer after layer."""

    def __init__(self, stored: Sequence[Stored], head_size: int | None) -> None:
        self._stored, self._head_size = stored, head_size
        self._free = list(range(len(stored)))
        # No exporter moves a matrix's first row or its last.
        self._ends = functools.cache(lambda n: stored[n].read([0, stored[n].rows - 1]))

    def match(self, wanted: Mapping[str, Stored]) -> dict[str, Stored]:
        """The file's, with their rows in the source's order. Leaves out those that it lacks."""
        found = {name: self._alike(source) for name, source in wanted.items()}
        for name, source in wanted.items():
            if not found[name]:
                same = [n for n in self._free if self._stored[n][:2] == source[:2]][:1]
                found[name] = self._take(same)
        return {
            name: self._joined(name, parts, wanted[name]) for name, parts in found.items() if parts
        }

    def _alike(self, source: Stored) -> list[int]:
        """One matrix, or several if the source's is fused and the file's are not."""
        parts: list[int] = []
        start, ends = 0, functools.cache(lambda *rows: source.read(list(rows)))
        while start < source.rows:
            scores = {
                n: cosine(self._ends(n), ends(start, start + rows - 1))
                for n in self._free
                for rows, columns, _ in [self._stored[n]]
                if columns == source.columns and start + rows <= source.rows and n not in parts
            }
            best = max(scores, key=scores.__getitem__, default=None)
            if best is None or scores[best] < _ALIKE:
                return []
            parts.append(best)
            start += self._stored[best].rows
        return self._take(parts)

    def _take(self, parts: list[int]) -> list[int]:
        self._free = [n for n in self._free if n not in parts]
        return parts

    def _joined(self, name: str, parts: Sequence[int], like: Stored) -> Stored:
        pieces, start, size = [], 0, self._head_size
        for stored in (self._stored[n] for n in parts):
            if name.endswith(("q_proj", "k_proj", "qkv_proj")) and size and not stored.rows % size:
                stored = _in_halves(stored, like.read(slice(start, start + size)))
            pieces.append(stored)
            start += stored.rows

        def read(rows: Any) -> Floats:
            values: Floats = np.concatenate([piece.read(slice(None)) for piece in pieces])[rows]
            return values

        return pieces[0] if len(pieces) == 1 else like._replace(read=read)


def _in_halves(stored: Stored, head: Floats) -> Stored:
    """Meta's layout, which ExecuTorch's Llama has, interleaves the halves of each head's rows."""
    size = len(head)
    halves = np.arange(stored.rows).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
    plain, undone = (stored.read(order) for order in (slice(size), halves[:size]))
    if cosine(undone, head) > max(_ALIKE, cosine(plain, head)):
        return stored._replace(read=lambda rows: stored.read(halves[rows]))
    return stored
