"""What a comparison with the source comes to: one sentence, and the bounds that it breaks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from edgewise_core.results.grades import LIMITS
from edgewise_core.results.schema import Comparison, Metric, Results, metric_name

# Below this mean KL, two models differ by rounding alone.
SAME_KL = 1e-4
# Above this, a model is another model, whatever its scores.
FAR_KL = LIMITS["close"]
# Above this it is ruined. It can still score as well as a source that is near chance.
RUINED_KL = 2.0
# An interval that admits a larger drop than this cannot clear a model.
TOLERABLE_DROP = 0.02


@dataclass(frozen=True)
class Drop:
    """How much worse a score is: in points if higher is better, else as a share of the source's."""

    what: str
    size: float
    least: float | None
    most: float | None
    questions: int
    directed: bool
    """False if the task does not say which way is better. `size` is then the worse reading."""

    @classmethod
    def of(cls, name: str, key: str, metric: Metric, rises: bool | None) -> "Drop":
        share = 1 / max(abs(metric.reference), 1e-12)
        scale = -1 if rises or (rises is None and metric.difference < 0) else share
        least, most = sorted(scale * end for end in metric.interval or ()) or (None, None)
        before, after = f"{metric.reference:.4g}", f"{metric.score:.4g}"
        went = f"stayed at {after}" if before == after else f"went from {before} to {after}"
        what = f"{metric_name(key)} on {name} {went}"
        return cls(
            what, scale * metric.difference, least, most, metric.questions, rises is not None
        )


def drops(results: Results, names: list[str]) -> list[Drop]:
    return [
        Drop.of(name, key, metric, results.rises(name, key))
        for name in names
        for key, metric in results.edgewise.reference[name].metrics.items()
    ]


@dataclass(frozen=True)
class Distance:
    """From the source, over all scored positions of all tasks."""

    kl: float
    top1: float
    ppl_ratio: float


def distance(results: Results) -> Distance | None:
    tasks = [one for one in compared_tasks(results).values() if one.positions]
    if not tasks:
        return None
    figures = [(one.kl or 0, one.top1 or 0, math.log(one.ppl_ratio or 1)) for one in tasks]
    weights = [one.positions for one in tasks]
    kl, top1, loss = (fmean(column, weights) for column in zip(*figures, strict=True))
    return Distance(kl, top1, math.exp(loss))


def compared_tasks(results: Results) -> dict[str, Comparison]:
    """The entries of `reference`, less the groups, which would count their tasks again."""
    reference = results.edgewise.reference
    return {name: reference[name] for name in results.counts} if reference else {}


def sentence(results: Results) -> str:
    about, tasks = results.edgewise, compared_tasks(results)
    facts = _facts(results)
    if about.faults:
        others = f" (and {len(about.faults) - 1} more)" * (len(about.faults) > 1)
        text = f"The model's files do not match its source's{others}. {about.faults[0]} "
        if all(map(_same, tasks.values())):
            return text + f"These questions do not show the harm ({facts})."
        return text + f"{_judgement(results, facts)}."
    if all(map(_same, tasks.values())):
        text = f"The model matches its source on these questions ({facts})"
    else:
        text = _judgement(results, facts)
    return text + ("; its tokenizer files differ a little, too." if about.checks else ".")


def _same(task: Comparison) -> bool:
    return (task.kl or 0) < SAME_KL and not task.changed and not task.flipped


def _facts(results: Results) -> str:
    tasks, facts = compared_tasks(results).values(), []
    if far := distance(results):
        facts += [f"mean KL {far.kl:.2g}", f"another top token at {1 - far.top1:.1%} of positions"]
    changed = sum(one.changed for one in tasks)
    facts.append(f"{changed} answer{'s' * (changed != 1)} changed")
    lost = [one.collapsed for one in tasks if one.collapsed]
    if fallen := sum(one.count for one in lost):
        facts.append(f"{fallen} of {sum(one.texts for one in lost)} texts collapsed")
    if unfinished := sum(results.edgewise.unfinished.values()):
        facts.append(f"{unfinished} cut off while thinking")
    return ", ".join(facts)


def _judgement(results: Results, facts: str) -> str:
    """The strongest thing that the evidence allows, for a model that is not the same."""
    tasks, everything = compared_tasks(results), drops(results, [*results.edgewise.reference])
    found = drops(results, results.headline())
    # Among the many tasks of a group, a small drop is often beyond chance by chance.
    certain = [drop for drop in found if drop.directed and (drop.least or 0) > 0] or [
        drop for drop in everything if drop.directed and (drop.least or 0) > TOLERABLE_DROP
    ]
    if certain:
        worst = max(certain, key=lambda drop: drop.size)
        return f"The model is worse than its source: {worst.what}, which is beyond chance ({facts})"
    name = max(tasks, key=lambda task: tasks[task].kl or 0)
    if (kl := tasks[name].kl or 0) > FAR_KL:
        ends = " to ".join(f"{end:.2g}" for end in tasks[name].kl_interval or ())
        ends = ends and f", with a 95% interval of {ends}"
        return (
            f"The model is {'ruined' if kl > RUINED_KL else 'far from its source'}, whatever its "
            f"scores: mean KL on {name} is {kl:.2g}{ends} ({facts})"
        )
    differs = f"The model differs from its source ({facts})"
    if any(one.collapsed and one.collapsed.count for one in tasks.values()):
        return f"{differs}, and its means hide the texts that collapsed"
    if blind := [*_unscored(results), *_floored(results, TOLERABLE_DROP)]:
        return f"{differs}, and its scores cannot judge it: {blind[0]}"
    if unknown := [drop for drop in found if not drop.directed]:
        return f"{differs} and {unknown[0].what}, but the task does not say which way is better"
    if unclear := [drop for drop in found if drop.most is None or drop.most > TOLERABLE_DROP]:
        worst = max(unclear, key=lambda drop: drop.size)
        aim = "tell whether that is chance" if worst.size > 0 else "rule out a drop"
        if worst.most is None and worst.questions > 1:
            return f"{differs} and {worst.what}, but this metric has no interval to {aim}"
        return (
            f"{differs} and {worst.what}, but a sample of {worst.questions} is too small to {aim}"
        )
    which = "score" if len(found) == len(everything) else "overall score"
    return (
        f"{differs}, but no {which} is worse by more than {TOLERABLE_DROP:.0%}, with 95% confidence"
    )


def _unscored(results: Results) -> Iterator[str]:
    """Scores that cannot be set against the source's. NaN and overflow are stored as null."""
    for name, one in results.edgewise.reference.items():
        keys = results.metrics(name)
        if all(key.startswith("bypass,") for key in keys):
            yield f"{name} has no score"
        for key in keys.keys() - one.metrics.keys():
            whose = " for the source" * (key in results.scores(name))
            yield f"{metric_name(key)} on {name} is not a finite number{whose}"


def _floored(results: Results, bound: float) -> Iterator[str]:
    """Tasks on which a score of 0 is within the bound, and one of the two has it."""
    for name, one in compared_tasks(results).items():
        at_zero = [
            results.rises(name, key) is not False
            and 0 in (metric.reference, metric.score)
            and 0 <= metric.reference <= bound
            for key, metric in one.metrics.items()
        ]
        if at_zero and all(at_zero) and not _same(one):
            best = max(metric.reference for metric in one.metrics.values())
            yield f"the source itself scores {best:.4g} on {name}"


def broken_bounds(results: Results, max_kl: float | None, max_drop: float | None) -> list[str]:
    """Why the model fails. What a bound cannot judge, it fails."""
    if max_kl is None and max_drop is None:
        return []
    broken = [
        fault[0].lower() + fault[1:] if fault[1].islower() else fault
        for fault in results.edgewise.faults
    ]
    broken = [fault.removesuffix(".") for fault in broken]
    # A group's mean KL lies among its tasks'.
    for name, one in compared_tasks(results).items():
        if max_kl is None:
            if one.kl is not None and one.kl > RUINED_KL:
                broken.append(f"mean KL on {name} is {one.kl:.3g}, which only a ruined model has")
        elif one.kl is None:
            broken.append(f"--max-kl cannot judge {name}, which has no token to score")
        elif not one.kl <= max_kl:
            broken.append(f"mean KL on {name} is {one.kl:.3g}, above --max-kl {max_kl:g}")
    if max_drop is None:
        return broken
    for drop in drops(results, [*results.edgewise.reference]):
        # The slack keeps 0.27 - 0.25 from counting as more than 0.02.
        if drop.size <= max_drop + 1e-12:
            continue
        if drop.directed:
            broken.append(f"{drop.what}, a drop of {drop.size:.3g}, above --max-drop {max_drop:g}")
        else:
            broken.append(f"{drop.what}, which --max-drop cannot judge without higher_is_better")
    broken += [f"{why}, so --max-drop cannot judge it" for why in sorted(_unscored(results))]
    if max_kl is None:
        floored = _floored(results, max_drop)
        broken += [f"{why}, so --max-drop cannot judge it (add --max-kl)" for why in floored]
    return broken
