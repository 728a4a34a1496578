"""`edgewise`, with `cache`."""

import shutil

import click

from edgewise_core.cli.bench import bench
from edgewise_core.cli.check import check
from edgewise_core.cli.compare import compare
from edgewise_core.cli.evaluate import evaluate
from edgewise_core.cli.generate import generate
from edgewise_core.system.command import Command
from edgewise_core.system.files import cache_folder


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="edgewise-core")
def edgewise() -> None:
    """Run, score and compare the language model that you will ship, on its own runtime."""


edgewise.add_command(check)
edgewise.add_command(evaluate)
edgewise.add_command(generate)
edgewise.add_command(bench)
edgewise.add_command(compare)


@edgewise.command(cls=Command)
@click.option("--clear", is_flag=True, help="Delete them. All of it can be made again.")
def cache(clear: bool) -> None:
    """Show the size of each cache: the journal, converted models, and so on."""
    root = cache_folder("")
    folders = sorted(root.glob("*/"))
    for folder in folders:
        size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
        if clear:
            shutil.rmtree(folder)
        click.echo(f"{'Deleted ' * clear}{size / 2**20:9.1f} MB  {folder}")
    if not folders:
        click.echo(f"Nothing is cached in {root}")
