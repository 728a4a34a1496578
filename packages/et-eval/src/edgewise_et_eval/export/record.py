"""The note beside an exported file that says which model it came from.

It is not inside the .pte, since that is shipped and the source may be a private path.
"""

import json
from pathlib import Path
from typing import Any

from edgewise_core.system.files import content_hash, read_json_object, staged

FORMAT = 1


def record_path(pte: Path) -> Path:
    return pte.with_suffix(".export.json")


def write_record(pte: Path, **fields: Any) -> None:
    record = {"format": FORMAT, "hash": content_hash([pte]), **fields}
    with staged(record_path(pte)) as path:
        path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def recorded_source(pte: Path) -> str | None:
    """None too when another file has taken the place of the one that was recorded."""
    if not record_path(pte).is_file():
        return None
    record = read_json_object(record_path(pte))
    return record.get("source") if record.get("hash") == content_hash([pte]) else None
