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
Loader = Callable[[], Floats]


class Stored(NamedTuple):
    """A matrix in a file."""

    rows: int
    columns: int
    read: Callable[[Any], Floats]
    """The values of some rows, by a slice or a list of indices."""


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

    def match(self, wanted: Mapping[str, Floats]) -> dict[str, Loader]:
        """Leaves out those that the file lacks."""
        found = {name: self._alike(values) for name, values in wanted.items()}
        for name, values in wanted.items():
            if not found[name]:
                same = [n for n in self._free if self._stored[n][:2] == values.shape][:1]
                found[name] = self._take(same)
        return {
            name: self._loader(name, parts, wanted[name]) for name, parts in found.items() if parts
        }

    def _alike(self, values: Floats) -> list[int]:
        """One matrix, or several if the source's is fused and the file's are not."""
        parts: list[int] = []
        start = 0
        while start < len(values):
            scores = {
                n: cosine(self._ends(n), values[[start, start + rows - 1]])
                for n in self._free
                for rows, columns, _ in [self._stored[n]]
                if columns == values.shape[1] and start + rows <= len(values) and n not in parts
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

    def _loader(self, name: str, parts: Sequence[int], like: Floats) -> Loader:
        reads, start = [], 0
        for stored in (self._stored[n] for n in parts):
            rows: Any = slice(None)
            size = self._head_size
            if name.endswith(("q_proj", "k_proj", "qkv_proj")) and size and not stored.rows % size:
                # Meta's layout, which ExecuTorch's Llama has, interleaves the halves of each head.
                halves = np.arange(stored.rows).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
                head = like[start : start + size]
                plain, undone = (stored.read(order) for order in (slice(size), halves[:size]))
                rows = halves if cosine(undone, head) > max(_ALIKE, cosine(plain, head)) else rows
            reads.append(functools.partial(stored.read, rows))
            start += stored.rows
        return reads[0] if len(reads) == 1 else lambda: np.concatenate([read() for read in reads])
