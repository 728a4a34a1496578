"""Several runs side by side."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from edgewise_core.errors import UsageError
from edgewise_core.results import joining, speeds
from edgewise_core.results.schema import Results, metric_name
from edgewise_core.results.statistics import differences
from edgewise_core.results.summary import Table, figure
from edgewise_core.results.tables import difference_cells
from edgewise_core.results.verdict import compared_tasks, distance

Runs = Mapping[str, Results]
"""By label. The first is the one that the others are measured from."""
# The keys of a task that turn the same answers into other scores.
_RULES = ("output_type", "metric_list", "filter_list", "process_results", "repeats")


def load(paths: Sequence[Path]) -> Runs:
    runs = joining.load(paths)
    for (first, base), (label, run) in itertools.combinations(scored(runs).items(), 2):
        if reason := _mismatch(base, run):
            raise UsageError(
                f"{first} and {label} cannot be paired: {reason}. Run both with the same tasks "
                "and options."
            )
    return runs


def scored(runs: Runs) -> Runs:
    """Those with tasks."""
    return {label: run for label, run in runs.items() if run.results}


def _mismatch(a: Results, b: Results) -> str | None:
    ours, theirs = a.edgewise, b.edgewise
    if odd := (a.results.keys() ^ b.results.keys()) | (a.counts.keys() ^ b.counts.keys()):
        return f"only one of them has the task {min(odd)}"
    for task, hashes in ours.fingerprints.items():
        others = theirs.fingerprints[task]
        counts = [run.counts[task].effective for run in (a, b)]
        if counts[0] != counts[1]:
            return f"{task} has {counts[0]} questions in one and {counts[1]} in the other (--limit)"
        if hashes.questions != others.questions:
            return f"the questions of {task} differ, so they read different data"
        if hashes.prompts != others.prompts:
            return f"the prompts of {task} differ ({_why_other_prompts(a, b, task)})"
        truncated = ours.truncated[task] + theirs.truncated[task]
        windows = [one.window if truncated else one.perplexity_window for one in (ours, theirs)]
        if windows[0] != windows[1] and hashes.cuts != others.cuts:
            return (
                f"windows of {windows[0]} and {windows[1]} tokens cut the text of {task} "
                "differently (--max-length)"
            )
        left, right = _rules(a, task), _rules(b, task)
        if odd := {key for key in left if left[key] != right[key]}:
            return f"{task} was scored by other rules ({', '.join(sorted(odd))})"
    for name in a.results:
        if a.metrics(name).keys() != b.metrics(name).keys():
            return f"{name} has other metrics or filters"
        if {*a.members(name)} != {*b.members(name)}:
            return f"the group {name} holds other tasks"
    return None


def _why_other_prompts(a: Results, b: Results, task: str) -> str:
    left, right = (
        {"num_fewshot": run.shots[task], **msgspec.structs.asdict(run.edgewise.options)}
        for run in (a, b)
    )
    causes = [
        f"--{key.replace('_', '-')} is {value} in one and {right[key]} in the other"
        for key, value in left.items()
        if value != right[key] and key not in ("limit", "chat_date", "think_end_token")
    ]
    return "; ".join(causes) or "the task's file or the chat template differs"


def _rules(results: Results, task: str) -> dict[str, Any]:
    config = results.configs[task]

    def spelled(value: Any) -> str:
        # Format 1 holds some functions by their name and address.
        return re.sub(" at 0x[0-9a-fA-F]+>", ">", json.dumps(value, sort_keys=True))

    rules: dict[str, Any] = {
        key: sorted(map(spelled, value)) if isinstance(value, list) else spelled(value)
        for key in _RULES
        for value in [config.get(key)]
    }
    writes = config.get("output_type") == "generate_until"
    return rules | {"--think-end-token": writes and results.edgewise.options.think_end_token}


def tables(runs: Runs) -> list[Table]:
    found = [_scores(scored(runs))] if scored(runs) else []
    found += [_distances(runs), _checks(runs), _speeds(runs), _costs(runs)]
    return [table for table in found if table.rows]


def _scores(runs: Runs) -> Table:
    base, rows = next(iter(runs.values())), []
    references = [run.edgewise.reference for run in runs.values() if run.edgewise.reference]
    source = references[0] if references and len(_sources(runs)) == 1 else {}
    for name in base.headline():
        compared = {label: differences(run, base, name) for label, run in runs.items()}
        for key in base.metrics(name):
            if name in source and (metric := source[name].metrics.get(key)):
                rows.append([name, metric_name(key), "(source)", figure(metric.reference), "", ""])
            for label, run in runs.items():
                metric = compared[label].get(key)
                cells = difference_cells(metric) if metric and run is not base else ["", ""]
                rows.append([name, metric_name(key), label, figure(run.metrics(name)[key]), *cells])
    change = f"Change from {next(iter(runs))}"
    return Table(["Task", "Metric", "Run", "Score", change, "95% interval"], rows, text_columns=3)


def _distances(runs: Runs) -> Table:
    rows = []
    for label, run in runs.items():
        if tasks := compared_tasks(run):
            far = distance(run)
            cells = [f"{far.kl:.3g}", f"{far.top1:.1%}", figure(far.ppl_ratio)] if far else [""] * 3
            rows.append([label, *cells, sum(one.changed for one in tasks.values())])
    headers = ["Mean KL", "Same top token", "Perplexity ratio", "Answers changed"]
    return Table(["Against the source", *headers], rows)


def _checks(runs: Runs) -> Table:
    rows = [
        [
            label,
            check.grade,
            {True: "yes", False: "no", None: ""}[check.passed],
            f"{check.kl:.3g}",
            " to ".join(f"{end:.3g}" for end in check.kl_interval or ()),
            check.tokens,
            f"{run.edgewise.model.megabytes:.1f}",
        ]
        for label, run in runs.items()
        if (check := run.edgewise.check)
    ]
    headers = ["Check", "Grade", "Passes", "Mean KL", "Interval", "Tokens", "Files MB"]
    return Table(headers, rows, text_columns=3)


def pick(runs: Runs) -> str | None:
    """Which of several checked files to ship."""
    checks = {label: check for label, run in runs.items() if (check := run.edgewise.check)}
    if len(checks) < 2 or len(_sources(runs)) > 1 or len(_texts(runs)) > 1:
        return None
    best = min(checks, key=lambda label: checks[label].kl)
    text = f"{best} is nearest to the source, with a mean KL of {checks[best].kl:.3g}"
    passing = {
        label: runs[label].edgewise.model.megabytes for label in checks if checks[label].passed
    }
    if not passing:
        return f"{text}{', but none passes' * all(c.passed is False for c in checks.values())}."
    small = min(passing, key=lambda label: (passing[label], checks[label].kl))
    if small == best:
        return f"{text}, and is the smallest that passes ({passing[small]:.1f} MB)."
    return (
        f"{text}. The smallest that passes is {small} ({passing[small]:.1f} MB, "
        f"{checks[small].grade}, {checks[small].kl:.3g})."
    )


def _speeds(runs: Runs) -> Table:
    timed = {label: speeds.by_shape(run) for label, run in runs.items() if run.edgewise.bench}
    rows = []
    for shape in sorted({shape for shapes in timed.values() for shape in shapes}):
        first = next(iter(timed))
        for label in (label for label in timed if shape in timed[label]):
            row, base = timed[label][shape], timed[first].get(shape)
            alike = label != first and speeds.machine(runs[label]) == speeds.machine(runs[first])
            prefill, decode = (
                f"{getattr(row, key) / getattr(base, key) - 1:+.0%}"
                if alike and base and getattr(base, key)
                else ""
                for key in speeds.RATES
            )
            seconds, memory = map(speeds.short, (row.first_token_seconds, row.peak_memory_mb))
            rates = speeds.cells(row)[1:3]
            rows.append([label, *shape, seconds, rates[0], prefill, rates[1], decode, memory])
    headers = ["First token s", "Prefill tok/s", "", "Decode tok/s", "", "Peak MiB"]
    return Table(["Bench", "Threads", "Prompt", *headers], rows)


def _costs(runs: Runs) -> Table:
    """With an evaluation's rough speeds, unless there are better ones."""
    rough = not any(run.edgewise.bench for run in runs.values()) and bool(scored(runs))
    models, rows = [run.edgewise.model for run in runs.values()], []
    for (label, run), model in zip(runs.items(), models, strict=True):
        peers = [one.settings for one in models if one.runtime == model.runtime]
        own = [
            f"{key}={value}"
            for key, value in model.known_settings.items()
            if any(peer.get(key) != value for peer in peers)
        ]
        cells = [""] * 3
        if speed := run.edgewise.speed:
            cells = [
                f"{speed.prefill_tokens_per_s:.0f}",
                f"{speed.decode_tokens_per_s:.1f}",
                f"{speed.worker_memory_mb:.0f}",
            ]
        runtime = ", ".join([f"{model.runtime} {model.version}", model.device, *own])
        rows.append([label, runtime, f"{model.megabytes:.1f}", *[model.threads, *cells] * rough])
    units = ["Threads", "Prefill tok/s", "Decode tok/s", "Worker MiB"]
    return Table(["Run", "Runtime", "Files MB", *units * rough], rows, text_columns=2)


def _texts(runs: Runs) -> set[str | None]:
    return {check.fingerprint for run in runs.values() if (check := run.edgewise.check)}


def _sources(runs: Runs) -> set[str]:
    return {source.hash for run in runs.values() if (source := run.edgewise.reference_model)}


def cautions(runs: Runs) -> list[str]:
    found = [
        f"{label}: {finding}" if len(runs) > 1 else finding
        for label, run in runs.items()
        for finding in run.edgewise.checks
    ]
    if len(_sources(runs)) > 1:
        found.append("The runs have different reference models, so their KL cannot be compared.")
    measured = {
        frozenset(name for name, one in tasks.items() if one.positions)
        for tasks in filter(None, map(compared_tasks, runs.values()))
    }
    if len(measured) > 1:
        found.append("The runs have KL for different tasks, so their means cannot be compared.")
    if len(_texts(runs)) > 1:
        found.append("The checks were of different texts, so their KL cannot be compared.")
    timed = {label: run for label, run in runs.items() if run.edgewise.bench}
    if busy := [label for label in timed if any(row.busy for row in timed[label].edgewise.bench)]:
        found.append(f"The machine was too busy for the speeds of {', '.join(busy)} to mean much.")
    for label in (label for label in timed if label not in busy):
        found += [f"{label}: {doubt}" for doubt in speeds.doubts(timed[label].edgewise.bench)]
    shown = list((timed or scored(runs)).values())
    # Format 1 does not name the processor.
    names = {name for run in shown if (name := speeds.machine(run)[0])}
    if len(names) > 1 or len({tuple(speeds.machine(run)[1]) for run in shown}) > 1:
        found.append("The runs used different processors, so their speeds cannot be compared.")
    if not timed and len({run.edgewise.model.threads for run in shown}) > 1:
        found.append(
            "The runs used different numbers of threads, so their speeds cannot be compared."
        )
    return found


def summary(runs: Runs) -> str:
    return "\n\n".join([*map(str, tables(runs)), *filter(None, [pick(runs)]), *cautions(runs)])
