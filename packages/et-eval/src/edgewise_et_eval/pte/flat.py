"""Reading flatbuffers in place, without their schema."""

import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers.table import Table


class Flat:
    """A flatbuffer's table, by the numbers of its fields."""

    def __init__(self, data: Any, position: int | None = None) -> None:
        self._data = data
        self._table = Table(data, Table(data, 0).Indirect(0) if position is None else position)

    def _at(self, field: int) -> int:
        offset: int = self._table.Offset(4 + 2 * field)
        return offset

    def number(self, field: int, form: str = "I") -> int:
        at = self._at(field)
        return int(struct.unpack_from(f"<{form}", self._data, self._table.Pos + at)[0]) if at else 0

    def child(self, field: int) -> "Flat":
        if not (at := self._at(field)):
            raise ValueError("a field is missing")
        return Flat(self._data, self._table.Indirect(self._table.Pos + at))

    def array(self, field: int, dtype: str) -> Any:
        if not (at := self._at(field)):
            return np.zeros(0, dtype)
        return np.frombuffer(self._data, dtype, self._table.VectorLen(at), self._table.Vector(at))

    def place(self, field: int) -> int:
        """Where in the file a vector's length stands."""
        return int(self._table.Vector(self._at(field))) - 4

    def text(self, field: int) -> str:
        return str(self.array(field, "u1").tobytes().decode())

    def children(self, field: int) -> list["Flat"]:
        at = self._at(field)
        places = (self._table.Vector(at) + 4 * n for n in range(len(self.array(field, "u4"))))
        return [Flat(self._data, self._table.Indirect(place)) for place in places]


def mapped(path: Path) -> Any:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
