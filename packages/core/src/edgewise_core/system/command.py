"""The manners that all Edgewise commands share."""

import ast
import atexit
import contextlib
import gc
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO, TypeVar

import click

from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.system.hub import no_telemetry

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
threads_option = click.option(
    "--threads", type=click.IntRange(1, 1024), help="CPU threads.  [default: one for each core]"
)


class Command(click.Command):
    """Prints our errors and the system's as one message, and exits with their code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.setdefault("help_option_names", ["-h", "--help"])

    def invoke(self, ctx: click.Context) -> Any:
        no_telemetry()
        # Collecting among the objects of large libraries slows their import, and then the exit.
        gc.set_threshold(100_000)
        atexit.register(_skip_last_collection)
        if threading.current_thread() is threading.main_thread():
            # Unwind on `kill` too, so that partial output is removed.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (EdgewiseError, OSError) as error:
            try:
                click.ClickException(str(error)).show()
            except OSError:  # a closed pipe must not change the exit code
                discard(sys.stderr)
            ctx.exit(getattr(error, "exit_code", 1))


def _skip_last_collection() -> None:
    # Triton, which torch's CUDA build imports, reports each uncollected object as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


def discard(stream: TextIO) -> None:
    """After a failed write. What is left in the buffer would fail again at exit."""
    with contextlib.suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def stacked(options: Iterable[Callable[[F], F]]) -> Callable[[F], F]:
    """One decorator that adds all of click's `options`, in order."""
    in_order = list(options)

    def decorate(command: F) -> F:
        for add in reversed(in_order):
            command = add(command)
        return command

    return decorate


def pairs(given: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """KEY=VALUE,... or a JSON object. A value is JSON if it can be, and may then hold commas."""
    if not isinstance(given, str):
        return dict(given or {})
    try:
        if given.lstrip().startswith("{"):
            return dict(json.loads(given))
        before, *parts = re.split(r"(?:^|,)\s*([\w.-]+)\s*=", given.rstrip(", "))
        if before.strip():
            raise ValueError
    except (ValueError, RecursionError):
        raise UsageError("write KEY=VALUE, with commas between pairs, or a JSON object") from None
    return dict(zip(parts[::2], map(_value, parts[1::2]), strict=True))


def _value(text: str) -> Any:
    text = text.strip()
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    with contextlib.suppress(ValueError, SyntaxError, RecursionError):
        return ast.literal_eval(text)  # None, .5 and 'text', as lm-eval takes them
    return text


def pairs_option(*names: str, help: str) -> Callable[[F], F]:
    """A repeatable option that gives one dictionary."""

    def merge(_ctx: click.Context, _param: click.Parameter, texts: list[str]) -> dict[str, Any]:
        try:
            return {key: value for text in texts for key, value in pairs(text).items()}
        except UsageError as error:
            raise click.BadParameter(f"{error}.") from None

    return click.option(*names, multiple=True, metavar="KEY=VALUE", callback=merge, help=help)


def notice(message: str) -> None:
    click.echo(message, err=True)


def write(text: str) -> None:
    """Print a model's text at once. A pipe gets it as it is, and it cannot steer a terminal."""
    if sys.stdout.isatty():
        text = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
    # As bytes, or click would drop whatever looks like a colour code.
    click.echo(text.encode(), nl=False)


def labelled(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{name + ':':25}{value}" for name, value in rows)
