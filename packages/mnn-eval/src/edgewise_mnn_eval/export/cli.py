"""The mnn-export command."""

import click

from edgewise_core.system.command import Command, notice


@click.command(cls=Command)
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--bits", type=click.Choice(["4", "8", "16"]), default="4", show_default=True)
@click.version_option(package_name="edgewise-mnn-eval")
def mnn_export(model: str, output: str, bits: str) -> None:
    """Export MODEL, a Hugging Face id or folder, to MNN."""
    from edgewise_mnn_eval.export.write import export

    notice(f"Exporting {model} at {bits} bits...")
    export(model, output, bits=int(bits), notify=notice)
    notice(f"Wrote {output}")
