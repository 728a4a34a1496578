"""`edgewise compare`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edgewise_core.system.command import FILE, Command, F


def _bound(flag: str, text: str, below: float = float("inf")) -> Callable[[F], F]:
    def check(_ctx: click.Context, _param: click.Parameter, value: float | None) -> float | None:
        if value is not None and not 0 <= value < below:  # NaN would pass every model
            share = ", and below 1: 0.1 is 10%" * (below == 1)
            raise click.BadParameter(f"give a number, 0 or more{share}.")
        return value

    return click.option(flag, type=float, metavar="X", callback=check, help=text)


@click.command(cls=Command)
@click.argument("files", nargs=-1, required=True, type=FILE)
@_bound("--max-drop", "Exit 3 if a score drops by more.")
@_bound("--max-kl-rise", "Exit 3 if mean KL rises by more nats.")
@_bound("--max-slowdown", "Exit 3 if a rate falls by a larger share; 0.1 is 10%.", below=1)
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), help="Write an HTML page too."
)
def compare(files: tuple[Path, ...], report: Path | None, **bounds: Any) -> None:
    """Set results FILES of eval, check and bench side by side.

    Files of the same model are joined. Differences are from the first, and a bound is broken only
    by a difference that is beyond the noise. A bound that cannot be judged fails.
    """
    from edgewise_core.evaluation.output import Output
    from edgewise_core.results import compare, gate, page

    if report:
        page.check_ready(report, files)
    runs, out = compare.load(files), Output()
    outcome = gate.judge(runs, gate.Bounds(**bounds))
    out.say(compare.summary(runs))
    for text in outcome.excused:
        out.say(f"\nWithin the noise, so it passes: {text}. More data would settle it.")
    if not outcome.broken and any(bound is not None for bound in bounds.values()):
        out.say("\nThe gate is passed.")
    if report:
        with out.writing(report):
            page.write(runs, report)
    out.name_files()
    out.finish(outcome.broken)
