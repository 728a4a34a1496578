"""An evaluation as a function."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click

from edgewise_core.backend import Backend, Opening
from edgewise_core.errors import UsageError, require
from edgewise_core.evaluation.options import DATA_DIR, Options
from edgewise_core.runtimes import open_model
from edgewise_core.system.command import notice, pairs

_COMMAND_ONLY = {"output", "report", "max_kl", "max_drop"}


def evaluate(
    path: str | os.PathLike[str],
    tasks: str | Sequence[str],
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The results that `edgewise eval` would write. `settings` is its --set."""
    given = {"tasks": tasks, **options}
    checked = _take_options(given, own=["settings"])
    return _evaluate(backend_for(path, pairs(settings), checked), checked)


def backend_for(
    path: str | os.PathLike[str], settings: Mapping[str, Any], options: Options
) -> Backend:
    require("lm_eval", package="core", extra="eval")
    opening = Opening(
        settings=settings,
        share=options.share,
        max_length=options.max_length,
        reference=options.reference or None,
        notify=notice,
    )
    return open_model(path, opening)


def evaluate_as(
    command: click.Command, backend: Callable[..., Backend], given: Mapping[str, Any]
) -> dict[str, Any]:
    """`evaluate`, with the options of a runtime's own `command`, which go to `backend`."""
    given = dict(given)
    own = {p.name: p for p in command.params if p.name and p.expose_value}
    own = {name: p for name, p in own.items() if name not in Options.__dataclass_fields__}
    options = _take_options(given, own)
    context = command.make_context(command.name, [], resilient_parsing=True)
    try:
        for name, value in given.items():
            if own[name].multiple:
                context.params[name] = pairs(value)
            elif value is not None:
                context.params[name] = own[name].type_cast_value(context, value)
        return _evaluate(backend(options, **{name: context.params[name] for name in own}), options)
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None


def _take_options(given: dict[str, Any], own: Iterable[str]) -> Options:
    if unused := _COMMAND_ONLY & given.keys():
        raise UsageError(
            f"evaluate() writes and gates nothing. For {min(unused)}, run the command."
        )
    known = {*Options.__dataclass_fields__, *own} - _COMMAND_ONLY
    if unknown := given.keys() - known:
        nearest = difflib.get_close_matches(min(unknown), known, 1) or sorted(known)
        raise UsageError(f"There is no option {min(unknown)}. Did you mean {', '.join(nearest)}?")
    given["tasks"] = given["tasks"] or ()
    given["data_dir"] = given.get("data_dir") or os.environ.get(DATA_DIR) or None
    return Options.take(given)


def _evaluate(backend: Backend, options: Options) -> dict[str, Any]:
    from edgewise_core.evaluation.run import evaluate

    return evaluate(backend, options)
