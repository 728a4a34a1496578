"""Reading several results files as runs: a model's evaluation, check and benchmark make one."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from edgewise_core.results.file import read
from edgewise_core.results.schema import Ran, Results


class _File(NamedTuple):
    label: str
    folder: Path
    results: Results


def load(paths: Sequence[Path]) -> dict[str, Results]:
    """By label, in the order of each run's first file."""
    groups: list[list[_File]] = []
    for label, path in zip(_labels(paths), paths, strict=True):
        file = _File(label, path.absolute().parent, read(path))
        if fitting := [group for group in groups if all(_fits(file, one) for one in group)]:
            min(fitting, key=lambda group: _distance(file, group[0])).append(file)
        else:
            groups.append([file])
    runs: dict[str, Results] = {}
    for group in groups:
        label = name = _shared([file.label for file in group])
        while label in runs:
            label = f"{name} ({len(runs) + 1})" if label == name else f"{label}'"
        runs[label] = _joined([file.results for file in group])
    return runs


def _labels(paths: Sequence[Path]) -> list[str]:
    """No more of each path than tells them apart, since reports are passed on."""
    if len({path.stem for path in paths}) == len(paths):
        return [path.stem for path in paths]
    parts = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100
    kept = 1
    while len({one[-kept:] for one in parts}) < len(set(parts)):
        kept += 1
    return [str(Path(*one[-kept:])) for one in parts]


def _shared(labels: list[str]) -> str:
    """The words that all start with, or else end with: int4 for int4-check and int4-bench."""
    words = [re.split(r"([-_./\\ ])", label) for label in labels]
    start = os.path.commonprefix(words)
    end = os.path.commonprefix([one[::-1] for one in words])[::-1]
    return "".join(start).strip("-_./\\ ") or "".join(end).strip("-_./\\ ") or " + ".join(labels)


def _kinds(results: Results) -> set[str]:
    about = results.edgewise
    parts = {"tasks": results.results, "check": about.check, "bench": about.bench}
    return {kind for kind, part in parts.items() if part}


def _fits(a: _File, b: _File) -> bool:
    ours, theirs = a.results.edgewise, b.results.edgewise
    sources = {one.reference_model.hash for one in (ours, theirs) if one.reference_model}
    same = ours.model.hash == theirs.model.hash and len(sources) < 2
    return same and not _kinds(a.results) & _kinds(b.results)


def _distance(a: _File, b: _File) -> tuple[int, bool]:
    unlike = _unlike(a.results.edgewise.model, b.results.edgewise.model)
    return len(unlike), a.folder != b.folder


def _unlike(a: Ran, b: Ran) -> list[str]:
    left, right = ({"version": one.version, "device": one.device, **one.settings} for one in (a, b))
    # A list of limits says how a command cut its work, and not how the model computes.
    return [
        f"{key}={value} and {right[key]}"
        for key, value in left.items()
        if right.get(key, value) != value and not isinstance(value, list)
    ]


def _joined(files: list[Results]) -> Results:
    first, *others = sorted(files, key=lambda one: (not one.results, not one.edgewise.check))
    about = msgspec.structs.replace(first.edgewise)
    for other in (one.edgewise for one in others):
        if other.check:
            about.check = other.check
        if other.bench:
            about.bench, about.bench_model = other.bench, other.model
        about.reference_model = about.reference_model or other.reference_model
        about.verdict = " ".join(filter(None, [other.verdict, about.verdict]))
        about.faults = list(dict.fromkeys([*about.faults, *other.faults]))
        about.checks = list(dict.fromkeys([*about.checks, *other.checks]))
        if unlike := _unlike(about.model, other.model):
            about.checks.append(f"Its files come from runs with {', '.join(unlike)}.")
    return msgspec.structs.replace(first, edgewise=about)
