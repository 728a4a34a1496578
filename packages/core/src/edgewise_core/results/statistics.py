"""95% intervals: of the difference between two scores on the same questions, and of mean KL."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from edgewise_core.results.schema import Metric, Results

# lm-eval's means, perplexities and bits per byte are all a function of one ratio of sums.
_FORMS: list[Callable[[Any], Any]] = [lambda x: x, lambda x: np.exp(-x), lambda x: -x / math.log(2)]


def interval(
    values: Sequence[Any], base_values: Sequence[Any], score: float, base: float
) -> tuple[float, float] | None:
    """For `score - base`. None if there is one question, or the metric is another kind (BLEU)."""
    try:
        a, b = np.array(values, dtype=float), np.array(base_values, dtype=float)
    except (TypeError, ValueError, OverflowError):
        return None
    count = len(a)
    if count < 2 or a.shape != b.shape or a.shape[1:] not in ((), (2,)):
        return None
    with np.errstate(all="ignore"):
        (ratio_a, rest_a), (ratio_b, rest_b) = _ratios(a), _ratios(b)
        fits = (f for f in _FORMS if np.allclose([f(ratio_a), f(ratio_b)], [score, base], 1e-9, 0))
        form = next(fits, None)
        if form is None:
            return None
        if form is _FORMS[0] and is_binary(values) and is_binary(base_values):
            return _proportions(int((a > b).sum()), int((a < b).sum()), count)
        if form is _FORMS[1]:
            # A perplexity's error is a factor. Added to it, the interval could reach below zero.
            middle, margin = ratio_b - ratio_a, _margin(rest_a - rest_b)
            low, high = np.minimum(base * np.expm1([middle - margin, middle + margin]), 1e300)
        else:
            margin = _margin(form(rest_a) - form(rest_b))
            low, high = score - base - margin, score - base + margin
            low = max(low, -base) if form is _FORMS[2] else low
    return (float(low), float(high)) if math.isfinite(margin) else None


def mean_interval(
    sums: np.ndarray, sizes: np.ndarray, confidence: float = 0.95
) -> tuple[float, float] | None:
    """For mean KL, from each text's sum and number of tokens. None for a single text.

    The tokens of a text rise and fall together, so texts are the sample. KL is skewed and never
    negative, so the error is taken as a factor.
    """
    if len(sums) < 2:
        return None
    mean, rest = _ratios(np.c_[sums, sizes].astype(float))
    spread = min(_margin(rest, confidence) / mean, 20) if mean else 0
    return float(mean * math.exp(-spread)), float(mean * math.exp(spread))


def surely_larger(values: np.ndarray, base_values: np.ndarray) -> bool:
    """For two mean KLs on the same texts, from each text's [sum, tokens]. True for one text."""
    if len(values) < 2:
        return True
    with np.errstate(all="ignore"):
        (mean, rest), (base, base_rest) = _ratios(values), _ratios(base_values)
        # Damage multiplies each text's KL, so it is the ratio that varies least.
        return not np.log(mean / base) <= _margin(np.log(rest / base_rest))


def collapsed(means: np.ndarray) -> np.ndarray:
    """Which texts the model has lost altogether, from each one's mean KL."""
    fallen: np.ndarray = means > min(5, max(2, 10 * float(np.median(means))))
    return fallen


def _margin(left_out: np.ndarray, confidence: float = 0.95) -> float:
    """The jackknife, which for a mean gives the t interval."""
    from scipy.special import stdtrit  # a third of the time of `edgewise compare`

    degrees = len(left_out) - 1
    return float(stdtrit(degrees, (1 + confidence) / 2) * np.sqrt(degrees * np.var(left_out)))


def is_binary(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and value in (0, 1) for value in values)


def _ratios(values: np.ndarray) -> tuple[float, np.ndarray]:
    """The ratio of sums, and the same with each question left out in turn."""
    top, bottom = values.T if values.ndim == 2 else (values, np.ones(len(values)))
    return top.sum() / bottom.sum(), (top.sum() - top) / (bottom.sum() - bottom)


def _proportions(gained: int, lost: int, count: int) -> tuple[float, float]:
    """Agresti and Min's interval. A t interval would have no width when nothing flips."""
    up, down = (gained + 0.5) / (count + 2), (lost + 0.5) / (count + 2)
    margin = NormalDist().inv_cdf(0.975) * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - margin), min(1.0, up - down + margin)


def differences(results: Results, base: Results, name: str) -> dict[str, Metric]:
    """For each score that both have of a task or group: the difference, and flips each way."""
    compared = {}
    theirs = base.scores(name)
    for key, score in results.scores(name).items():
        if key not in theirs:
            continue
        ours, others = (
            [
                value
                for task in run.members(name)
                for value in run.edgewise.per_document.get(task, {}).get(key, [])
            ]
            for run in (results, base)
        )
        compared[key] = metric = Metric(
            score=score,
            reference=theirs[key],
            difference=score - theirs[key],
            interval=interval(ours, others, score, theirs[key]),
            questions=len(ours),
        )
        if 0 < len(ours) == len(others) and is_binary(ours) and is_binary(others):
            pairs = list(zip(ours, others, strict=True))
            metric.to_wrong, metric.to_right = pairs.count((0, 1)), pairs.count((1, 0))
    return compared
