"""The end of a command: each thing is delivered even if the one before could not be."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from edgewise_core.errors import EdgewiseError, QualityError, reason
from edgewise_core.system.command import discard


class Output:
    def __init__(self) -> None:
        self._failures: list[str] = []
        self._written: list[str] = []

    def say(self, text: str, *, err: bool = False) -> None:
        try:
            # Tasks can hold halves of characters, which no terminal takes.
            click.echo(text.encode(errors="replace").decode(), err=err)
        except OSError as error:
            discard(sys.stderr if err else sys.stdout)
            if not err and not isinstance(error, BrokenPipeError):
                self._failures.append(f"Cannot write to standard output: {error.strerror}.")

    def notice(self, text: str) -> None:
        self.say(text, err=True)

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        try:
            yield
            self._written.append(str(path))
        except OSError as error:
            self._failures.append(
                f"Cannot write {path}: {error.strerror}. Make room and run again: finished work "
                "is in the journal, as far as that could be written."
            )
        except Exception as error:  # a chart that cannot be drawn must not cost the verdict
            self._failures.append(f"Cannot write {path}: {type(error).__name__}: {reason(error)}.")

    def name_files(self) -> None:
        if self._written:
            self.notice(f"Wrote {' and '.join(self._written)}")

    def finish(self, broken: Sequence[str]) -> None:
        """Raise for broken bounds, or else for what could not be written."""
        if broken:
            for failure in self._failures:
                self.notice(failure)
            more = f"; and {len(broken) - 8} more" * (len(broken) > 8)
            raise QualityError(f"The model fails the gate: {'; '.join(broken[:8])}{more}.")
        if self._failures:
            raise EdgewiseError(" ".join(self._failures))
