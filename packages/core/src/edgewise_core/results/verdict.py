"""What a comparison with the source comes to: one sentence, and the bounds that it breaks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from edgewise_core.results.file import Results, metric_name
from edgewise_core.results.statistics import headline, higher_is_better

# Below this mean KL, two models differ by rounding alone.
SAME_KL = 1e-4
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


def drops(results: Results) -> Iterator[Drop]:
    for name in headline(results):
        for key, metric in results["edgewise"]["reference"][name]["metrics"].items():
            higher = higher_is_better(results, name, key)
            if higher is None:
                continue
            scale = -1 if higher else 1 / max(abs(metric["reference"]), 1e-12)
            ends = sorted(scale * end for end in metric["interval"] or ())
            least, most = ends or (None, None)
            what = (
                f"{metric_name(key)} on {name} went from {metric['reference']:.4g} to "
                f"{metric['score']:.4g}"
            )
            yield Drop(what, scale * metric["difference"], least, most, metric["questions"])


@dataclass(frozen=True)
class Distance:
    """From the source, over all scored positions of all tasks."""

    kl: float
    top1: float
    ppl_ratio: float


def distance(results: Results) -> Distance | None:
    tasks = [one for one in compared_tasks(results) if one["positions"]]
    if not tasks:
        return None
    weights = [one["positions"] for one in tasks]
    kl, top1 = (fmean([one[key] for one in tasks], weights) for key in ("kl", "top1"))
    loss = fmean([math.log(one["ppl_ratio"]) for one in tasks], weights)
    return Distance(kl, top1, math.exp(loss))


def compared_tasks(results: Results) -> list[dict[str, Any]]:
    """The entries of `reference`, less the groups, which would count their tasks again."""
    reference = results["edgewise"].get("reference")
    return [reference[name] for name in results["n-samples"]] if reference else []


def sentence(results: Results) -> str:
    ours = results["edgewise"]
    far, found, tasks = distance(results), list(drops(results)), compared_tasks(results)
    changed = sum(one["changed"] for one in tasks)
    facts = ""
    if far:
        facts = f"mean KL {far.kl:.2g}, another top token at {1 - far.top1:.1%} of positions, "
    facts += f"{changed} answer{'s' * (changed != 1)} changed"
    certain = [drop for drop in found if drop.least is not None and drop.least > 0]
    unclear = [drop for drop in found if drop.most is None or drop.most > TOLERABLE_DROP]
    if (not far or far.kl < SAME_KL) and not changed and not any(one["flipped"] for one in tasks):
        text = f"The model matches its source on these questions ({facts})"
    elif certain:
        worst = max(certain, key=lambda drop: drop.size)
        text = f"The model is worse than its source: {worst.what}, which is beyond chance ({facts})"
    elif unclear:
        worst = max(unclear, key=lambda drop: drop.size)
        why = (
            f"a sample of {worst.questions} is too small to tell whether that is chance"
            if worst.most is not None or worst.questions < 2
            else "this metric has no interval to tell whether that is chance"
        )
        text = f"The model differs from its source ({facts}) and {worst.what}, but {why}"
    else:
        text = (
            f"The model differs from its source ({facts}), but no score is worse by more than "
            f"{TOLERABLE_DROP:.0%}, with 95% confidence"
        )
    return text + ("; its tokenizer files do not match, though." if ours["checks"] else ".")


def broken_bounds(results: Results, max_kl: float | None, max_drop: float | None) -> list[str]:
    broken = []
    for name in headline(results):
        kl = results["edgewise"]["reference"][name]["kl"]
        if max_kl is not None and kl is not None and kl > max_kl:
            broken.append(f"mean KL on {name} is {kl:.3g}, above --max-kl {max_kl:g}")
        # A score that overflowed or is NaN is stored as null, and must not pass for that.
        lost = [key for key, value in results["results"][name].items() if value is None]
        if max_drop is not None and (lost := [key for key in lost if "_stderr" not in key]):
            broken.append(f"{metric_name(lost[0])} on {name} is not a finite number")
    for drop in drops(results):
        # The slack keeps 0.27 - 0.25 from counting as more than 0.02.
        if max_drop is not None and drop.size > max_drop + 1e-12:
            broken.append(f"{drop.what}, a drop of {drop.size:.3g}, above --max-drop {max_drop:g}")
    return broken
