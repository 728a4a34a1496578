"""`edgewise bench`."""

from pathlib import Path
from typing import Any

import click

from edgewise_core.cli.model import model_argument, settings_option
from edgewise_core.evaluation.options import on_option
from edgewise_core.system.command import Command


class _Numbers(click.ParamType[tuple[int, ...]]):
    name = "N,..."

    def __init__(self, most: int) -> None:
        self._one: Any = click.IntRange(1, most)

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[int, ...]:
        words = str(value).replace(",", " ").split() or [""]
        return tuple(self._one.convert(word, param, ctx) for word in words)


@click.command(cls=Command)
@model_argument(required=True)
@click.option(
    "--prompt-tokens",
    type=_Numbers(2**17),
    multiple=True,
    help="The prompts' lengths.  [default: 128,512,1024, as far as the context allows]",
)
@click.option(
    "--threads",
    type=_Numbers(1024),
    multiple=True,
    help="The numbers of CPU threads.  [default: 4, or one for each core if that is fewer]",
)
@click.option(
    "--new-tokens",
    type=click.IntRange(1, 2**17),
    help="How many to decode after the first.  [default: 32]",
)
@click.option(
    "--repeats",
    type=click.IntRange(3, 10_000),
    help="Timed runs of each row.  [default: 3, and up to 30 of short ones]",
)
@settings_option
@on_option
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a results file, for `edgewise compare`.",
)
def bench(
    model: str,
    settings: dict[str, Any],
    output: Path | None,
    prompt_tokens: tuple[tuple[int, ...], ...],
    threads: tuple[tuple[int, ...], ...],
    **values: Any,
) -> None:
    """Measure MODEL's speed and memory, as an app would get them.

    MODEL is an MNN folder, a .pte file, or a folder from xpu-convert or optimum-intel.
    """
    from edgewise_core.backend import Opening
    from edgewise_core.bench import run
    from edgewise_core.evaluation.output import Output
    from edgewise_core.evaluation.run import inputs_of
    from edgewise_core.results import file, schema, speeds
    from edgewise_core.runtimes import open_model

    out = Output()
    opening = Opening(settings=settings, scoring=False, share=False, notify=out.notice)
    backend = open_model(model, opening)
    if output:
        file.check_writable(output, inputs_of(backend))
    plan = run.Plan(prompt_tokens=sum(prompt_tokens, ()), threads=sum(threads, ()), **values)
    results = run.bench(backend, plan, out.notice)
    if output:
        with out.writing(output):
            file.write(schema.as_json(results), output)
    out.say(speeds.summary(results))
    out.name_files()
    out.finish([])
