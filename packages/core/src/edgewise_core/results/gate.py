"""Whether later runs are worse than the first, by more than a bound and more than the noise."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgewise_core.results import speeds
from edgewise_core.results.schema import Check, Results, metric_name
from edgewise_core.results.statistics import differences, surely_larger
from edgewise_core.results.verdict import Drop, compared_tasks

_Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Bounds:
    max_drop: float | None = None
    max_kl_rise: float | None = None
    max_slowdown: float | None = None


class _Change(NamedTuple):
    what: str
    size: float
    """How much worse, in the bound's terms."""
    sure: bool
    """It is beyond the noise, or the noise is not known."""


_Findings = Iterator[_Change | str]
"""A text says what cannot be judged."""


class Outcome(NamedTuple):
    broken: list[str]
    excused: list[str]
    """Over a bound, but within the noise."""


def judge(runs: Mapping[str, Results], bounds: Bounds) -> Outcome:
    (first, base), *later = runs.items()
    outcome = Outcome([], [])
    for flag, bound, findings in (
        ("--max-drop", bounds.max_drop, _drops),
        ("--max-kl-rise", bounds.max_kl_rise, _rises),
        ("--max-slowdown", bounds.max_slowdown, _slowdowns),
    ):
        if bound is None:
            continue
        if not later:
            outcome.broken.append(f"{flag} has no second run to set against {first}")
        for label, run in later:
            for found in findings(base, run):
                if isinstance(found, str):
                    outcome.broken.append(f"{flag} cannot judge {label}, as {found}")
                elif found.size > bound + 1e-12:  # or 0.27 - 0.25 would be more than 0.02
                    text = f"in {label}, {found.what}, which is past {flag} {bound:g}"
                    (outcome.broken if found.sure else outcome.excused).append(text)
    if (bounds.max_drop, bounds.max_kl_rise) != (None, None):
        # Scores and KL are taken on the same ids, and do not show a lost stop token or template.
        for label, run in later:
            new = [fault for fault in run.edgewise.faults if fault not in base.edgewise.faults]
            outcome.broken.extend(f"{label} has a new fault ({f.rstrip('.')})" for f in new)
    return outcome


def _drops(base: Results, run: Results) -> _Findings:
    if not (base.results and run.results):
        yield "it needs a file of `edgewise eval` on both sides"
        return
    for name in base.results:
        compared, keys = differences(run, base, name), base.metrics(name)
        if name in base.counts and all(key.startswith("bypass,") for key in keys):
            yield f"{name} has no score"
        for key in sorted(keys.keys() - compared.keys()):
            yield f"{metric_name(key)} on {name} is not a finite number"
        if compared and all(not m.reference and base.rises(name, k) for k, m in compared.items()):
            yield f"the first run scores 0 on {name}"
        for key, metric in compared.items():
            drop = Drop.of(name, key, metric, base.rises(name, key))
            if drop.directed:
                yield _Change(drop.what, drop.size, drop.least is None or drop.least > 0)
            else:
                yield _Change(f"{drop.what}, with no higher_is_better", drop.size, True)


def _rises(base: Results, run: Results) -> _Findings:
    old, new = base.edgewise, run.edgewise
    olds, news = (
        {name: task for name, task in compared_tasks(one).items() if task.kl is not None}
        for one in (base, run)
    )
    if not (old.check and new.check) and not (olds and news):
        yield "it needs a check, or an evaluation with --reference, on both sides"
        return
    if len({one.reference_model and one.reference_model.hash for one in (old, new)}) > 1:
        yield "its KL is from another source model"
        return
    if old.check and new.check:
        yield _check_rise(old.check, new.check)
    for name, before in olds.items() if news else ():
        if (after := news.get(name)) is None:
            yield f"it has no KL on {name}"
            continue
        ends = before.kl_interval or None, after.kl_interval or None
        yield _rise(f"mean KL on {name}", before.kl or 0, after.kl or 0, _apart(*ends))


def _check_rise(old: Check, new: Check) -> _Change | str:
    if old.fingerprint != new.fingerprint:
        return "it was checked on other texts, or with another template"
    if new.grade == "broken" != old.grade:
        return _Change(f"the grade went from {old.grade} to broken", math.inf, True)
    sure = _apart(old.kl_interval, new.kl_interval)
    # A check stops once its grade is sure, so two have only their first texts in common.
    count = min(len(old.per_text), len(new.per_text))
    before, after = (np.array(one.per_text[:count], float).reshape(-1, 2) for one in (old, new))
    if not (before[:, 1].sum() and after[:, 1].sum()):
        return _rise("mean KL", old.kl, new.kl, sure)
    kl = [float(one[:, 0].sum() / one[:, 1].sum()) for one in (before, after)]
    return _rise("mean KL", kl[0], kl[1], sure or surely_larger(after, before))


def _rise(what: str, before: float, after: float, sure: bool) -> _Change:
    return _Change(f"{what} went from {before:.3g} to {after:.3g}", after - before, sure)


def _apart(lower: _Interval | None, higher: _Interval | None) -> bool:
    return lower is None or higher is None or higher[0] > lower[1]


def _slowdowns(base: Results, run: Results) -> _Findings:
    if not (base.edgewise.bench and run.edgewise.bench):
        yield "it needs a file of `edgewise bench` on both sides"
        return
    if speeds.machine(base) != speeds.machine(run):
        yield "it ran on another processor"
        return
    if any(row.busy for row in base.edgewise.bench):
        yield "the first run's machine was busy"  # a busy later run can only look worse than it is
        return
    rows = speeds.by_shape(run)
    for shape, old in speeds.by_shape(base).items():
        if (new := rows.get(shape)) is None:
            yield f"it has no row for {speeds.place(old)}"
            continue
        for key, name in speeds.RATES.items():
            before, after = getattr(old, key), getattr(new, key)
            what = f"{name.lower()} at {speeds.place(old)}"
            if not before:
                yield f"the first run has no rate of {what}"
                continue
            what += f" went from {speeds.short(before)} to {speeds.short(after)} tokens/s"
            sure = new.busy or _apart(speeds.spread(new, key), speeds.spread(old, key))
            yield _Change(what + " on a busy machine" * new.busy, 1 - after / before, sure)
