"""An evaluation command as a function."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import click

from edgewise_core.backend import Backend
from edgewise_core.errors import UsageError
from edgewise_core.evaluation.options import Options
from edgewise_core.system.hub import no_telemetry

_COMMAND_ONLY = {"output", "report", "max_kl", "max_drop"}


def evaluate_as(
    command: click.Command, job: Callable[..., tuple[Backend, Options]], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The results that `command` would write. `job` takes its parsed options.

    `given` goes through the command's parser, so that both refuse the same values.
    """
    if unused := _COMMAND_ONLY & given.keys():
        raise UsageError(
            f"evaluate() writes and gates nothing. For {min(unused)}, run {command.name}."
        )
    if not given["tasks"]:  # the parser would take the default ones
        raise UsageError("Name at least one task, such as edgewise_quick.")
    no_telemetry()
    from edgewise_core.evaluation.run import evaluate

    known = {param.name: param for param in command.params}
    words = [word for name in given for word in _words(name, known.get(name), given[name])]
    try:
        backend, options = job(**command.make_context(command.name, words).params)
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None
    return evaluate(backend, options)


def _words(name: str, param: click.Parameter | None, value: Any) -> list[str]:
    if param is None:
        return [f"--{name}={value}"]  # the parser refuses it, and suggests the nearest
    flag = max(param.opts, key=len)
    if value is None or value is False:
        return param.secondary_opts[:1] if value is False else []
    if value is True:
        return [flag]
    if isinstance(value, Mapping):
        pairs = [f"{key}={json.dumps(item)}" for key, item in value.items()]
        value = pairs if param.multiple else json.dumps(dict(value))
    if not isinstance(value, list | tuple):
        value = [value]
    return [f"{flag}={one}" for one in (value if param.multiple else [",".join(map(str, value))])]
