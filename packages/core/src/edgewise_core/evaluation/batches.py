"""Choosing which completions are written together.

That depends on the completions and the engine's facts alone, and a batch starts from an empty
cache. So its texts are the same whichever worker writes it, and after a resume.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edgewise_core.engine import MOST_SLOTS, Facts
from edgewise_core.generation.steps import slots_that_fit
from edgewise_core.scoring.plan import Query, Stem, common_length, group
from edgewise_core.workers.writing import Completion


class Planned(NamedTuple):
    members: list[int]
    slots: int
    stem: Stem
    tokens: int
    """The most that it runs."""


def plan_batches(
    completions: Sequence[Completion],
    facts: Facts,
    *,
    share: bool,
    together: bool = True,
    large: bool = False,
) -> Iterator[Planned]:
    """`large` suits the source, whose every call costs as much as fifteen more rows do."""
    alone = list(range(len(completions)))
    if share and together and facts.token_bytes:
        # Sorted, so that prompts with a common prefix meet.
        order, alone = sorted(alone, key=lambda index: completions[index].tokens.tobytes()), []
        pending = _split(order, _batch_count(len(order), large))[::-1]
        while pending:
            members = pending.pop()
            own = [completions[index] for index in members]
            lengths = [len(one.tokens) + one.budget for one in own]
            shared = common_length(own[0].tokens, own[-1].tokens)
            slots = min(len(own), slots_that_fit(facts, max(lengths), shared))
            if len(own) == 1:
                alone += members
            elif slots == 1 or len(own) > 2 * slots:
                # A batch is lost whole when a run is stopped, so a slow one is kept short.
                pending += _split(members, 2)[::-1]
            else:
                yield Planned(members, slots, (), sum(lengths) - shared * (len(own) - 1))
    # Prompts share stems just as queries that score one more token do.
    stand_ins = [Query(np.pad(completions[index].tokens, (0, 1)), 1) for index in alone]
    for stem, places in group(stand_ins, facts):
        stem = stem if share else ()
        for index in (alone[place] for place in places):
            one = completions[index]
            yield Planned([index], 1, stem, len(one.tokens) - sum(map(len, stem)) + one.budget)


def _batch_count(completions: int, large: bool) -> int:
    """Larger batches are cheaper, and more of them keep more workers busy: 64 make 4 of 16.

    It is a power of two, as the number of workers tends to be.
    """
    size = min(MOST_SLOTS, max(2 * math.sqrt(completions), large * completions / 2))
    return 1 << (math.ceil(completions / size) - 1).bit_length() if completions else 0


def _split(members: list[int], count: int) -> list[list[int]]:
    cuts = np.linspace(0, len(members), count + 1).round().astype(int)
    return [members[start:stop] for start, stop in pairwise(cuts)]
