"""Calls to a board and their results, as bytes.

The board runs our code, so it takes our pickles. We do not trust it: a result is plain data, and
must be of the type that its function is declared to return.
"""

import io
import pickle
import typing
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")


def pack(function: Callable[..., Any], args: tuple[Any, ...], move: Callable[[Path], str]) -> bytes:
    """Paths go as text: their classes differ between systems and between versions of Python."""

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return move(Path(value)) if isinstance(value, PurePath) else None

    data = io.BytesIO()
    Packer(data, protocol=5).dump((function, args))
    return data.getvalue()


def answer(call: bytes) -> bytes:
    """On the board."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, path: str) -> Path:
            return Path(path)

    function, args = Unpacker(io.BytesIO(call)).load()
    return msgspec.msgpack.encode(function(*args), enc_hook=_plain)


def unpack(function: Callable[..., T], reply: bytes) -> T:
    """Raises ValueError for anything but what `function` returns."""
    kind = getattr(function, "__annotations__", {}).get("return", Any)
    try:
        result: T = msgspec.msgpack.decode(reply, type=kind, dec_hook=_array)
    except (msgspec.MsgspecError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        data = io.BytesIO()
        np.save(data, value, allow_pickle=False)
        return data.getvalue()
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"A board cannot send a {type(value).__name__}")


def _array(kind: Any, value: Any) -> Any:
    if (typing.get_origin(kind) or kind) is not np.ndarray:
        raise TypeError(f"A board cannot send a {kind}")
    return np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
