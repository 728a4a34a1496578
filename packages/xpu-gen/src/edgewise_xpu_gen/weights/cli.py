"""The xpu-convert command."""

from typing import Any

import click

from edgewise_core.system.command import Command, notice, threads_option
from edgewise_quant.options import export_options


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--bits", type=click.Choice(["4", "8", "32"]), default="4", help="32 is unquantised.")
@export_options
@threads_option
@click.version_option(package_name="edgewise-xpu-gen")
def xpu_convert(model: str, output: str, bits: str, **options: Any) -> None:
    """Quantise MODEL, a Hugging Face folder or Hub id, into a folder that xpu-gen loads quickly."""
    from edgewise_xpu_gen import convert

    convert(model, output, bits=int(bits), notify=notice, **options)
    notice(f"Wrote {output} at {bits} bits.")
