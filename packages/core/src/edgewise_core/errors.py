"""The errors that a command prints as one message. Each names its cause and its cure."""

import importlib.util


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


def require(*modules: str, package: str, extra: str) -> None:
    """Stop with the install command unless the top-level `modules` are installed."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise EdgewiseError(
            f"This needs {', '.join(missing)}. In the Edgewise checkout, run: "
            f'pip install "./packages/{package}[{extra}]"'
        )
