"""The tables of a comparison with the source, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

from edgewise_core.results.file import Results, metric_name
from edgewise_core.results.statistics import headline
from edgewise_core.results.summary import Table


def difference_cells(metric: Mapping[str, Any]) -> list[str]:
    ends = metric["interval"]
    return [f"{metric['difference']:+.4f}", f"{ends[0]:+.4f} to {ends[1]:+.4f}" if ends else ""]


def reference_tables(results: Results) -> list[Table]:
    reference = results["edgewise"]["reference"]
    paired = [
        [
            name,
            metric_name(key),
            f"{metric['reference']:.4f}",
            f"{metric['score']:.4f}",
            *difference_cells(metric),
            metric.get("to_wrong", ""),
            metric.get("to_right", ""),
        ]
        for name in headline(results)
        for key, metric in reference[name]["metrics"].items()
    ]
    distances = [
        [
            name,
            one["positions"],
            *(f"{one[key]:.3g}" for key in ("kl", "kl_p99", "kl_max")),
            f"{one['top1']:.1%}",
            f"{one['ppl_ratio']:.4f}",
        ]
        for name in headline(results)
        if (one := reference[name])["positions"]
    ]
    texts = [
        [name, one["texts"], one["identical"], "" if (at := one["median_parting"]) is None else at]
        for name, entry in reference.items()
        if (one := entry.get("generation"))
    ]
    tables = [
        Table(
            ["Task", "Metric", "Source", "Model", "Change", "95% interval", "Lost", "Won"],
            paired,
            text_columns=2,
        ),
        Table(
            ["Task", "Tokens", "Mean KL", "99% KL", "Max KL", "Same top token", "Perplexity ratio"],
            distances,
        ),
        Table(["Task", "Texts", "Identical", "The rest part at character (median)"], texts),
    ]
    return [table for table in tables if table.rows]
