"""Reading the text files that users write, with a line number in every message."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from edgewise_core.errors import UsageError

DEEPEST = 32
"""Lists and objects inside each other. Arrow stops at 64, and recursive code at a few hundred."""
# Files that were joined keep a byte order mark at each seam.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_text(path: Path, most_mb: int, cure: str) -> str:
    return decode(read_bytes(path, most_mb, cure), path)


def read_bytes(path: Path, most_mb: int, cure: str) -> bytes:
    if path.stat().st_size > most_mb * 2**20:
        raise _too_large(path, most_mb, cure)
    with path.open("rb") as file:
        return read_stream(file, path, most_mb, cure)


def read_stream(stream: IO[bytes], name: object, most_mb: int, cure: str) -> bytes:
    """For what has no size to ask for, such as a pipe or a packed file."""
    blocks: list[bytes] = []
    size = 0
    while block := stream.read(2**20):
        if (size := size + len(block)) > most_mb * 2**20:
            raise _too_large(name, most_mb, cure)
        blocks.append(block)
    return b"".join(blocks)


def _too_large(name: object, most_mb: int, cure: str) -> UsageError:
    return UsageError(f"{name} is over {most_mb} MB. {cure}")


def check_nesting(value: Any, place: object) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        holders = [one for one in level if isinstance(one, (dict, list))]
        if not holders:
            return
        level = [x for one in holders for x in (one.values() if isinstance(one, dict) else one)]
    raise _too_deep(place)


def _too_deep(place: object) -> UsageError:
    return UsageError(f"{place}: The brackets are nested too deeply; the limit is {DEEPEST}.")


def decode(data: bytes, name: object) -> str:
    """UTF-8, without its byte order mark, and with every line ending as "\\n"."""
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        text = data.decode()
        fault = data.find(b"\0")  # UTF-16 text in ASCII letters decodes without an error
    except UnicodeDecodeError as error:
        fault = error.start
    if fault >= 0:
        line = data.count(b"\n", 0, fault) + 1
        raise UsageError(f"{name}, line {line}: This is not UTF-8 text. Save the file as UTF-8.")
    return text


def json_values(text: str, name: object) -> Iterator[tuple[str, Any]]:
    """Each value of JSON Lines, or each item of a JSON list, after its place for messages."""
    # Python and pandas write a missing number as NaN.
    decoder = json.JSONDecoder(
        object_pairs_hook=_object,
        parse_constant=lambda word: None if word == "NaN" else float(word),
    )
    line, start, end = 1, 0, 0
    while (at := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        place = f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
            if _SURROGATE_ESCAPE.search(text, start, end):
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{place}: This is not valid JSON ({error.msg.removesuffix(' at')} at line "
                f'{error.lineno}, column {error.colno}). Write one {{"key": "text"}} on each line.'
            ) from None
        except UnicodeEncodeError:
            raise UsageError(f"{place}: A \\u escape is half of a character. Mend it.") from None
        except RecursionError:
            raise _too_deep(place) from None
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None
        if text.count("[", start, end) + text.count("{", start, end) > DEEPEST:
            check_nesting(value, place)
        if isinstance(value, list):
            yield from ((f"{place}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield place, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"The key {key!r} is given twice. Keep one.")
        values[key] = value
    return values


def to_a_word(text: str) -> str:
    """A text whose end was cut off, less what may be half of a word. A long run is kept."""
    return re.sub(r"\s+\S{0,40}\Z", "", text)


def from_a_word(text: str) -> str:
    """The same, for one whose start was cut off."""
    return re.sub(r"\A\S{0,40}\s+", "", text)
