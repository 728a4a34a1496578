"""The mnn-export command."""

from typing import Any

import click

from edgewise_core.system.command import Command, notice, threads_option
from edgewise_quant.options import export_options


@click.command(cls=Command)
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--bits", type=click.Choice(["4", "8", "16"]), default="4", show_default=True)
@export_options
@threads_option
@click.version_option(package_name="edgewise-mnn-eval")
def mnn_export(model: str, output: str, bits: str, **options: Any) -> None:
    """Export MODEL, a Hugging Face id or folder, to MNN, and check the result against it."""
    from edgewise_mnn_eval.export.write import export

    notice(f"Exporting {model} at {bits} bits...")
    export(model, output, bits=int(bits), notify=notice, **options)
    notice(f"Wrote {output}")
