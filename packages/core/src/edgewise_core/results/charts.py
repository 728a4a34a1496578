"""The page's charts, as images that hold no markup of the user's."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from edgewise_core.results.compare import Runs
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
        for make in (_changes, _kl_distribution, _trade_off):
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
    (first, base), *others = runs.items()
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


def _trade_off(runs: Runs) -> Iterator[tuple[str, Figure]]:
    base = next(iter(runs.values()))
    if len(runs) == 1 or not base.headline():
        return
    quality = [far.kl for run in runs.values() if (far := distance(run))]
    by_kl = len(quality) == len(runs)
    axis = "Mean KL (lower is better)"
    if not by_kl:
        name = base.headline()[0]
        key = next(iter(base.metrics(name)))
        quality = [run.scores(name).get(key, np.nan) for run in runs.values()]
        axis = _title(base, name, key)
    figure, panels = _figure(2.4, 3)
    for index, (label, run) in enumerate(runs.items()):
        speed = run.edgewise.speed
        rates = [speed.prefill_tokens_per_s, speed.decode_tokens_per_s] if speed else [0, 0]
        height = quality[index]
        for axes, cost in zip(panels, [run.edgewise.model.size_mb, *rates], strict=True):
            axes.plot(cost, height, "o", color=f"C{index}")
            axes.annotate(label, (cost, height), (4, 4), textcoords="offset points")
    for axes, title in zip(
        panels, ["Files, MB", "Prefill tokens/s", "Decode tokens/s"], strict=True
    ):
        axes.set_xlabel(title)
        axes.set_xlim(0, 1.25 * axes.dataLim.xmax)
        axes.margins(y=0.2)
    panels[0].set_ylabel(axis)
    if by_kl:
        panels[0].set_ylim(bottom=-0.08 * panels[0].get_ylim()[1])
    yield "Quality against size and speed", figure
