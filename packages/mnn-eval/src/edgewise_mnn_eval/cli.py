"""The mnn-eval command, and the same as a function."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options

if TYPE_CHECKING:
    from edgewise_core.backend import Backend


def _settings(_ctx: click.Context, _param: click.Parameter, pairs: list[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, as in precision=high.")
        try:
            settings[key.strip()] = json.loads(text)
        except ValueError:
            settings[key.strip()] = text.strip()
    return settings


@click.command(cls=EvaluationCommand)
@click.option(
    "-m",
    "--model",
    "path",
    required=True,
    metavar="PATH",
    help="The model's config.json, its folder, or its llm.mnn.",
)
@click.option(
    "--exact",
    is_flag=True,
    help="Run with memory=normal: measure the weights alone, without int8 activations.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_settings,
    help="Override an MNN setting, such as precision=high. Repeatable.",
)
@evaluation_options(default_tasks="arc_challenge,ceval-valid")
@click.version_option(package_name="edgewise-mnn-eval")
def mnn_eval(**values: Any) -> None:
    """Score an MNN language model on lm-eval tasks, with the arithmetic that it ships with."""
    from edgewise_core.evaluation.run import run

    run(*_job(**values), piped=lambda done: json.dumps({"results": done["results"]}, indent=4))


def evaluate(
    path: str | os.PathLike[str], tasks: str | Sequence[str], **options: Any
) -> dict[str, Any]:
    """The results that mnn-eval would write, given options such as `limit=100` or `exact=True`."""
    from edgewise_core.evaluation.api import evaluate_as

    return evaluate_as(mnn_eval, _job, {"path": path, "tasks": tasks, **options})


def _job(
    path: str, exact: bool, settings: dict[str, Any], **shared: Any
) -> tuple["Backend", Options]:
    from edgewise_mnn_eval.backend import MnnBackend

    options = Options(**shared)
    return MnnBackend(path, exact=exact, settings=settings, share=options.share), options
