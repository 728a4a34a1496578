"""The limits of Linux's control groups, v1 and v2: those of our own group and of all above it."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")
# The limit's file, and the counters of memory that the kernel cannot take back.
_MEMORY = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def memory_limits(proc: Path = _PROC) -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and how much of it is in use."""
    for folder in _folders(proc, "memory"):
        for name, counters in _MEMORY.items():
            with contextlib.suppress(OSError, ValueError):  # the other version's, or "max"
                limit = int((folder / name).read_text())
                words = _text(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                yield limit, sum(int(stat.get(counter, 0)) for counter in counters)


def core_limits(proc: Path = _PROC) -> Iterator[int]:
    for folder in _folders(proc, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(ValueError):
                quota, period = map(int, " ".join(_text(folder / n) for n in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _folders(proc: Path, controller: str) -> Iterator[Path]:
    """None on other systems."""
    own = {
        name: PurePosixPath(path)
        for _, names, path in (line.split(":", 2) for line in _text(proc / "cgroup").splitlines())
        for name in names.split(",")
    }
    for line in _text(proc / "mountinfo").splitlines():
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] == "cgroup2":
            group = own.get("")
        elif system[0] == "cgroup" and controller in system[-1].split(","):
            group = own.get(controller)
        else:
            continue
        root, top = (re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), s) for s in mount[3:5])
        # A container sees a part of the tree, and may be told a path that lies outside it.
        inside = group and group.is_relative_to(root) and ".." not in group.parts
        below = group.relative_to(root) if group and inside else PurePosixPath()
        yield from (Path(top, level) for level in (below, *below.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
