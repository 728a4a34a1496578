"""Choosing the next token from a row of logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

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
            ("top_k", self.top_k >= 0, "0 (off) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", self.seed >= 0, "0 or more"),
        ):
            if not valid:
                raise UsageError(f"{name} is {getattr(self, name)}; it must be {allowed}.")

    def sampler(self, stream: int = 0) -> Sampler:
        """A sampler for one sequence, whose draws depend on the seed and `stream` alone."""
        if self.temperature == 0:
            return check_row
        random = np.random.default_rng([self.seed, stream])

        def sample(row: Logits) -> int:
            best = check_row(row)
            weights = np.exp((row.astype(np.float64) - row[best]) / self.temperature)
            ids = np.arange(len(row))
            if 0 < self.top_k < len(row):
                ids = np.flatnonzero(row >= np.partition(row, -self.top_k)[-self.top_k])
            if self.top_p < 1:
                total = weights[ids].sum()
                # Tokens this light hold less than 1 - top_p together, so they need no sorting.
                ids = ids[weights[ids] >= (1 - self.top_p) * total / len(ids) / 2]
                ids = ids[np.argsort(-weights[ids], kind="stable")]
                ids = ids[: np.searchsorted(weights[ids].cumsum(), self.top_p * total) + 1]
            if self.min_p > 0:
                ids = ids[weights[ids] >= self.min_p]
            bounds = weights[ids].cumsum()
            return int(ids[np.searchsorted(bounds, random.random() * bounds[-1], side="right")])

        return sample
