"""The et-export command."""

import atexit
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import click

from edgewise_core.system.command import Command, notice
from edgewise_core.workers.process import native_output
from edgewise_quant.options import Effort, export_options


@click.command(cls=Command)
@click.argument("model")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="model.pte",
    show_default=True,
    help="The .pte file to write. The tokenizer goes beside it.",
)
@click.option(
    "--quantize",
    type=click.Choice(["8da4w", "8da8w", "none"], case_sensitive=False),
    default="8da4w",
    show_default=True,
    help="8-bit dynamic activations with 4-bit or 8-bit weights, or float32.",
)
@click.option("-G", "--group-size", type=int, help="Weights to a scale.  [default: 32]")
@click.option(
    "--quantize-embedding/--no-quantize-embedding",
    default=None,
    help="Store the embedding table in 8 bits.  [default: unless --quantize is none]",
)
@export_options
@click.option(
    "--max-length",
    type=click.IntRange(8),
    help="The context, in tokens.  [default: 2048, or the model's own if less]",
)
@click.option(
    "--max-call",
    type=click.IntRange(4),
    help="The most tokens in one call; fewer take less memory.  "
    "[default: the context less 1, or as many as have 512 MB of logits]",
)
@click.option(
    "--logits",
    type=click.Choice(["all", "last"], case_sensitive=False),
    default="all",
    show_default=True,
    help="For every token, which scores fastest, or for the last, which takes less memory.",
)
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@click.version_option(package_name="edgewise-et-eval")
def et_export(model: str, output: Path, force: bool, **options: Any) -> None:
    """Export MODEL, a Hugging Face id or folder, to an XNNPACK .pte file.

    It takes Llama, Mistral, SmolLM, Qwen2, Qwen3, Gemma 3, Phi-4-mini and Granite models, and
    with pictures LLaVA and SmolVLM. The file is run against MODEL, and kept only if it works.
    """
    if output.suffix.lower() != ".pte":
        raise click.UsageError(f"The output is {output}; give a name that ends in .pte.")
    if output.exists() and not force:
        raise click.UsageError(f"{output} exists. Give another name, or --force to replace it.")
    if options["quantize"] != "8da4w" and options["group_size"] is not None:
        raise click.UsageError(
            f"--group-size has no meaning with --quantize {options['quantize']}."
        )
    effort = Effort(*map(options.pop, ("effort", "max_mb", "calibration")))
    # The export libraries log hundreds of lines that are meant for their own developers.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    notice(f"Loading {model}")
    with native_output(2):
        import transformers

        from edgewise_et_eval.export.write import export
    transformers.logging.disable_progress_bar()

    export(model, output, effort=effort, notify=notice, **options)


def main() -> None:
    """Skips Python's teardown, in which the compilers that torch loads print pages about leaks."""
    status = 1

    @atexit.register  # first, so that it runs last
    def leave() -> None:
        sys.stderr.flush()
        os._exit(status)

    try:
        et_export()
    except SystemExit as end:
        status = int(end.code or 0)
        raise
