"""How the native engine's kernels are compiled."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from edgewise_core.system.files import content_hash
from edgewise_core.system.jit import compiled

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered, so that loops become vector code. NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: F) -> F:
    """Compile a function that only other compiled functions call."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**_OPTIONS, **wrappers)(function))


def entry(function: F) -> F:
    """Compile a function that Python calls, once for each machine."""
    return compiled(function, _code_hash, **_OPTIONS)


@functools.cache
def _code_hash() -> str:
    native = Path(__file__).parent
    return content_hash([native.parent / "weights/layout.py", *sorted(native.rglob("*.py"))])
