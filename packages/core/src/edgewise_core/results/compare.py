"""Several runs on the same questions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgewise_core.errors import UsageError
from edgewise_core.results.file import Results, metric_name, scores
from edgewise_core.results.schema import read
from edgewise_core.results.statistics import differences, headline
from edgewise_core.results.summary import Table
from edgewise_core.results.tables import difference_cells
from edgewise_core.results.verdict import compared_tasks, distance

Runs = Mapping[str, Results]
"""By label. The first is the one that the others are measured from."""


def load(paths: Sequence[Path]) -> Runs:
    distinct = len({path.stem for path in paths}) == len(paths)
    runs = {path.stem if distinct else str(path): read(path) for path in paths}
    (first, base), *others = runs.items()
    for label, run in others:
        if reason := _mismatch(base, run):
            raise UsageError(
                f"{first} and {label} cannot be paired: {reason}. Run both with the same tasks "
                "and options."
            )
    return runs


def _mismatch(a: Results, b: Results) -> str | None:
    ours, theirs = a["edgewise"], b["edgewise"]
    if odd := {name for key in ("results", "n-samples") for name in a[key].keys() ^ b[key].keys()}:
        return f"only one of them has the task {min(odd)}"
    for task, hashes in ours["fingerprints"].items():
        counts = [run["n-samples"][task]["effective"] for run in (a, b)]
        if counts[0] != counts[1]:
            return f"{task} has {counts[0]} questions in one and {counts[1]} in the other (--limit)"
        if hashes["questions"] != theirs["fingerprints"][task]["questions"]:
            return f"the questions of {task} differ, so they read different data"
        if hashes["prompts"] != theirs["fingerprints"][task]["prompts"]:
            left, right = (
                {"num_fewshot": run["n-shot"][task], **run["edgewise"]["options"], "limit": None}
                for run in (a, b)
            )
            causes = [
                f"--{key.replace('_', '-')} is {value} in one and {right.get(key)} in the other"
                for key, value in left.items()
                if value != right.get(key)
            ]
            cause = "; ".join(causes) or "the task's file or the chat template differs"
            return f"the prompts of {task} differ ({cause})"
        key = (
            "window" if ours["truncated"][task] + theirs["truncated"][task] else "perplexity_window"
        )
        windows = [ours[key], theirs[key]]
        if windows[0] != windows[1] and hashes["cuts"] != theirs["fingerprints"][task]["cuts"]:
            return (
                f"windows of {windows[0]} and {windows[1]} tokens cut the text of {task} "
                "differently (--max-length)"
            )
    return None


def tables(runs: Runs) -> list[Table]:
    return [table for table in (_scores(runs), _distances(runs), _costs(runs)) if table.rows]


def _scores(runs: Runs) -> Table:
    base, rows = next(iter(runs.values())), []
    source: Mapping[str, Any] = {}
    if len(_sources(runs)) == 1:
        source = next(filter(None, (run["edgewise"].get("reference") for run in runs.values())), {})
    for name in headline(base):
        compared = {label: differences(run, base, name) for label, run in runs.items()}
        for key in scores(base, name):
            if metric := source.get(name, {}).get("metrics", {}).get(key):
                score = f"{metric['reference']:.4f}"
                rows.append([name, metric_name(key), "(source)", score, "", ""])
            for label, run in runs.items():
                metric = compared[label].get(key)
                score = f"{metric['score']:.4f}" if metric else "not finite"
                cells = difference_cells(metric) if metric and run is not base else ["", ""]
                rows.append([name, metric_name(key), label, score, *cells])
    change = f"Change from {next(iter(runs))}"
    return Table(["Task", "Metric", "Run", "Score", change, "95% interval"], rows, text_columns=3)


def _distances(runs: Runs) -> Table:
    rows = []
    for label, run in runs.items():
        if tasks := compared_tasks(run):
            far = distance(run)
            cells = (
                [f"{far.kl:.3g}", f"{far.top1:.1%}", f"{far.ppl_ratio:.4f}"] if far else [""] * 3
            )
            rows.append([label, *cells, sum(one["changed"] for one in tasks)])
    headers = ["Mean KL", "Same top token", "Perplexity ratio", "Answers changed"]
    return Table(["Against the source", *headers], rows)


def _costs(runs: Runs) -> Table:
    models, rows = [run["edgewise"]["model"] for run in runs.values()], []
    for (label, run), model in zip(runs.items(), models, strict=True):
        peers = [one["settings"] for one in models if one["runtime"] == model["runtime"]]
        own = [
            f"{key}={value}"
            for key, value in model["settings"].items()
            if any(peer.get(key) != value for peer in peers)
        ]
        speed = run["edgewise"]["speed"]
        rows.append(
            [
                label,
                ", ".join([f"{model['runtime']} {model['version']}", model["device"], *own]),
                model["threads"],
                f"{model['size_mb']:.1f}",
                f"{speed['prefill_tokens_per_s']:.0f}",
                f"{speed['decode_tokens_per_s']:.1f}",
                f"{speed['worker_memory_mb']:.0f}",
            ]
        )
    units = ["Files MB", "Prefill tok/s", "Decode tok/s", "Worker MB"]
    return Table(["Run", "Runtime", "Threads", *units], rows, text_columns=2)


def _sources(runs: Runs) -> set[str]:
    about = (run["edgewise"] for run in runs.values())
    return {one["reference_model"]["hash"] for one in about if "reference_model" in one}


def cautions(runs: Runs) -> list[str]:
    found = [
        f"{label}: {finding}" if len(runs) > 1 else finding
        for label, run in runs.items()
        for finding in run["edgewise"].get("checks", [])
    ]
    if len(_sources(runs)) > 1:
        found.append("The runs have different reference models, so their KL cannot be compared.")
    models = [run["edgewise"]["model"] for run in runs.values()]
    for key, what in (("hardware", "processors"), ("threads", "numbers of threads")):
        if any(model[key] != models[0][key] for model in models):
            found.append(f"The runs used different {what}, so their speeds cannot be compared.")
    return found


def summary(runs: Runs) -> str:
    return "\n\n".join([*map(str, tables(runs)), *cautions(runs)])
