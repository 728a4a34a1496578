"""Cutting scoring queries into units of work, so that shared prefixes run once.

A plan depends only on the queries and the engine's facts. Each unit makes the same calls
whichever worker runs it, and whatever that worker ran before.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from edgewise_core.engine import Facts

Ids = NDArray[np.int32]
Stem = tuple[tuple[int, ...], ...]
"""A prefix that neighbouring units share, as the calls that run it."""

# Big enough to fill the runtime's matrix kernels, and small enough that a tree's quadratic
# attention stays cheap.
UNIT_TOKENS = 192
# A shorter prefix is cheaper to run again than to give a call of its own.
MIN_STEM = 24


@dataclass(frozen=True, slots=True)
class Query:
    """Asks for the log-probabilities of the last `scored` of `tokens`, each given all before it."""

    tokens: Ids
    scored: int

    @property
    def first_row(self) -> int:
        return len(self.tokens) - 1 - self.scored


@dataclass(frozen=True, slots=True)
class Unit:
    """A forest of tokens in depth-first order, whose roots follow the stem."""

    stem: Stem
    tokens: Ids
    parents: Ids
    nodes: Ids
    """For each scored token of each query in turn, the node whose logits predict it."""
    targets: Ids
    as_tree: bool


def plan(
    queries: Sequence[Query], facts: Facts, *, share: bool = True
) -> Iterator[tuple[Unit, list[int]]]:
    """Yield each unit with the indices of its queries."""
    if not share:
        groups: Iterator[tuple[Stem, list[int]]] = (((), [i]) for i in range(len(queries)))
    else:
        groups = group(queries, facts)
    for stem, members in groups:
        yield _unit(stem, [queries[index] for index in members], facts), members


def group(queries: Sequence[Query], facts: Facts) -> Iterator[tuple[Stem, list[int]]]:
    """Split the queries' prefix tree into small subtrees, each with the stem above it."""
    order = sorted(range(len(queries)), key=lambda index: queries[index].tokens[:-1].tobytes())
    inputs = [queries[index].tokens[:-1] for index in order]
    first_rows = [queries[index].first_row for index in order]
    # In sorted order, all that an input shares with earlier ones it shares with the one before.
    shared = [0, *(common_length(a, b) for a, b in pairwise(inputs))]
    totals = [0]
    for tokens, length in zip(inputs, shared, strict=False):
        totals.append(totals[-1] + len(tokens) - length)

    def size(low: int, high: int, depth: int) -> int:
        """The tokens below `depth` in the tree of inputs[low:high]."""
        return len(inputs[low]) - depth + totals[high] - totals[low + 1]

    scored = [0, *accumulate(queries[index].scored for index in order)]

    def fits(low: int, high: int, depth: int, stem: Stem) -> bool:
        """A large vocabulary leaves a tree few rows of logits, and so room for fewer contexts."""
        if size(low, high, depth) > UNIT_TOKENS:
            return False
        if stem or not facts.max_tree or scored[high] - scored[low] <= facts.max_rows:
            return True
        return all(shared[i] > first_rows[i] for i in range(low + 1, high))

    pending: list[tuple[int, int, Stem]] = [(0, len(order), ())] if order else []
    while pending:
        low, high, stem = pending.pop()
        common = min(shared[low + 1 : high], default=len(inputs[low]))
        if fits(low, high, common, stem):
            yield stem, order[low:high]
            continue
        depth = sum(map(len, stem))
        # Scored rows stay out of the stem, so that it can be skipped when it is already held.
        end = min(common, *first_rows[low:high])
        if facts.rewind and end - depth >= MIN_STEM:
            stem, depth = (*stem, tuple(inputs[low][depth:end].tolist())), end
        cuts = [low, *(i for i in range(low + 1, high) if shared[i] == common), high]
        spans = [(low, cuts[1])]
        for start, stop in pairwise(cuts[1:]):
            if fits(spans[-1][0], stop, max(depth, common), stem):
                spans[-1] = (spans[-1][0], stop)
            else:
                spans.append((start, stop))
        pending += [(start, stop, stem) for start, stop in reversed(spans)]


def common_length(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differ = a[:length] != b[:length]
    first = int(differ.argmax()) if length else 0
    return first if length and differ[first] else length


def _unit(stem: Stem, queries: Sequence[Query], facts: Facts) -> Unit:
    depth = sum(map(len, stem))
    tokens: list[int] = []
    parents: list[int] = []
    nodes: list[int] = []
    path: list[int] = []  # the nodes of the previous query
    previous = queries[0].tokens[:0]
    chains = 0
    for query in queries:
        own = query.tokens[depth:-1]
        del path[common_length(previous, own) :]
        if new := own[len(path) :].tolist():
            indices = range(len(tokens), len(tokens) + len(new))
            parents += [path[-1] if path else -1, *indices[:-1]]
            path += indices
            tokens += new
            chains += 1
        nodes += path[query.first_row - depth :]
        previous = own
    as_tree = (
        not stem
        and chains > 1
        and len(tokens) <= facts.max_tree
        and len(set(nodes)) <= facts.max_rows
    )
    return Unit(
        stem,
        np.array(tokens, np.int32),
        np.array(parents, np.int32),
        np.array(nodes, np.int32),
        np.concatenate([query.tokens[-query.scored :] for query in queries]),
        as_tree,
    )
