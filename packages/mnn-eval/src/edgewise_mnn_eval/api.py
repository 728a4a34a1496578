"""The command as a function."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import click

from edgewise_core.errors import UsageError
from edgewise_core.evaluation import run
from edgewise_core.evaluation.options import Options
from edgewise_core.hub import no_telemetry
from edgewise_mnn_eval.backend import MnnBackend
from edgewise_mnn_eval.cli import mnn_eval

_COMMAND_ONLY = {"output", "report", "max_kl", "max_drop"}


def evaluate(
    path: str | os.PathLike[str],
    tasks: str | Sequence[str],
    *,
    exact: bool = False,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What mnn-eval would write to its results file.

    `settings` is --set, and `options` are the shared ones, such as `limit=100`, `share=False` or
    `reference=True`.
    """
    if unused := _COMMAND_ONLY & options.keys():
        raise UsageError(f"evaluate() writes and gates nothing. For {min(unused)}, run mnn-eval.")
    # Through the command's parser, so that both refuse the same values.
    given = {"model": path, "tasks": tasks, **options}
    words = [word for name, value in given.items() for word in _words(name, value)]
    try:
        parsed = mnn_eval.make_context("mnn-eval", words).params
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None
    shared = Options(**{k: v for k, v in parsed.items() if k not in ("path", "exact", "settings")})
    no_telemetry()
    backend = MnnBackend(path, exact=exact, settings=settings, share=shared.share)
    return run.evaluate(backend, shared)


def _words(name: str, value: Any) -> list[str]:
    if value is None or value is False:
        return ["--no-share"] if (name, value) == ("share", False) else []
    if value is True:
        return [f"--{name}"]
    if isinstance(value, Mapping):
        value = json.dumps(dict(value))
    elif isinstance(value, list | tuple):
        if name == "include_path":
            return [f"--{name}={folder}" for folder in value]
        value = ",".join(map(str, value))
    return [f"--{name}={value}"]
