"""JSON Lines and CSV files as rows that print as they were written, each with its line.

The readers behind `datasets` turn 007 into 7 and "2024-01-02" into a timestamp, take a row's extra
cell for an index, and name no line.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from edgewise_core.errors import UsageError
from edgewise_core.system.text import decode, json_values

Columns = dict[str, list[Any]]
Row = tuple[str, dict[str, Any]]

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")


def read_rows(kind: str, files: Sequence[Path], separator: str | None) -> tuple[Columns, list[str]]:
    """The columns of the files of one split, and each row's place. A missing value is None."""
    rows: list[Row] = []
    for file in files:
        text, before = decode(file.read_bytes(), file), len(rows)
        rows += _csv_rows(text, file, separator) if kind == "csv" else _json_rows(text, file)
        if len(rows) == before:
            raise UsageError(f"{file} has no rows of data. Add some, or take it out of data_files.")
    names = dict.fromkeys(name for _, row in rows for name in row)
    settle = typed if kind == "csv" else _one_type
    columns = {name: settle([row.get(name) for _, row in rows]) for name in names}
    return columns, [place for place, _ in rows]


def _json_rows(text: str, file: Path) -> Iterator[Row]:
    for place, value in json_values(text, file):
        if not isinstance(value, dict):
            raise UsageError(f'{place}: A row must be a JSON object, such as {{"key": "text"}}.')
        yield place, value


def _csv_rows(text: str, file: Path, separator: str | None) -> Iterator[Row]:
    first = text.lstrip().partition("\n")[0]
    separator = separator or max(",;\t", key=first.count)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    header: list[str] = []
    while True:
        place = f"{file}, line {reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(
                f"{place}: The quotes of this row do not pair up ({error}). Put the whole cell in "
                "quotes, and double each quote inside it."
            ) from None
        if cells is None:
            return
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells:
            continue
        if not header:
            header = cells
            named = [name for name in header if name]
            if len(set(named)) < len(named):
                raise UsageError(f"{place}: The header names a column twice. Rename one of them.")
        elif len(cells) > len(header):
            raise UsageError(
                f"{place}: This row has {len(cells)} cells, but the header names only "
                f"{', '.join(map(repr, header))}. Start the file with its header, and put quotes "
                f"around a cell that holds {separator!r}."
            )
        elif [cell.lstrip("\ufeff") for cell in cells] == header:
            raise UsageError(f"{place}: This row repeats the header. Delete it.")
        else:
            row = dict.fromkeys(header) | dict(zip(header, cells, strict=False))
            yield place, {k: v if v and not v.isspace() else None for k, v in row.items() if k}


def typed(cells: list[str | None]) -> list[Any]:
    """A CSV column: truth values, or numbers if all of them print as written, or else text."""
    given = {cell for cell in cells if cell is not None}
    values: dict[Any, Any]
    if all(cell.lower() in ("true", "false") for cell in given):
        values = {cell: cell.lower() == "true" for cell in given}
    elif all(map(_WHOLE_NUMBER.fullmatch, given)):
        values = {cell: int(cell) for cell in given}
    elif all(_FRACTION.fullmatch(cell) and str(float(cell)) == cell for cell in given):
        values = {cell: float(cell) for cell in given}
    else:
        return cells
    return list(map(values.get, cells))


def _one_type(values: list[Any]) -> list[Any]:
    """Arrow needs one type in a column, and would print 3 beside 0.5 as 3.0: use text."""
    kinds = {type(x) for value in values for x in (value if type(value) is list else [value])}
    kinds.discard(type(None))
    if len(kinds) < 2 or kinds & {dict, list}:
        return values

    def text(value: Any) -> Any:
        return (
            list(map(text, value))
            if type(value) is list
            else value
            if value is None
            else str(value)
        )

    return list(map(text, values))
