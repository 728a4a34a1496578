"""`edgewise check`."""

from pathlib import Path
from typing import Any

import click

from edgewise_core.cli.model import model_argument, reference_option, settings_option
from edgewise_core.errors import EdgewiseError, QualityError
from edgewise_core.evaluation.options import on_option
from edgewise_core.system.command import FILE, Command, pairs_option, threads_option

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command(cls=Command)
@model_argument(required=True)
@reference_option("The model that it was exported from.  [default: the recorded one]")
@click.option(
    "--chats",
    type=FILE,
    help="Your own conversations (JSON Lines) or text, in place of the built-in ones.",
)
@click.option("--max-kl", type=float, metavar="X", help="Exit with 3 if mean KL is above this.")
@click.option("--explain", is_flag=True, help="Find each matrix's share of the KL.")
@click.option("-o", "--output", type=_OUTPUT, help="Write a results file.")
@click.option("--report", type=_OUTPUT, help="Write an HTML page.")
@settings_option
@pairs_option("--chat-template-args", help="For the chat template, such as enable_thinking=false.")
@threads_option
@on_option
@click.option("--fresh", is_flag=True, help="Take nothing from the journal.")
def check(output: Path | None, report: Path | None, **values: Any) -> None:
    """Say whether MODEL is as good as its source, why not, and what to do.

    MODEL is an MNN folder, a .pte file, or a folder from xpu-convert or optimum-intel. It is graded
    faithful, close, damaged or broken. A broken model exits with 3.
    """
    from edgewise_core.check import run
    from edgewise_core.evaluation.output import Output
    from edgewise_core.results import file, page, schema, terminal

    out, request = Output(), run.Request(**values)

    def notice(message: str) -> None:
        out.notice("\n".join(terminal.wrap(message, terminal.WIDTH)))

    results = run.check(request, notice, [*filter(None, [output, report])])
    if output:
        with out.writing(output):
            file.write(schema.as_json(results), output)
    if report:
        with out.writing(report):
            page.write({page.model_name(results.edgewise.model.path): results}, report)
    out.say(terminal.render(results))
    out.name_files()
    assert results.edgewise.check is not None
    if results.edgewise.check.passed:
        return out.finish([])
    try:
        out.finish([])
    except EdgewiseError as error:
        notice(str(error))
    raise SystemExit(QualityError.exit_code)
