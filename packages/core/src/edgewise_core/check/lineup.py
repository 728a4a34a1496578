"""Which texts are scored, and in what order. A check takes them a round at a time."""

import collections
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgewise_core.check.builtin import builtin_rounds, long_sample
from edgewise_core.check.samples import LONGEST, Encoded, Sample

FIRST_LOOK = 3
"""Rounds that are always scored. Fewer texts give no interval that can be trusted."""
MOST_TEXTS, MOST_TOKENS = 240, 60_000
"""Of a user's file: how many texts are lined up, and all their tokens."""
_ROUND = 6
Encoder = Callable[[Sequence[Sample]], list[Encoded]]


class Entry(NamedTuple):
    sample: Sample
    encoded: Encoded
    share: tuple[int, int] = (0, 1)
    """(i, n): from the i-th on, every n-th of its scored tokens counts in this round."""

    def fits(self, window: int) -> bool:
        """Whether a model with this context has a token of it to predict."""
        waiting = self.sample.waits and len(self.encoded.ids) < window
        return waiting or len(self.encoded.within(window).scored) > self.share[0]


@dataclass(frozen=True)
class Lineup:
    rounds: list[list[Entry]]
    window: int
    kinds: list[str]
    """Those that were asked for, whether or not they fit."""
    unfit: list[Sample]

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.rounds for entry in entries]

    @property
    def fingerprint(self) -> str:
        parts = [(entry.encoded.within(self.window), entry.share) for entry in self.entries]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def builtin_lineup(
    encode: Encoder,
    window: int,
    *,
    chats: bool,
    long: bool = True,
    variables: Mapping[str, Any] = {},
    system: str | None = None,
) -> Lineup:
    """The long text is run once. Each round counts a slice of it, from end to end, so that it
    weighs the same in the mean wherever a check stops."""
    rounds = []
    for samples in builtin_rounds(chats=chats):
        samples = [sample.given(variables, system) for sample in samples]
        rounds.append(list(map(Entry, samples, encode(samples))))
    if long:
        (encoded,) = encode([long_sample()])
        for index, entries in enumerate(rounds):
            entries.append(Entry(long_sample(), encoded, (index, len(rounds))))
    everything = [entry for entries in rounds for entry in entries]
    fitting = [[entry for entry in entries if entry.fits(window)] for entries in rounds]
    return Lineup(list(filter(None, fitting)), window, *_kinds_and_unfit(everything, window))


def user_lineup(encode: Encoder, window: int, samples: Sequence[Sample]) -> Lineup:
    """In an order that their content fixes, since files are often sorted by topic or by date.
    One of each kind comes first."""
    window = min(window, LONGEST)
    shuffled = _shuffled(samples)
    firsts = {sample.kind: sample for sample in reversed(shuffled)}.values()
    rest = (sample for sample in shuffled if all(sample is not first for first in firsts))
    entries, tokens = [], 0
    for sample in itertools.islice(itertools.chain(firsts, rest), MOST_TEXTS):
        entries.append(entry := Entry(sample, encode([sample])[0]))
        tokens += min(len(entry.encoded.ids), window) * entry.fits(window)
        if tokens > MOST_TOKENS and len(entries) >= FIRST_LOOK * _ROUND:
            break
    fitting = [entry for entry in entries if entry.fits(window)]
    rounds = [fitting[start : start + _ROUND] for start in range(0, len(fitting), _ROUND)]
    return Lineup(rounds, window, *_kinds_and_unfit(entries, window))


def _kinds_and_unfit(entries: Sequence[Entry], window: int) -> tuple[list[str], list[Sample]]:
    unfit = [entry.sample for entry in entries if not entry.share[0] and not entry.fits(window)]
    return list(dict.fromkeys(entry.sample.kind for entry in entries)), unfit


def _shuffled(samples: Sequence[Sample]) -> list[Sample]:
    copies = collections.Counter[str]()

    def order(sample: Sample) -> bytes:
        content = json.dumps([sample.text, [(m["role"], m["content"]) for m in sample.messages]])
        copies[content] += 1  # or the first look could be at one text, 18 times
        return hashlib.sha256(f"{copies[content]} {content}".encode()).digest()

    return sorted(samples, key=order)
