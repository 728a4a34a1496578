"""A package's public names, imported on first use so that --help stays instant."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def exports(package: str, modules: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """The `__getattr__` of `package`. `modules` says what it would import from each module."""
    homes = {
        name.split(" as ")[-1]: (module, name.split(" as ")[0])
        for module, names in modules.items()
        for name in names
    }

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, own = homes[name]
        return getattr(importlib.import_module(module, package), own)

    return find
