"""What runs in a worker of `bench`. Every import here counts in the model's memory."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from edgewise_core.bench.loop import Bare, EngineLoop, Lap, UnfitError
from edgewise_core.system.machine import peak_memory

if TYPE_CHECKING:
    from edgewise_core.backend import Backend

# Short laps are the noisiest, so they are repeated more often.
_FEWEST, _MOST, _ENOUGH_SECONDS = 3, 30, 2.0
_FIRST_PROMPT = 4
# The system counts each processor's time in ticks of this length.
_TICK = 0.01


@dataclass(frozen=True, kw_only=True)
class Measured:
    loop: str
    load_seconds: float
    cold: bool
    """The files were read from the disk, and not from the system's cache."""
    memory_before: int
    laps: list[Lap]
    peaks: list[int]
    """The most bytes held so far, after each lap."""
    processors: int
    others: float
    """How many processors other programs kept busy during the laps, on average."""


def measure(
    backend: "Backend", own: bool, threads: int, prompt: int, new: int, repeats: int | None
) -> tuple[Measured | None, str]:
    """Once for each worker. With `own`, it may instead say why the runtime's loop will not do."""
    try:
        # Also when it is not to be used, so that the runtime's import is not timed.
        bare = backend.bare() if hasattr(backend, "bare") else None
        load = bare if bare and own else functools.partial(EngineLoop, backend)
        return _measure(backend, load, threads, (prompt, new), repeats), ""
    except UnfitError as error:
        return None, str(error)


def _measure(
    backend: "Backend", load: Bare, threads: int, shape: tuple[int, int], repeats: int | None
) -> Measured:
    cold, before = _evict(backend), peak_memory()
    started = time.perf_counter()
    loop = load(threads)
    # Runtimes put off much of their loading until the first call.
    loop.lap(min(_FIRST_PROMPT, shape[0]), 0)
    load_seconds = time.perf_counter() - started

    loop.lap(*shape)
    laps: list[Lap] = []
    peaks: list[int] = []
    processors = _processors()
    started, used = time.perf_counter(), _used_by_others(processors)
    while len(laps) < (repeats or _FEWEST) or (
        not repeats and len(laps) < _MOST and time.perf_counter() - started < _ENOUGH_SECONDS
    ):
        laps.append(loop.lap(*shape))
        peaks.append(peak_memory())
    used = _used_by_others(processors) - used - 2 * _TICK * len(processors)
    return Measured(
        loop=loop.name,
        load_seconds=load_seconds,
        cold=cold,
        memory_before=before,
        laps=laps,
        peaks=peaks,
        processors=len(processors),
        others=max(0.0, used / (time.perf_counter() - started)),
    )


def _evict(backend: "Backend") -> bool:
    if not hasattr(os, "posix_fadvise"):
        return False
    for path in backend.files():
        with path.open("rb") as file:
            with contextlib.suppress(OSError):  # a read-only disk has nothing to write
                os.fdatasync(file.fileno())  # what is not yet on the disk would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def _processors() -> list[int]:
    count = len(psutil.cpu_times(percpu=True))
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(count)
    return [number for number in allowed if number < count] or list(range(count))


def _used_by_others(processors: list[int]) -> float:
    """Seconds so far. What a virtual machine's host takes away counts too."""
    times = psutil.cpu_times(percpu=True)
    kinds = ("user", "nice", "system", "steal")
    used: float = sum(getattr(times[number], kind, 0) for number in processors for kind in kinds)
    return used - time.process_time()
