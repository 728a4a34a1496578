"""The mnn-eval and mnn-export commands."""

import json
from typing import Any

import click

from edgewise_core.command import Command, notice
from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options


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
def mnn_eval(path: str, exact: bool, settings: dict[str, Any], **shared: Any) -> None:
    """Score an MNN language model on lm-eval tasks, with the arithmetic that it ships with."""
    from edgewise_core.evaluation.run import run
    from edgewise_mnn_eval.backend import MnnBackend

    options = Options(**shared)
    backend = MnnBackend(path, exact=exact, settings=settings, share=options.share)
    run(backend, options, piped=lambda done: json.dumps({"results": done["results"]}, indent=4))


@click.command(cls=Command)
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--bits", type=click.Choice(["4", "8", "16"]), default="4", show_default=True)
@click.version_option(package_name="edgewise-mnn-eval")
def mnn_export(model: str, output: str, bits: str) -> None:
    """Export MODEL, a Hugging Face id or folder, to MNN."""
    from edgewise_mnn_eval.export import export

    notice(f"Exporting {model} at {bits} bits...")
    export(model, output, bits=int(bits))
    notice(f"Wrote {output}")
