"""Finding tasks by name. lm-eval parses all of its 14,000 files for that; we parse the few that
are asked for."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks._index import TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from edgewise_core.errors import Notify, UsageError
from edgewise_core.harness import task_yaml

_STOCK = Path(lm_eval.tasks.__file__).parent
_OURS = Path(__file__).parent / "quick"
_NAME = re.compile(rb"""^["']?(?:task|group)["']?:[ \t]*["']?([^\r\n"'#]*[^\s"'#])""", re.M)
_FUNCTION = re.compile(r"""!function\s+["']?([^\s"',\]}]+)""")


class Catalogue(dict[str, Any]):
    """The index that lm-eval's task factory reads, filled as names are looked up."""

    def __init__(self, include_paths: Sequence[Path], notify: Notify) -> None:
        super().__init__(TaskIndex.build([_OURS]))
        found = []
        for folder in include_paths:
            # As in lm-eval, the first file of a folder wins, and so does the last folder.
            index: dict[str, Any] = {}
            for path in sorted(folder.rglob("*.yaml"), key=Path.as_posix):
                try:
                    if ".ipynb_checkpoints" not in path.parts:
                        found.append((path, _add(path, index)))
                except UsageError as error:  # lm-eval passes over such a file in silence
                    notify(f"Skipped: {error}")
            self.update(index)
        for path, name in found:
            used = self.get(name) if name else None
            if used and used.yaml_path and not used.yaml_path.samefile(path):
                notify(f"Skipped: {path}, because {used.yaml_path} defines {name} too.")
        self._added: dict[str, Path] = {}

    def __contains__(self, name: object) -> bool:
        if not super().__contains__(name) and (entry := self._find(str(name))) is not None:
            self[str(name)] = entry
        return super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[name]

    def add_file(self, path: Path) -> str:
        """Index one file, and return its name. lm-eval 0.4.13 cannot load a group by its path."""
        index: dict[str, Any] = {}
        if (name := _add(path.resolve(), index)) is None:
            raise UsageError(f"{path} defines no task. Give it a line such as `task: my_task`.")
        if not self._added.setdefault(name, path).samefile(path):
            raise UsageError(f"{self._added[name]} and {path} both define {name}. Rename one.")
        self[name] = index[name]
        return name

    def names(self) -> list[str]:
        """Every task and group; not the tags."""
        return sorted({*self, *self._declared})

    @functools.cached_property
    def _texts(self) -> dict[str, bytes]:
        texts = {}
        for folder, _, names in os.walk(_STOCK):
            for name in names:
                if "yaml" in name or "." not in name:  # templates have all kinds of names
                    with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                        texts[f"{folder}/{name}"] = file.read()
        return dict(sorted(texts.items()))

    @functools.cached_property
    def _declared(self) -> dict[str, list[str]]:
        declared: dict[str, list[str]] = {}
        for path, text in self._texts.items():
            for name in _NAME.findall(text) if path.endswith(".yaml") else ():
                declared.setdefault(name.decode(), []).append(path)
        return declared

    def _find(self, name: str) -> Any:
        index: dict[str, Any] = {}
        for path in map(Path, self._declared.get(name, ())):
            TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, index)
            if name in index:
                return index[name]
        # A tag can come from a template, so its tasks are anywhere below a file that names it.
        word = re.compile(rb"(?<![\w-])%s(?![\w-])" % re.escape(needle := name.encode()))
        hits = [path for path, text in self._texts.items() if needle in text and word.search(text)]
        entries = [
            entry
            for folder in sorted({Path(path).relative_to(_STOCK).parts[0] for path in hits})
            if (entry := _index_of(folder).get(name))
        ]
        for entry in entries[1:]:
            entries[0].tags |= entry.tags
        return next(iter(entries), None)


def _add(path: Path, index: dict[str, Any]) -> str | None:
    """Index a user's file, and return its name. One that others only include has none."""
    config = task_yaml.read(path)
    name = config.get("group" if "group" in config and "class" not in config else "task")
    tags = config.get("tag") or []
    if not isinstance(name, str):
        return None
    if not all(isinstance(tag, str) for tag in (tags if isinstance(tags, list) else [tags])):
        raise UsageError(f"{path}: tag is {tags!r:.80}. Give a name, or a list of names.")
    TaskIndex.process_cfg(config, path, index)
    return name


@functools.cache
def _index_of(folder: str) -> dict[str, Any]:
    index: dict[str, Any] = TaskIndex.build([_STOCK / folder])
    return index


def is_users(task_file: Path) -> bool:
    return not any(task_file.resolve().is_relative_to(root.resolve()) for root in (_STOCK, _OURS))


def files_of(task_file: Path) -> list[Path]:
    """The file, those that it includes, and the modules of their !function values."""
    files = []
    for file, text in task_yaml.included(task_file).items():
        modules = (name.rpartition(".")[0].replace(".", "/") for name in _FUNCTION.findall(text))
        files += [file, *(path for m in modules if (path := file.parent / f"{m}.py").is_file())]
    return files
