"""Several runs on the same questions."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from edgewise_core.comparison.statistics import differences, headline
from edgewise_core.comparison.tables import difference_cells
from edgewise_core.comparison.verdict import mean_kl
from edgewise_core.errors import UsageError
from edgewise_core.evaluation import results as results_file
from edgewise_core.evaluation.results import Results, metric_name, scores
from edgewise_core.evaluation.table import Table

Runs = Mapping[str, Results]
"""By label. The first is the one that the others are measured from."""


def load(paths: Sequence[Path]) -> Runs:
    distinct = len({path.stem for path in paths}) == len(paths)
    runs = {path.stem if distinct else str(path): results_file.read(path) for path in paths}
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
    if odd := sorted(set(a["results"]) ^ set(b["results"])):
        return f"only one of them has the task {odd[0]}"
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
                f"--{key.replace('_', '-')} is {value} in one and {right[key]} in the other"
                for key, value in left.items()
                if value != right[key]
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
    base = next(iter(runs.values()))
    paired = []
    for name in headline(base):
        compared = {label: differences(run, base, name) for label, run in runs.items()}
        for key in scores(base, name):
            for label, run in runs.items():
                metric = compared[label].get(key)
                score = f"{metric['score']:.4f}" if metric else "not finite"
                cells = difference_cells(metric) if metric and run is not base else ["", ""]
                paired.append([name, metric_name(key), label, score, *cells])
    costs = []
    for label, run in runs.items():
        model, speed, kl = run["edgewise"]["model"], run["edgewise"]["speed"], mean_kl(run)
        costs.append(
            [
                label,
                f"{model['runtime']} {model['version']}, {model['device']}",
                model["threads"],
                "" if kl is None else f"{kl:.3g}",
                f"{model['size_mb']:.1f}",
                f"{speed['prefill_tokens_per_s']:.0f}",
                f"{speed['decode_tokens_per_s']:.1f}",
                f"{speed['worker_memory_mb']:.0f}",
            ]
        )
    units = ["Files MB", "Prefill tok/s", "Decode tok/s", "Worker MB"]
    return [
        Table(["Task", "Metric", "Run", "Score", "Change", "95% interval"], paired, text_columns=3),
        Table(["Run", "Runtime", "Threads", "Mean KL", *units], costs, text_columns=2),
    ]


def cautions(runs: Runs) -> list[str]:
    about = [run["edgewise"] for run in runs.values()]
    sources = {one["reference_model"]["hash"] for one in about if "reference_model" in one}
    machines = {tuple(one["model"]["hardware"]) for one in about}
    return [
        *["The runs have different reference models, so their KL cannot be compared."]
        * (len(sources) > 1),
        *["The runs used different processors, so their speeds cannot be compared."]
        * (len(machines) > 1),
    ]


def summary(runs: Runs) -> str:
    return "\n\n".join([*map(str, tables(runs)), *cautions(runs)])
