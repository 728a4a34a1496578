"""The manners that all Edgewise commands share."""

import atexit
import gc
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from edgewise_core.errors import EdgewiseError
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
        atexit.register(gc.freeze)
        if threading.current_thread() is threading.main_thread():
            # Unwind on `kill` too, so that partial output is removed.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (EdgewiseError, OSError) as error:
            failure = click.ClickException(str(error))
            failure.exit_code = getattr(error, "exit_code", 1)  # type: ignore[misc]
            raise failure from error


def stacked(options: Iterable[Callable[[F], F]]) -> Callable[[F], F]:
    """One decorator that adds all of click's `options`, in order."""
    in_order = list(options)

    def decorate(command: F) -> F:
        for add in reversed(in_order):
            command = add(command)
        return command

    return decorate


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
