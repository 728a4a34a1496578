"""Making a results file from lm-eval's output, writing it, and reading it back."""

import contextlib
import graphlib
import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from edgewise_core.errors import UsageError
from edgewise_core.results.schema import FORMAT, About, Counts, Fingerprint, Results, plain
from edgewise_core.system.files import read_json_object, staged

DEFAULT_PATH = Path("results.json")
_HIDDEN = "(hidden)"
# Of dataset_kwargs, what says which data was read and how. Any other key may hold a secret.
_DATA_KEYS = {
    *("data_files", "data_dir", "name", "revision", "split", "field", "features", "encoding"),
    *("sep", "delimiter", "quotechar", "header", "names", "column_names", "skiprows", "sample_by"),
}
_SECRET_KEY = re.compile(r"(^|[_-])(token|key|secret|password|credentials?|authorization)$", re.I)
_URL = re.compile(r"(\w+://)(?:[^/?#\s]*@)?([^?#\s]*)\S*")


def from_lm_eval(scored: Mapping[str, Any], about: About) -> Results:
    """It is not validated: no odd value of a task's own may cost a finished run."""
    parts = plain(scored)
    configs = {task: _public(config) for task, config in parts.pop("configs").items()}
    counts = {task: Counts(**count) for task, count in parts.pop("n-samples").items()}
    return Results(
        shots=parts.pop("n-shot"), counts=counts, configs=configs, edgewise=about, **parts
    )


def _public(config: dict[str, Any]) -> dict[str, Any]:
    """A task's config without what gives access to its data."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: _HIDDEN if _SECRET_KEY.search(k) else clean(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(clean, value))
        return _URL.sub(r"\1\2", value) if isinstance(value, str) else value

    if isinstance(given := config.get("dataset_kwargs"), dict):
        config["dataset_kwargs"] = {k: v if k in _DATA_KEYS else _HIDDEN for k, v in given.items()}
    private = ("dataset_path", "dataset_kwargs", "metadata")
    return {key: clean(value) if key in private else value for key, value in config.items()}


def per_document(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each metric's values in the order of the questions, under its key in `results`."""
    values: dict[str, list[Any]] = {}
    for sample in samples:
        for metric in sample["metrics"]:
            values.setdefault(f"{metric},{sample['filter']}", []).append(plain(sample[metric]))
    return values


def fingerprint(samples: Sequence[Mapping[str, Any]], cuts: str) -> Fingerprint:
    """Hashes that tell whether two runs asked the same things."""
    questions, prompts = hashlib.sha256(), hashlib.sha256()
    for sample in samples:
        questions.update(f"{sample['doc_hash']}{sample['target_hash']}".encode())
        prompts.update(json.dumps(sample["arguments"], sort_keys=True, default=str).encode())
    return Fingerprint(questions=questions.hexdigest(), prompts=prompts.hexdigest(), cuts=cuts)


def check_spares(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, under any of its names."""
    target, exists = path.resolve(), path.exists()
    for other in inputs:
        with contextlib.suppress(OSError):
            if other.resolve() == target or (exists and path.samefile(other)):
                raise UsageError(f"{path} is a file that this run needs. Name another output.")


def check_writable(path: Path, inputs: Iterable[Path]) -> None:
    """Find out before the long run."""
    check_spares(path, inputs)
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise PermissionError(0, "it is read-only, or not a plain file")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another output.") from None


def write(whole: Mapping[str, Any], path: Path | None) -> Path:
    """Write `schema.as_json` atomically. An earlier file at the default name gets a dated one."""
    target = path or DEFAULT_PATH
    with staged(target.resolve()) as partial:
        partial.write_text(json.dumps(whole, indent=1) + "\n", encoding="utf-8")
        if path is None and target.exists():
            stamp = f"results-{datetime.fromtimestamp(target.stat().st_mtime):%Y%m%d-%H%M%S}"
            names = (Path(f"{stamp}{f'-{n}' if n else ''}.json") for n in itertools.count())
            target.rename(next(name for name in names if not name.exists()))
    return target


def read(path: Path) -> Results:
    return parse(read_json_object(path), str(path))


def parse(whole: Mapping[str, Any], name: str) -> Results:
    ours = whole.get("edgewise")
    if not isinstance(ours, dict) or not isinstance(ours.get("format"), int):
        raise UsageError(f"{name} is not a results file of Edgewise. Name one that is.")
    if not 1 <= ours["format"] <= FORMAT:
        raise UsageError(f"{name} has results format {ours['format']}. Upgrade Edgewise.")
    try:
        results = msgspec.convert(whole, Results)
        _check_whole(results)
    except (ValueError, msgspec.ValidationError) as error:
        message = f"{name} is damaged. {error}. Restore it, or run the evaluation again."
        raise UsageError(message) from None
    return results


def _check_whole(results: Results) -> None:
    """What no single key's type can say."""
    try:
        graphlib.TopologicalSorter(results.group_subtasks).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"The group {error.args[1][0]} holds itself") from None
    ours, groups = results.edgewise, results.group_subtasks
    tasks = {*results.counts, *ours.fingerprints, *(results.results.keys() - groups)}
    tasks |= {task for name in groups for task in results.members(name)}
    parts: list[tuple[str, Mapping[str, Any], set[str]]] = [
        ("results", results.results, tasks),
        ("configs", results.configs, tasks),
        ("n-shot", results.shots, tasks),
        ("n-samples", results.counts, tasks),
        ("truncated", ours.truncated, tasks),
        ("fingerprints", ours.fingerprints, tasks),
    ]
    if ours.reference or (tasks and ours.reference_model):
        scored = {name for name in results.results if results.scores(name)}
        parts.append(("reference", ours.reference, tasks | scored))
    for key, part, needed in parts:
        if missing := needed - part.keys():
            raise ValueError(f"`{key}` lacks {min(missing)}")
    for key in ("window", "perplexity_window", "tokens", "seconds", "speed"):
        if tasks and getattr(ours, key) is None:
            raise ValueError(f"It is missing required field `{key}`")
