"""The four grades of `edgewise check`, by mean KL. docs/check.md has the measurements."""

import math

from edgewise_core.results.schema import Grade

LIMITS: dict[Grade, float] = {"faithful": 0.02, "close": 0.2, "damaged": 1.0, "broken": math.inf}
"""A grade ends just below its limit."""
MEANINGS: dict[Grade, str] = {
    "faithful": "It behaves as its source does.",
    "close": "It words things otherwise, and is nearly as able as its source.",
    "damaged": "It is plainly worse than its source.",
    "broken": "It is not fit to ship.",
}
_ENDS = (0.002, 10.0)


def grade_of(kl: float) -> Grade:
    return next((grade for grade, limit in LIMITS.items() if kl < limit), "broken")


def place_on_scale(kl: float) -> float:
    """From 0 to 1, on a scale that gives each grade a quarter and is logarithmic within it."""
    edges = [_ENDS[0], *list(LIMITS.values())[:-1], _ENDS[1]]
    kl = min(max(kl, edges[0]), edges[-1])
    index = list(LIMITS).index(grade_of(kl))
    low, high = edges[index : index + 2]
    return (index + math.log(kl / low) / math.log(high / low)) / len(LIMITS)
