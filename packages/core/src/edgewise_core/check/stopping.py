"""When a check has seen enough. The tests simulate how often that is wrong."""

import numpy as np

from edgewise_core.results.grades import LIMITS
from edgewise_core.results.statistics import mean_interval

# Three standard errors, since the interval is looked at after every round.
_CONFIDENCE = 0.997


def settled(sums: np.ndarray, sizes: np.ndarray, max_kl: float | None) -> bool:
    """Whether more texts would leave the side of `max_kl`, or else the grade, as it is."""
    if (ends := mean_interval(sums, sizes, _CONFIDENCE)) is None:
        return False
    limits = LIMITS.values() if max_kl is None else [max_kl]
    return not any(ends[0] <= limit < ends[1] for limit in limits)
