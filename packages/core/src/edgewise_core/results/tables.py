"""The tables of a comparison with the source, for the terminal and the page alike."""

from edgewise_core.results.schema import Metric, Results, metric_name
from edgewise_core.results.summary import Table, figure
from edgewise_core.results.verdict import compared_tasks


def difference_cells(metric: Metric) -> list[str]:
    ends = " to ".join(figure(end, "+") for end in metric.interval or ())
    return [figure(metric.difference, "+"), ends]


def reference_tables(results: Results) -> list[Table]:
    reference = results.edgewise.reference
    headline = {name: reference[name] for name in results.headline() if name in reference}
    paired = [
        [
            name,
            metric_name(key),
            figure(metric.reference),
            figure(metric.score),
            *difference_cells(metric),
            *("" if flips is None else flips for flips in (metric.to_wrong, metric.to_right)),
        ]
        for name, one in headline.items()
        for key, metric in one.metrics.items()
    ]
    distances = [
        [
            name,
            one.positions,
            f"{one.kl:.3g}",
            " to ".join(f"{end:.2g}" for end in one.kl_interval or ()),
            f"{one.kl_p99:.3g}",
            f"{one.kl_max:.3g}",
            f"{one.top1:.1%}",
            figure(one.ppl_ratio),
        ]
        for name, one in headline.items()
        if one.positions
    ]
    fallen = [
        [
            name,
            lost.texts,
            lost.count,
            *(f"{kl:.3g}" if kl else "" for kl in (lost.kl, lost.kl_of_rest)),
        ]
        for name, one in compared_tasks(results).items()
        if (lost := one.collapsed) and lost.count
    ]
    texts = [
        [name, made.texts, made.identical, "" if (at := made.median_parting) is None else at]
        for name, one in reference.items()
        if (made := one.generation)
    ]
    kl_headers = ["Tokens", "Mean KL", "95% interval", "99% KL", "Max KL", "Same top token"]
    tables = [
        Table(
            ["Task", "Metric", "Source", "Model", "Change", "95% interval", "Lost", "Won"],
            paired,
            text_columns=2,
        ),
        Table(["Task", *kl_headers, "Perplexity ratio"], distances),
        Table(["Task", "Texts", "Collapsed", "Their mean KL", "Mean KL of the rest"], fallen),
        Table(["Task", "Texts", "Identical", "The rest part at character (median)"], texts),
    ]
    return [table for table in tables if table.rows]
