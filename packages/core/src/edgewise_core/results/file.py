"""The results file. docs/results.md describes it."""

import hashlib
import itertools
import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from edgewise_core.errors import UsageError
from edgewise_core.system.files import staged

FORMAT = 1
DEFAULT_PATH = Path("results.json")
KL_EDGES = np.logspace(-8, 2, 41)
"""The bins of `kl_histogram`. Values beyond them count in the first and the last."""
Results = dict[str, Any]


def per_document(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each metric's values in the order of the questions, under its key in `results`."""
    values: dict[str, list[Any]] = {}
    for sample in samples:
        for metric in sample["metrics"]:
            values.setdefault(f"{metric},{sample['filter']}", []).append(sample[metric])
    return values


def fingerprint(samples: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Hashes that tell whether two runs asked the same things."""
    questions, prompts = hashlib.sha256(), hashlib.sha256()
    for sample in samples:
        questions.update(f"{sample['doc_hash']}{sample['target_hash']}".encode())
        prompts.update(json.dumps(sample["arguments"], sort_keys=True, default=str).encode())
    return {"questions": questions.hexdigest(), "prompts": prompts.hexdigest()}


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | None) else str(value)


def check_writable(path: Path, others: Sequence[Path]) -> None:
    """Find out before the long run."""
    if path.resolve() in {other.resolve() for other in others}:
        raise UsageError(f"{path} is a file that this run needs. Name another output.")
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise PermissionError(0, "it is read-only, or not a plain file")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another output.") from None


def write(results: Results, path: Path | None) -> Path:
    """Write atomically. An earlier file at the default name moves to a dated one."""
    target = path or DEFAULT_PATH
    with staged(target.resolve()) as partial:
        partial.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        if path is None and target.exists():
            stamp = f"results-{datetime.fromtimestamp(target.stat().st_mtime):%Y%m%d-%H%M%S}"
            names = (Path(f"{stamp}{f'-{n}' if n else ''}.json") for n in itertools.count())
            target.rename(next(name for name in names if not name.exists()))
    return target


def scores(results: Results, task: str) -> dict[str, float]:
    """A task's or group's scores by "metric,filter", without their standard errors."""
    return {
        key: value
        for key, value in results["results"][task].items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    }


def metric_name(key: str) -> str:
    metric, _, filter_name = key.partition(",")
    return metric if filter_name == "none" else f"{metric} ({filter_name})"
