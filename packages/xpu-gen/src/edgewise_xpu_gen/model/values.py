"""Typed reading of a config.json, which remembers the keys that nothing has asked for."""

from collections.abc import Mapping
from typing import Any, NoReturn

from edgewise_core.errors import ModelError

MAX_SIZE = 2**24
OTHER_WAY = "Export the model with `optimum-cli export openvino`, and give xpu-gen that folder."


def refuse(feature: str) -> NoReturn:
    raise ModelError(
        f"The model's config.json asks for {feature}, which is not implemented. {OTHER_WAY}"
    )


class Values:
    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> None:
        self._values = {**defaults, **values}
        self._unread = {key for key, value in values.items() if value is not None}
        self._inner: list[Values] = []

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def inner(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Values":
        """A part of this object, whose unread keys count as its own."""
        self._inner.append(Values(values, defaults))
        return self._inner[-1]

    def unread(self) -> list[str]:
        return [*sorted(self._unread), *(key for part in self._inner for key in part.unread())]

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not low <= value <= high:
            self.wrong(key, f"a whole number from {low} to {high}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = default if self.get(key) is None else self.get(key)
        if not _is_number(value):
            self.wrong(key, "a number from 1e-30 to 1e30")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if not (isinstance(values, list) and len(values) == count and all(map(_is_number, values))):
            self.wrong(key, f"a list of {count} numbers above 0")
        return values

    def choices(self, key: str, allowed: tuple[Any, ...], default: list[Any]) -> list[Any]:
        """One of `allowed` for each layer."""
        values = self.get(key) or default
        whole = isinstance(values, list) and len(values) >= len(default)
        if not whole or not all(value in allowed for value in values):
            refuse(f"{key} = {values!r}")
        return list(values[: len(default)])

    def flag(self, key: str) -> bool:
        if not isinstance(self.get(key), bool | None):
            self.wrong(key, "true or false")
        return bool(self.get(key))

    def wrong(self, key: str, allowed: str) -> NoReturn:
        raise ModelError(f"config.json has {key} = {self.get(key)!r}; it must be {allowed}.")

    def only(self, key: str, *implemented: Any) -> None:
        if self.get(key) not in (None, *implemented):
            refuse(f"{key} = {self.get(key)!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and 1e-30 < value < 1e30
