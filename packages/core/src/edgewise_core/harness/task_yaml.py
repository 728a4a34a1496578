"""Reading a user's YAML, with the checks that must come before lm-eval loads it.

PyYAML's C loader ends the process on deep nesting, and keeps the last of two equal keys.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks._yaml_loader import load_yaml

from edgewise_core.errors import UsageError, reason
from edgewise_core.system.text import DEEPEST, read_text

MOST_MB = 1
MOST_VALUES = 100_000
"""With every alias written out, as it is in a results file."""
MOST_INCLUDES = 100


@dataclass
class _Open:
    """A list or a mapping whose end is still to come."""

    anchor: str | None
    start: int
    keys: set[str] | None
    children: int = 0


def read(path: Path) -> dict[str, Any]:
    try:
        included(path)
        config: dict[str, Any] = load_yaml(path, resolve_func=False)
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is not a valid task file: {reason(error)}.") from None
    return config


def included(path: Path) -> dict[Path, str]:
    """The checked text of the file, and of those that it includes."""
    texts: dict[Path, str] = {}
    waiting = [path]
    while waiting:
        if (file := waiting.pop().expanduser()).resolve() in texts:
            continue
        if len(texts) > MOST_INCLUDES:
            raise UsageError(f"{path} includes over {MOST_INCLUDES} files. Join some.")
        texts[file.resolve()] = text = read_text(file, MOST_MB, "Move its data to data_files.")
        _check(text, file)
        config = yaml.load(text, yaml.BaseLoader)
        if not isinstance(config, dict):
            raise UsageError(f"{file} has no keys. Give it lines such as `task: my_task`.")
        names = config.get("include", [])
        names = names if isinstance(names, list) else [names]
        if not all(name and isinstance(name, str) for name in names):
            raise UsageError(f"{file}: include must name a file, or list some.")
        waiting += [file.resolve().parent / name for name in names]
    return texts


def _check(text: str, file: Path) -> None:
    stack: list[_Open] = []
    sizes: dict[str | None, int] = {}
    values = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            place = f"{file}, line {event.start_mark.line + 1}"
            if isinstance(event, yaml.CollectionEndEvent):
                ended = stack.pop()
                sizes[ended.anchor] = values - ended.start
            if not isinstance(event, yaml.NodeEvent):
                continue
            if stack:
                _add_child(stack[-1], event, place)
            if isinstance(event, yaml.CollectionStartEvent):
                is_mapping = isinstance(event, yaml.MappingStartEvent)
                stack.append(_Open(event.anchor, values, set() if is_mapping else None))
                sizes[event.anchor] = MOST_VALUES  # an alias inside its own anchor has no end
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(stack) > DEEPEST:
                raise UsageError(f"{place}: This is nested too deeply; the limit is {DEEPEST}.")
            if values > MOST_VALUES:
                raise UsageError(
                    f"{place}: The file has over {MOST_VALUES:,} values, with its aliases written "
                    "out. Move its data to data_files."
                )
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(error, text, file) from None


def _add_child(parent: _Open, event: Any, place: str) -> None:
    parent.children += 1
    if parent.keys is not None and parent.children % 2 and isinstance(event, yaml.ScalarEvent):
        if event.value in parent.keys and event.value != "<<":
            raise UsageError(f"{place}: The key {event.value!r} is given twice. Keep one.")
        parent.keys.add(event.value)


def _not_yaml(error: Any, text: str, file: Path) -> UsageError:
    lines, at = text.split("\n"), error.problem_mark.line
    near = "".join(lines[max(0, at - 1) : at + 1])
    cure = "Check the indents, and put quotes around a text that has a colon or starts with {."
    if "\t" in near or "\xa0" in near:
        cure = "Put plain spaces in place of tabs and no-break spaces."
    return UsageError(f"{file}, line {at + 1}: This is not valid YAML ({error.problem}). {cure}")
