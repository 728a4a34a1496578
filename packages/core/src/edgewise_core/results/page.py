"""One self-contained HTML page about one run or several."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from edgewise_core.errors import require
from edgewise_core.results import compare
from edgewise_core.results.file import check_writable
from edgewise_core.results.summary import describe_run, score_table
from edgewise_core.results.tables import reference_tables
from edgewise_core.system.files import staged

_EXAMPLES = 8


def check_ready(path: Path, others: Sequence[Path]) -> None:
    require("matplotlib", package="core", extra="report")
    check_writable(path, others)


def write(runs: compare.Runs, path: Path) -> None:
    from edgewise_core.results.charts import draw

    sections = []
    for label, run in runs.items():
        reference = run["edgewise"].get("reference", {})
        worst = [{"task": t, **one} for t in reference for one in reference[t].get("worst", [])]
        parted = [
            {"task": task, **one}
            for task in reference
            for one in reference[task].get("generation", {}).get("earliest", [])
        ]
        sections.append(
            {
                "label": label,
                "about": run["edgewise"],
                "paired": reference_tables(run) if reference else [],
                "scores": score_table(run),
                "lines": describe_run(run),
                "worst": sorted(worst, key=lambda one: -one["kl"])[:_EXAMPLES],
                "parted": sorted(parted, key=lambda one: one["character"])[:_EXAMPLES],
            }
        )
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    html = environment.get_template("page.html").render(
        runs=sections,
        tables=compare.tables(runs) if len(runs) > 1 else [],
        cautions=compare.cautions(runs),
        charts=draw(runs),
    )
    with staged(path.resolve()) as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")
