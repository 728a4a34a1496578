"""One self-contained HTML page about one run or several. It names no local folder."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2

from edgewise_core.errors import require
from edgewise_core.results import check_page, checked, compare, speeds
from edgewise_core.results.file import check_writable
from edgewise_core.results.schema import Results
from edgewise_core.results.summary import Table, describe_run, score_table
from edgewise_core.results.tables import reference_tables
from edgewise_core.system.files import staged

_EXAMPLES = 8
_FOLDERS = re.compile(r"""(?<![\w.:/\\<|])(?:[A-Za-z]:|~)?(?:[/\\][^\s/\\'"]+)+[/\\]""")


def check_ready(path: Path, others: Sequence[Path]) -> None:
    require("matplotlib", package="core", extra="report")
    check_writable(path, others)


def model_name(path: str | Path) -> str:
    """The last part of the path that says anything. It may be from another system."""
    whole = PureWindowsPath(path)
    general = whole.suffix == ".json" or whole.stem in ("llm", "model")
    name = whole.parent.name if general and whole.suffix and whole.parent.name else whole.name
    return (
        whole.parent.parent.name.rpartition("--")[2] if whole.parent.name == "snapshots" else name
    )


def source_name(run: Results) -> str | None:
    """A Hub id, or a folder's last part."""
    if not (ran := run.edgewise.reference_model):
        return None
    name = ran.name or ran.path
    # A Hub id ends its folder's path only if it is in truth a relative path.
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not ran.path.endswith(f"/{name}")
    return name if on_hub else model_name(ran.path)


def write(runs: compare.Runs, path: Path) -> None:
    models = [
        m for run in runs.values() for m in (run.edgewise.model, run.edgewise.reference_model)
    ]
    folders = {re.sub(r"[^/\\]*$", "", model.path) for model in models if model}

    def private(text: Any) -> str:
        text = str(text)
        for folder in sorted(folders, key=len, reverse=True):  # these may hold spaces
            text = text.replace(folder, "") if len(folder) > 3 else text
        return _FOLDERS.sub("", text)

    tables = [
        Table(table.headers, [list(map(private, row)) for row in table.rows], table.text_columns)
        for table in (compare.tables(runs) if len(runs) > 1 else [])
    ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    environment.filters |= {"private": private, "kl": checked.figure}
    (first, *others), charts = runs.values(), []
    if others or first.results or first.edgewise.bench:  # a check alone needs no matplotlib
        from edgewise_core.results.charts import draw

        charts = draw(runs)
    told = [cause.text for cause in first.edgewise.check.causes] if first.edgewise.check else []
    html = environment.get_template("page.html").render(
        runs=[_section(label, run) for label, run in runs.items()],
        tables=tables,
        pick=compare.pick(runs),
        cautions=[caution for caution in compare.cautions(runs) if caution not in told],
        charts=charts,
    )
    with staged(path.resolve()) as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")


def _section(label: str, run: Results) -> dict[str, Any]:
    about = run.edgewise
    worst = [(task, text) for task, one in about.reference.items() for text in one.worst]
    parted = [
        (task, text)
        for task, one in about.reference.items()
        for text in (one.generation.earliest if one.generation else [])
    ]
    return {
        "label": label,
        "about": about,
        "model": model_name(about.model.path),
        "source": source_name(run),
        "paired": reference_tables(run),
        "scores": score_table(run),
        "speeds": speeds.table(run),
        "view": check_page.view(run, model_name(about.model.path), source_name(run)),
        "lines": describe_run(run),
        "worst": sorted(worst, key=lambda pair: -pair[1].kl)[:_EXAMPLES],
        "parted": sorted(parted, key=lambda pair: pair[1].character)[:_EXAMPLES],
    }
