"""The errors that a command prints as one message. Each names its cause and its cure."""

import importlib.util
import re
import shlex
import sys
from collections.abc import Callable

Notify = Callable[[str], None]
"""Tells the user something that is no error. `system.command.notice` is the commands' own."""


def silent(message: str) -> None:
    """The `Notify` of those who do not want to know."""


def log(message: str) -> None:
    """The `Notify` of the Python interfaces."""
    import logging

    logging.getLogger("edgewise").warning(message)


class EdgewiseError(Exception):
    """The job could not be done."""

    exit_code = 1


class UsageError(EdgewiseError, ValueError):
    """An option or argument is wrong."""

    exit_code = 2


class ModelError(EdgewiseError):
    """A model's files are damaged, do not fit each other, or give output that cannot be right."""


class QualityError(EdgewiseError):
    """The job was done, and the model broke a bound that the user set."""

    exit_code = 3


def reason(error: BaseException) -> str:
    """A library's exception as a short clause for one of our messages."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 400 else f"{text[:260]} ... {text[-135:]}"


def require(*modules: str, package: str, extra: str) -> None:
    """Stop with the install command unless the top-level `modules` are installed."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise EdgewiseError(
            f"This needs {', '.join(missing)}, from edgewise-{package}[{extra}]. "
            f"Run: {install_command(package, extra)}"
        )


def install_command(package: str, extra: str | None = None) -> str:
    """It names an extra's own requirements, since the user may have a wheel and no checkout."""
    if extra is None:
        return f"pip install ./packages/{package} (in a checkout of Edgewise)"
    from importlib import metadata

    for installed in metadata.distributions(name=f"edgewise-{package}"):
        pattern = re.compile(rf"""(.+?) *; *extra == ["']{extra}["']""")
        if needs := [m[1] for line in installed.requires or () if (m := pattern.fullmatch(line))]:
            by_uv = (installed.read_text("INSTALLER") or "").strip() == "uv"  # which brings no pip
            uv = ["uv", "pip", "install", "--python", sys.executable]
            return shlex.join(
                [*(uv if by_uv else [sys.executable, "-m", "pip", "install"]), *needs]
            )
    return f'pip install "./packages/{package}[{extra}]"'
