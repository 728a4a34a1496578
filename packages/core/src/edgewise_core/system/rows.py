"""JSON Lines and CSV files as rows that print as they were written, each with its line.

The readers behind `datasets` turn 007 into 7 and "2024-01-02" into a timestamp, take a row's extra
cell for an index, and name no line.
"""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from edgewise_core.errors import UsageError, reason
from edgewise_core.system.text import decode, json_values, read_stream, read_text

Columns = dict[str, list[Any]]
Row = tuple[str, dict[str, Any]]
"""Its place, for messages, and its values by name."""

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
_UNPACK: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MOST_MB = 256
"""Of a file's text. Its rows take several times as much memory."""
MOST_COLUMNS = 1000
# The header is looked for in this many rows.
_HEAD = 30


def read_rows(
    kind: str,
    files: Sequence[Path],
    separator: str | None = None,
    names: Collection[str] = (),
    field: str | None = None,
) -> tuple[Columns, list[str]]:
    """The columns of "csv" or "json" files, and each row's place. A missing value is None."""
    rows: list[Row] = []
    for file in files:
        text, before = _read(file), len(rows)
        if kind == "csv":
            rows += csv_rows(text, file, names, separator)
        else:
            rows += json_rows(text, file, names, field)
        if len(rows) == before:
            raise UsageError(f"{file} has no rows of data. Add some, or take it out of data_files.")
    found: dict[str, Any] = {}
    for place, row in rows:
        found |= row
        _check_width(found, place)
    settle = typed if kind == "csv" else _one_type
    columns = {name: settle([row.get(name) for _, row in rows]) for name in found}
    return columns, [place for place, _ in rows]


def _check_width(columns: Collection[str], place: str) -> None:
    if len(columns) > MOST_COLUMNS:
        raise UsageError(f"{place}: There are over {MOST_COLUMNS:,} columns. Keep those in use.")


def _read(file: Path) -> str:
    cure = "Give a part of it, or save it as Parquet and set `dataset_path: parquet`."
    try:
        if file.suffix.lower() not in _UNPACK:
            return read_text(file, MOST_MB, cure)
        with _UNPACK[file.suffix.lower()](file) as stream:
            return decode(read_stream(stream, f"Unpacked, {file}", MOST_MB, cure), file)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UsageError(f"Cannot read {file}: {reason(error)}. Check the file.") from error


def _plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold()


def respelt(given: Iterable[str], names: Collection[str], place: str) -> list[str]:
    """`given`, with the spelling of `names` where only case, spaces, "_" or "-" differ."""
    keys = list(given)
    for name in names:
        if name not in keys:
            alike = [key for key in keys if key not in names and _plain(key) == _plain(name)]
            if len(alike) > 1:
                raise UsageError(f"{place}: Each of {alike} could be {name!r}. Rename one.")
            keys = [name if key in alike else key for key in keys]
    return keys


def json_rows(
    text: str, file: object, names: Collection[str] = (), field: str | None = None
) -> Iterator[Row]:
    """The objects of JSON Lines or of a list, which may stand under the key `field`."""
    values = json_values(text, file)
    for place, value in _under(field, values) if field else values:
        if not isinstance(value, dict):
            raise UsageError(f'{place}: A row must be a JSON object, such as {{"key": "text"}}.')
        yield place, dict(zip(respelt(value, names, place), value.values(), strict=True))


def _under(field: str, values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for place, value in values:
        items = value.get(field) if isinstance(value, dict) else None
        if isinstance(items, dict) and all(isinstance(one, list) for one in items.values()):
            rows = itertools.zip_longest(*items.values())
            items = [dict(zip(items, row, strict=True)) for row in rows]
        if not isinstance(items, list):
            raise UsageError(f"{place}: There is no list under {field!r}. Correct `field`.")
        yield from ((f"{place}, item {n}", item) for n, item in enumerate(items, 1))


def csv_rows(
    text: str, file: object, names: Collection[str] = (), separator: str | None = None
) -> Iterator[Row]:
    """The rows below the header, as text or None. `names` are the columns that the caller wants:
    they tell the header from a title above it, and give it their spelling."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    separator, above = _find_header(text, names, separator or ",;\t|")
    # Only a header typed as "a, b, c" shows that the spaces are no part of the text.
    _, first = next(itertools.islice(_cells(text, file, separator), above, None), ("", []))
    spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
    every = _cells(text, file, separator, strict=True, skipinitialspace=spaced)
    rows = itertools.islice(every, above, None)
    place, written = next(rows, ("", []))
    _check_width(written, place)
    named = [name for name in written if name.strip()]
    if len(set(named)) < len(named):
        raise UsageError(f"{place}: The header names a column twice. Rename one of them.")
    header = respelt(written, names, place)
    for place, cells in rows:
        if len(cells) > len(header):
            raise UsageError(
                f"{place}: This row has {len(cells)} cells, but the header names only "
                f"{', '.join(map(repr, header))}. Start the file with its header, and put quotes "
                f"around a cell that holds {separator!r}."
            )
        if [cell.lstrip("\ufeff") for cell in cells] == written:
            raise UsageError(f"{place}: This row repeats the header. Delete it.")
        row = itertools.zip_longest(header, cells, fillvalue="")
        yield place, {name: cell if cell.strip() else None for name, cell in row if name.strip()}


def _find_header(text: str, names: Collection[str], separators: str) -> tuple[str, int]:
    """The separator, and the number of rows above the header. That is the row with most of
    `names`, if it has over half of them, or else the first with several cells."""
    wanted = set(map(_plain, names))

    def rank(separator: str, above: int, cells: list[str]) -> tuple[int, ...]:
        hits = len(wanted & set(map(_plain, cells)))
        several = sum(bool(cell.strip()) for cell in cells) > 1 and separator != "|"
        if 2 * hits > len(wanted):
            return 2, hits, -above, len(cells)
        return int(several), 0, -above, len(cells) * several

    candidates = [
        (separator, above, cells)
        for separator in separators
        for above, (_, cells) in enumerate(itertools.islice(_cells(text, "", separator), _HEAD))
    ]
    return max(candidates, key=lambda one: rank(*one), default=(separators[0], 0, []))[:2]


def _cells(
    text: str, file: object, separator: str, **dialect: Any
) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not empty, less its empty cells at the end."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, **dialect)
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
        if cells:
            yield place, cells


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
    """Arrow needs one type in a column, and would print 3 beside 0.5 as 3.0: use text. So does
    a whole number that it cannot hold."""
    kinds = {type(x) for value in values for x in (value if type(value) is list else [value])}
    kinds.discard(type(None))
    huge = any(type(value) is int and abs(value) >= 2**63 for value in values)
    if (len(kinds) < 2 and not huge) or kinds & {dict, list}:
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
