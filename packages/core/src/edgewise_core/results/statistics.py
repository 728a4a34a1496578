"""The difference between two scores on the same questions, with its 95% interval."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from edgewise_core.results.file import Results, scores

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
        # The jackknife, which for a mean is the paired t interval.
        error = math.sqrt((count - 1) * np.var(form(rest_a) - form(rest_b)))
    from scipy.special import stdtrit  # a third of the time of `edgewise compare`

    margin = float(stdtrit(count - 1, 0.975)) * error
    return (score - base - margin, score - base + margin) if math.isfinite(margin) else None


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


def members(results: Results, name: str) -> list[str]:
    """The tasks under a group; a task is its own only member."""
    children = results.get("group_subtasks", {}).get(name)
    return [leaf for child in children for leaf in members(results, child)] if children else [name]


def higher_is_better(results: Results, name: str, key: str) -> bool | None:
    directions: dict[str, bool] = results["higher_is_better"].get(members(results, name)[0], {})
    return directions.get(key.partition(",")[0])


def headline(results: Results) -> list[str]:
    """The groups that have scores of their own, and the tasks that no such group covers."""
    scored = [name for name in results["results"] if scores(results, name)]
    leaves = {name: set(members(results, name)) for name in scored}
    covered = {
        name
        for name in scored
        for group in scored
        if group != name and group not in leaves[group] and leaves[name] <= leaves[group]
        if leaves[name] != leaves[group] or name in leaves[name]
    }
    return [name for name in scored if name not in covered]


def differences(results: Results, base: Results, name: str) -> dict[str, dict[str, Any]]:
    """For each metric of a task or group: both scores, their difference, and flips each way."""
    compared = {}
    theirs = scores(base, name)
    for key, score in scores(results, name).items():
        if key not in theirs:
            continue
        ours, others = (
            [
                value
                for task in members(run, name)
                for value in run["edgewise"]["per_document"].get(task, {}).get(key, [])
            ]
            for run in (results, base)
        )
        compared[key] = {
            "score": score,
            "reference": theirs[key],
            "difference": score - theirs[key],
            "interval": interval(ours, others, score, theirs[key]),
            "questions": len(ours),
        }
        if 0 < len(ours) == len(others) and is_binary(ours) and is_binary(others):
            pairs = list(zip(ours, others, strict=True))
            compared[key] |= {"to_wrong": pairs.count((0, 1)), "to_right": pairs.count((1, 0))}
    return compared
