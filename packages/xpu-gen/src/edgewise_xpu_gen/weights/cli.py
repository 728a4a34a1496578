"""The xpu-convert command."""

import click

from edgewise_core.system.command import Command, notice, threads_option


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--bits", type=click.Choice(["4", "8", "32"]), default="4")
@threads_option
@click.version_option(package_name="edgewise-xpu-gen")
def xpu_convert(model: str, output: str, bits: str, threads: int | None) -> None:
    """Quantise MODEL, a Hugging Face folder or Hub id, into a folder that xpu-gen loads quickly."""
    from edgewise_xpu_gen import convert
    from edgewise_xpu_gen.native.processor import vector_path

    folder = convert(model, output, bits=int(bits), threads=threads, notify=notice)
    if vector_path():
        from edgewise_xpu_gen.native.runner import compile_kernels

        compile_kernels(notice)  # now, so that the first xpu-gen starts as fast as the later ones
    size = sum(file.stat().st_size for file in folder.iterdir())
    notice(f"Wrote {output}: {size / 2**20:.0f} MB at {bits} bits.")
