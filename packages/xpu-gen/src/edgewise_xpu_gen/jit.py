"""Numba compilation, kept in our cache."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from edgewise_core.system.files import cache_folder, content_hash

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered, so that loops become vector code. NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: F) -> F:
    """Compile a function that only other compiled functions call."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**_OPTIONS, **wrappers)(function))


def entry(function: F) -> F:
    """Compile a function that Python calls, once for each machine."""
    # Numba would notice a change to the function's own file only, and not to what it calls.
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_folder())
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = before


def is_cached(function: Callable[..., Any]) -> bool:
    return any(_folder().glob(f"*/*.{function.__name__}-*.nbc"))


@functools.cache
def _folder() -> Path:
    package = Path(__file__).parent
    sources = [package / name for name in ("jit.py", "weights/layout.py", "weights/quantise.py")]
    return (
        cache_folder("kernels")
        / content_hash([*sources, *sorted((package / "native").rglob("*.py"))])[:16]
    )
