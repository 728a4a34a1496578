"""Numba compilation, kept in our cache."""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, compiler, serialize

from edgewise_core.system.files import cache_folder, staged

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, code_hash: Callable[[], str], **options: Any) -> F:
    """Compile a function that Python calls with one signature, once for each machine.

    `code_hash` must change with the function, with all that it calls, and with `options`.
    """
    dispatcher: Any = numba.njit(**options)(function)
    dispatcher._cache = _Cache(function.__name__, dispatcher.targetctx, code_hash)
    return cast(F, dispatcher)


def is_cached(function: Any) -> bool:
    return bool(function.signatures) or function._cache.read() is not None


class _Cache(caching.NullCache):  # type: ignore[misc]
    """Numba's own cache misses changes to the files that a function calls into, raises where it
    cannot write, and runs whatever machine code a damaged file holds."""

    def __init__(self, name: str, context: Any, code_hash: Callable[[], str]) -> None:
        self._name, self._context, self._code_hash = name, context, code_hash
        self._root = cache_folder("kernels")

    @functools.cached_property
    def _file(self) -> Path:
        machine = repr((numba.__version__, sys.version, self._context.codegen().magic_tuple()))
        key = hashlib.sha256((self._code_hash() + machine).encode()).hexdigest()[:32]
        return self._root / f"{self._name}-{key}"

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            content = self._file.read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return content[32:]
        return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (content := self.read()) is None:
            return None
        saved, parts = pickle.loads(content)
        context.refresh()
        return compiler.CompileResult._rebuild(context, *parts) if saved == signature else None

    def save_overload(self, signature: Any, result: Any) -> None:
        content = serialize.dumps((signature, result._reduce()))
        with contextlib.suppress(OSError), staged(self._file) as path:
            path.write_bytes(hashlib.sha256(content).digest() + content)
