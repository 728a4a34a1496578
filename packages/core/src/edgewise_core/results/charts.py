"""The page's charts, as images that hold no markup of the user's."""

import base64
import io
import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from edgewise_core.results import speeds
from edgewise_core.results.compare import Runs, scored
from edgewise_core.results.schema import KL_EDGES, Results, metric_name
from edgewise_core.results.statistics import differences
from edgewise_core.results.verdict import compared_tasks, distance

_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": False,
}
_MOST_ROWS = 30


def draw(runs: Runs) -> list[tuple[str, str]]:
    """(caption, data URL) pairs."""
    charts = []
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for make in (_changes, _kl_distribution, _trade_off, _speeds):
            for caption, figure in make(runs):
                data = io.BytesIO()
                figure.savefig(data, format="svg", metadata={"Date": None})
                encoded = base64.b64encode(data.getvalue()).decode()
                charts.append((caption, f"data:image/svg+xml;base64,{encoded}"))
    return charts


def _figure(height: float, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure((9, height), layout="constrained")
    return figure, figure.subplots(1, columns, sharey=True)


def _title(results: Results, name: str, key: str) -> str:
    falling = results.rises(name, key) is False
    return f"{name} {metric_name(key)}" + " (lower is better)" * falling


def _changes(runs: Runs) -> Iterator[tuple[str, Figure]]:
    if not scored(runs):
        return
    (first, base), *others = scored(runs).items()
    origin = first if others else "the source"
    if others:
        found = [
            (f"{label}: ", name, differences(run, base, name))
            for name in base.headline()
            for label, run in others
        ]
    else:
        reference = base.edgewise.reference
        found = [
            ("", name, reference[name].metrics) for name in base.headline() if name in reference
        ]
    rows = [
        (run + _title(base, name, key), 100 / abs(metric.reference), metric)
        for run, name, metrics in found
        for key, metric in metrics.items()
        if metric.reference
    ][:_MOST_ROWS]
    if not rows:
        return
    figure, axes = _figure(0.7 + 0.26 * len(rows))
    for place, (_, scale, metric) in enumerate(rows):
        axes.plot(
            np.multiply(metric.interval or [], scale),
            [place] * 2 * bool(metric.interval),
            "C0",
        )
        axes.plot(metric.difference * scale, place, "C0o")
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    axes.set(xlabel=f"Change from {origin}, in percent of its score", ylim=(len(rows) - 0.5, -0.5))
    yield "Change in each score, with its 95% interval", figure


def _kl_distribution(runs: Runs) -> Iterator[tuple[str, Figure]]:
    compared = {label: run for label, run in runs.items() if distance(run)}
    if not compared:
        return
    figure, axes = _figure(2.4)
    curves = []
    for index, run in enumerate(compared.values()):
        tasks = compared_tasks(run).values()
        counts = np.sum([one.kl_histogram for one in tasks if one.positions], axis=0)
        share = 100 * counts / counts.sum()
        curves.append(axes.stairs(share, KL_EDGES, fill=True, alpha=0.6, color=f"C{index}"))
    axes.set(xscale="log", xlabel="KL from the source, in nats", ylabel="% of tokens")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(curves, list(compared), frameon=False)
    yield "KL at each scored token", figure


def _quality(runs: Runs) -> tuple[str, dict[str, float], bool]:
    """The figure that most of the runs have: its title, its values, and whether it is KL."""
    title = "Mean KL (lower is better)"
    checked = {label: check.kl for label, run in runs.items() if (check := run.edgewise.check)}
    compared = {label: far.kl for label, run in runs.items() if (far := distance(run))}
    found = [(title, checked, True), (title, compared, True)]
    if (base := next(iter(scored(runs).values()), None)) and base.headline():
        name = base.headline()[0]
        key = next(iter(base.metrics(name)))
        scores = {label: run.scores(name).get(key, np.nan) for label, run in scored(runs).items()}
        found.append((_title(base, name, key), scores, False))
    return max(found, key=lambda one: len(one[1]))


def _rates(runs: Runs) -> tuple[dict[str, Any], str]:
    """Each run's rates on one job: the longest that all benchmarks share, or an evaluation's."""
    timed = {label: speeds.by_shape(run) for label, run in runs.items() if run.edgewise.bench}
    if len(timed) > 1 and (shared := set.intersection(*map(set, timed.values()))):
        rows = {label: shapes[max(shared)] for label, shapes in timed.items()}
        return rows, f", at {speeds.place(next(iter(rows.values())))}"
    return {label: run.edgewise.speed for label, run in runs.items() if run.edgewise.speed}, ""


def _trade_off(runs: Runs) -> Iterator[tuple[str, Figure]]:
    axis, quality, by_kl = _quality(runs)
    if len(quality) < 2:
        return
    rates, where = _rates({label: runs[label] for label in quality})
    costs = {"Files, MB": {label: runs[label].edgewise.model.megabytes for label in quality}}
    for key, name in speeds.RATES.items() if len(rates) > 1 else ():
        costs[f"{name} tokens/s"] = {label: getattr(row, key) for label, row in rates.items()}
    figure, panels = _figure(2.4, len(costs))
    for axes, (title, values) in zip(panels := np.atleast_1d(panels), costs.items(), strict=True):
        for label, cost in values.items():
            axes.plot(cost, quality[label], "o", color=f"C{list(runs).index(label)}")
            axes.annotate(label, (cost, quality[label]), (4, 4), textcoords="offset points")
        axes.set_xlabel(title)
        axes.set_xlim(0, 1.25 * max(values.values()) or 1)
        axes.margins(y=0.2)
    panels[0].set_ylabel(axis)
    if by_kl:
        panels[0].set_ylim(bottom=-0.08 * panels[0].get_ylim()[1])
    yield "Quality against size" + f" and speed{where}" * (len(costs) > 1), figure


def _speeds(runs: Runs) -> Iterator[tuple[str, Figure]]:
    rows = [row for run in runs.values() for row in run.edgewise.bench]
    if not rows:
        return
    figure = Figure((9, 2.9), layout="constrained")
    keys, counts = [*speeds.RATES, "peak_memory_mb"], sorted({row.threads for row in rows})
    panels, lines = figure.subplots(1, len(keys)), {}
    for index, (label, run) in enumerate(runs.items()):
        for threads, style in zip(counts[::-1], itertools.cycle(["o-", "s--", "^:", "d-."])):
            own = [
                row for shape, row in sorted(speeds.by_shape(run).items()) if shape[0] == threads
            ]
            name = f"{label}, {threads} thread{'s' * (threads != 1)}"
            for axes, key in zip(panels, keys, strict=True) if own else ():
                lengths, color = [row.prompt_tokens for row in own], f"C{index}"
                values = [getattr(row, key) for row in own]
                (lines[name],) = axes.plot(lengths, values, style, color=color, markersize=4)
                ends = np.transpose([speeds.spread(row, key) for row in own])
                axes.vlines(lengths, *ends, color=color)
    for axes, key in zip(panels, keys, strict=True):
        axes.set(xlabel="Prompt tokens", title=speeds.FIGURES[key])
        axes.set_xlim(0, 1.05 * axes.dataLim.xmax or 1)
        axes.set_ylim(0, 1.1 * axes.dataLim.ymax or 1)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    yield "Speed and memory against the prompt's length", figure
