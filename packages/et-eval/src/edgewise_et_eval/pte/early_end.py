"""Ending a call once the cache is filled, when none of its logits are wanted. Linux only.

A file with full logits runs its output layer on every token of a prompt, which is a quarter of a
small model's work. The runtime reads the number of a method's steps from the program at each call,
so we lower it there, in a private copy of that one page. The file is never written.
"""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

from edgewise_et_eval.pte.layout import Ending

_MAP_FIXED = 0x10


def programs(path: Path) -> set[range]:
    """The addresses at which this process has the start of the file mapped."""
    if sys.platform != "linux":
        return set()
    try:
        inode = str(path.stat().st_ino)
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return set()
    return {
        range(*(int(address, 16) for address in span.split("-")))
        for span, mode, offset, _, number, *_ in map(str.split, lines)
        if number == inode and mode[0] == "r" and not int(offset, 16)
    }


class EarlyEnd:
    """Valid for as long as the module that mapped `program`."""

    def __init__(self, address: int, ending: Ending) -> None:
        self._count, self._ending = ctypes.c_uint32.from_address(address), ending

    @classmethod
    def within(cls, program: range, path: Path, ending: Ending) -> "EarlyEnd | None":
        offset = ending.place - ending.place % mmap.PAGESIZE
        if offset + mmap.PAGESIZE > len(program):
            return None
        page = program.start + offset
        call = ctypes.CDLL(None).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        with path.open("rb") as file:
            file.seek(offset)
            expected = file.read(mmap.PAGESIZE)
            if ctypes.string_at(page, len(expected)) != expected:
                return None
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            if call(page, mmap.PAGESIZE, access, flags, file.fileno(), offset) != page:
                return None
        return cls(program.start + ending.place, ending)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._count.value = self._ending.needed
        try:
            yield
        finally:
            self._count.value = self._ending.steps
