"""Choosing the next token from a row of logits."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from edgewise_core.engine import Logits
from edgewise_core.errors import UsageError
from edgewise_core.logits import check_row

Sampler = Callable[[Logits], int]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Greedy at temperature 0. The filters apply in transformers' order: top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, valid, allowed in (
            ("temperature", 0 <= self.temperature < math.inf, "0 (greedy) or more"),
            ("top_k", isinstance(self.top_k, Integral) and self.top_k >= 0, "a count, or 0 (off)"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            (
                "seed",
                isinstance(self.seed, Integral) and self.seed >= 0,
                "a whole number, 0 or more",
            ),
        ):
            if not valid:
                raise UsageError(f"{name} is {getattr(self, name)}; it must be {allowed}.")

    def sampler(self, stream: int = 0) -> Sampler:
        """A sampler for one sequence, whose draws depend on the seed and `stream` alone."""
        if self.temperature == 0:
            return check_row
        random = np.random.default_rng([self.seed, stream])

        def sample(row: Logits) -> int:
            ids, weights = self.candidates(row)
            bounds = weights.cumsum()
            return int(ids[np.searchsorted(bounds, random.random() * bounds[-1], side="right")])

        return sample

    def candidates(self, row: Logits) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The ascending ids that pass the filters, and their odds against the likeliest.

        Id order, unlike rank order, lets rounding in the logits change a draw only at a boundary.
        """
        best = check_row(row)
        if self.temperature == 0:
            return np.array([best]), np.ones(1)
        if 0 < self.top_k < len(row):
            ids = np.flatnonzero(row >= np.partition(row, -self.top_k)[-self.top_k])
            weights = row[ids].astype(np.float64)
        else:
            ids, weights = np.arange(len(row)), row.astype(np.float64)
        weights -= row[best]
        with np.errstate(over="ignore"):
            weights /= self.temperature
        np.exp(weights, out=weights)
        if self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            ids, weights = ids[kept], weights[kept]
        if self.min_p > 0:
            kept = np.flatnonzero(weights >= self.min_p)
            ids, weights = ids[kept], weights[kept]
        return ids, weights


def penalised(sampler: Sampler, penalty: float, prompt: Sequence[int]) -> Sampler:
    """transformers' repetition penalty, on the tokens of the prompt and of the answer so far."""
    if penalty == 1:
        return sampler
    seen = {token for token in prompt if token >= 0}

    def sample(row: Logits) -> int:
        ids, row = np.fromiter(seen, np.intp), row.copy()
        row[ids] = np.where(row[ids] < 0, row[ids] * penalty, row[ids] / penalty)
        seen.add(token := sampler(row))
        return token

    return sample


class Streams:
    """Numbers the prompts of one job for `Sampling.sampler`, so that a prompt draws the same
    alone and anywhere among others, and each of its repeats draws anew."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()

    def next(self, prompt: Sequence[int] | NDArray[np.int32]) -> int:
        key = zlib.crc32(np.asarray(prompt, "<i4").tobytes())
        self._seen[key] += 1
        return self._seen[key] << 32 | key


def _nucleus(weights: NDArray[np.float64], share: float) -> NDArray[np.intp]:
    """The ascending indices of the fewest weights that hold `share` of the total."""
    total = weights.sum()
    # Weights this light hold less than 1 - share together, so they need no sorting.
    heavy = np.sort(weights[weights >= (1 - share) * total / len(weights) / 2])[::-1]
    count = min(int(np.searchsorted(heavy.cumsum(), share * total)) + 1, len(heavy))
    kept = np.flatnonzero(weights >= heavy[count - 1])
    ties = np.flatnonzero(weights[kept] == heavy[count - 1])
    return np.delete(kept, ties[len(ties) - (len(kept) - count) :])
