"""`edgewise eval`."""

from pathlib import Path
from typing import Any

import click

from edgewise_core.cli.model import model_argument, settings_option
from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options


@click.command("eval", cls=EvaluationCommand)
@model_argument(required=False)
@evaluation_options(default_tasks="edgewise_quick")
@settings_option
def evaluate(model: str | None, settings: dict[str, Any], **values: Any) -> None:
    """Score MODEL on lm-eval tasks, on its own runtime.

    MODEL is an MNN folder, a .pte file, or a folder from xpu-convert or optimum-intel.
    """
    from edgewise_core.evaluation.api import backend_for
    from edgewise_core.evaluation.run import run

    if model is None:
        model, values["tasks"] = _model_among(list(values["tasks"]))
    options = Options.take(values)
    run(backend_for(model, settings, options), options)


def _model_among(words: list[str]) -> tuple[str, list[str]]:
    """-d takes every word up to the next option, so MODEL is the last of them that is a path."""
    paths = [w for w in words[1:] if Path(w).exists() and Path(w).suffix not in (".yaml", ".yml")]
    if len(words) < 2 or (not paths and "/" not in words[-1]):
        raise click.UsageError(
            "Name the model's file or folder first, and check its path: "
            "edgewise eval MODEL -d TASKS."
        )
    model = (paths or words)[-1]
    del words[len(words) - 1 - words[::-1].index(model)]
    return model, words
