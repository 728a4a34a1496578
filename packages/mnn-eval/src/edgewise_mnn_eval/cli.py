"""The mnn-eval command, and the same as a function."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options
from edgewise_core.system.command import pairs_option

if TYPE_CHECKING:
    from edgewise_core.backend import Backend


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
@pairs_option("--set", "settings", help="Override an MNN setting, such as precision=high.")
@evaluation_options(default_tasks="arc_challenge,ceval-valid")
@click.version_option(package_name="edgewise-mnn-eval")
def mnn_eval(**values: Any) -> None:
    """Score an MNN language model on lm-eval tasks, with the arithmetic that it ships with."""
    from edgewise_core.evaluation.run import run

    options = Options.take(values)
    run(_backend(options, **values), options, piped=_piped)


def _piped(done: dict[str, Any]) -> str:
    return json.dumps({"results": done["results"]}, indent=4)


def evaluate(
    path: str | os.PathLike[str], tasks: str | Sequence[str], **options: Any
) -> dict[str, Any]:
    """The results that mnn-eval would write, given options such as `limit=100` or `exact=True`."""
    from edgewise_core.evaluation.api import evaluate_as

    return evaluate_as(mnn_eval, _backend, {"path": path, "tasks": tasks, **options})


def _backend(options: Options, path: str, exact: bool, settings: dict[str, Any]) -> "Backend":
    from edgewise_mnn_eval.backend import MnnBackend

    return MnnBackend(path, exact=exact, settings=settings, share=options.share)
