"""The note that an exporter leaves with a model: what it came from, and how it was made.

Format 2 added `source_revision` and `source_hash`. All other keys are the exporter's own.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from edgewise_core.errors import ModelError
from edgewise_core.system.files import content_hash, read_json_object, staged

FORMAT = 2
RECORD = "edgewise.json"
_SOURCE_KEYS = ("source", "source_revision", "source_hash")


class SourceName(str):
    """A Hub id with its commit, or a folder with the hash of its files. It is a string, so that
    `Backend.source` can be either this or a bare name."""

    revision: str | None
    hash: str | None

    def __new__(cls, name: str, revision: str | None = None, hash: str | None = None) -> Self:
        self = super().__new__(cls, name)
        self.revision, self.hash = revision, hash
        return self


def record_path(model: Path) -> Path:
    """In a model that is a folder, or beside one that is a file."""
    return model / RECORD if model.is_dir() else model.with_suffix(".export.json")


@dataclass(frozen=True)
class Record:
    source: SourceName | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The exporter's own JSON values, such as bits or a recipe. It checks their types itself."""

    @classmethod
    def read(cls, model: Path) -> "Record":
        """Empty if there is none, or if another file has taken the place of the recorded one."""
        if not (path := record_path(model)).is_file():
            return cls()
        fields = read_json_object(path)
        if (version := fields.pop("format", 1)) not in (1, FORMAT):
            raise ModelError(
                f"{path} has format {version!r}, and this version reads formats 1 to {FORMAT}. "
                "Upgrade Edgewise, or export the model again."
            )
        for key in _SOURCE_KEYS:
            if not isinstance(fields.get(key), str | None):
                raise ModelError(f"In {path}, {key} must be text. Export the model again.")
        name, revision, digest = (fields.pop(key, None) for key in _SOURCE_KEYS)
        if not model.is_dir() and fields.pop("hash", None) != content_hash([model]):
            return cls()
        return cls(SourceName(name, revision, digest) if name else None, fields)

    def write(self, model: Path) -> None:
        """`model` is the finished file, or the folder, which may still be staged."""
        ours: dict[str, Any] = {"format": FORMAT}
        if not model.is_dir():
            ours["hash"] = content_hash([model])
        if source := self.source:
            values = (source, source.revision, source.hash)
            ours |= {key: value for key, value in zip(_SOURCE_KEYS, values, strict=True) if value}
        with staged(record_path(model)) as path:
            path.write_text(json.dumps(dict(**ours, **self.fields), indent=2) + "\n", "utf-8")
