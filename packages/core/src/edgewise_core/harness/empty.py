"""Empty cells in templates, which lm-eval would print as the word None."""

from typing import Any

import jinja2


class EmptyFieldError(Exception):
    pass


class _Empty(jinja2.StrictUndefined):
    """A null in a template: it can be tested or given a default, but never printed."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, _Empty)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(None)

    def __repr__(self) -> str:
        return str(self)


def marked(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: marked(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [marked(item, f"{name}[{index}]") for index, item in enumerate(value)]
    return _Empty(name, exc=EmptyFieldError) if value is None else value  # type: ignore[arg-type]


# Jinja's own tests compare by identity, so they must be told that _Empty stands for None.
TESTS = {
    "none": lambda x: x is None or isinstance(x, _Empty),
    "defined": lambda x: isinstance(x, _Empty) or jinja2.tests.test_defined(x),
}
