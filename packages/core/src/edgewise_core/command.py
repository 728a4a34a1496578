"""The manners that all Edgewise commands share."""

import atexit
import gc
import signal
import sys
import threading
from typing import Any

import click

from edgewise_core.errors import EdgewiseError
from edgewise_core.hub import no_telemetry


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


def notice(message: str) -> None:
    click.echo(message, err=True)
