"""Walking planned units on an engine."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import cast

import numpy as np

from edgewise_core.cursor import Cursor
from edgewise_core.engine import Engine, Logits, TreeEngine, check_answer, check_tokens
from edgewise_core.scoring.plan import Stem, Unit


class Walker:
    """Runs units, and keeps in the engine's cache the part of a stem that the next one shares."""

    def __init__(self, engine: Engine) -> None:
        self.cursor = Cursor(engine)
        self._stem: Stem = ()

    def enter(self, stem: Stem) -> int:
        """Make the engine hold `stem`, and return its length."""
        held, self._stem = self._stem, ()
        position = 0
        for index, call in enumerate(stem):
            if held[: index + 1] != stem[: index + 1]:
                list(self.cursor.feed(call, position, 0))
            position += len(call)
        self._stem = stem
        return position

    def rows(self, unit: Unit) -> Iterator[tuple[Logits, list[int]]]:
        """Yield each scored node's [vocab] logits, and the places in `unit.targets` it predicts."""
        check_tokens(self.cursor.engine.facts, [int(unit.targets.min()), int(unit.targets.max())])
        places: dict[int, list[int]] = {}
        for place, node in enumerate(unit.nodes.tolist()):
            places.setdefault(node, []).append(place)
        walk = self._tree if unit.as_tree else self._chains
        for node, row in walk(unit, sorted(places)):
            if node in places:
                yield row, places[node]

    def _tree(self, unit: Unit, scored: list[int]) -> Iterator[tuple[int, Logits]]:
        engine = cast(TreeEngine, self.cursor.engine)
        check_tokens(engine.facts, [int(unit.tokens.min()), int(unit.tokens.max())])
        self.cursor.tokens_run += len(unit.tokens)
        logits = engine.forward_tree(unit.tokens.tolist(), unit.parents.tolist(), scored)
        return zip(scored, check_answer(engine.facts, logits, len(scored)), strict=True)

    def _chains(self, unit: Unit, scored: list[int]) -> Iterator[tuple[int, Logits]]:
        """Depth first: each chain starts by going back to its parent's position."""
        root = self.enter(unit.stem)
        count = len(unit.tokens)
        starts = np.flatnonzero(unit.parents[1:] != np.arange(count - 1)) + 1
        positions: list[int] = []
        for start, stop in pairwise([0, *starts.tolist(), count]):
            parent = int(unit.parents[start])
            position = root if parent < 0 else positions[parent] + 1
            positions += range(position, position + stop - start)
            first = scored[bisect_left(scored, start)]
            blocks = self.cursor.feed(unit.tokens[start:stop].tolist(), position, stop - first)
            yield from enumerate((row for block in blocks for row in block), first)
