"""Timing ours against a rival, in turn, on the same cores. Linux only.

A page counts once, however many processes share it. Private memory is what a command must have;
the pages of mapped files, the system can take back.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


@dataclass
class Run:
    seconds: float
    peak_mb: float
    stdout: str
    private_mb: float = 0
    mapped_mb: float = 0


def held_mb(process):
    """(private, mapped) now, over a process and all below it."""
    private = mapped = 0
    with contextlib.suppress(psutil.Error):
        for one in [process, *process.children(recursive=True)]:
            with contextlib.suppress(OSError, KeyError):
                lines = Path(f"/proc/{one.pid}/smaps_rollup").read_text().splitlines()[1:]
                sizes = {name: int(size) for name, size, _ in map(str.split, lines)}
                private += sizes["Pss_Anon:"] + sizes["Pss_Shmem:"]
                mapped += sizes["Pss_File:"]
    return private / 1024, mapped / 1024


def run_command(command, codes=(0,), **options):
    """Time a whole command, which must exit with one of `codes`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, samples, ended = time.perf_counter(), [(0, 0)], threading.Event()
        child = subprocess.Popen(list(map(os.fspath, command)), stdout=out, stderr=err, **options)
        process = psutil.Process(child.pid)

        def watch():
            pause = 0.25
            while not ended.wait(pause):
                before = time.thread_time()
                samples.append(held_mb(process))
                # A look walks all page tables, and is to take at most 2% of a core.
                pause = max(0.25, 50 * (time.thread_time() - before))

        threading.Thread(target=watch, daemon=True).start()
        code = child.wait()
        seconds = time.perf_counter() - started
        ended.set()
        out.seek(0)
        err.seek(0)
        if code not in codes:
            raise SystemExit(f"{command} exited with {code}:\n{err.read()[-3000:]}")
        return Run(
            seconds, max(map(sum, samples)), out.read(), *map(max, zip(*samples, strict=True))
        )


def compare(name, ours, rival, agree, repeats=3):
    """Print one row. `ours` and `rival` each return a Run; `agree` raises if they differ."""
    pairs = []
    for _ in range(repeats):
        pairs.append((ours(), rival()))
        agree(*pairs[-1])
    ratios = [theirs.seconds / mine.seconds for mine, theirs in pairs]
    sides = [
        f"{statistics.median(run.seconds for run in runs):.1f} s, "
        f"{max(run.private_mb for run in runs):.0f} + {max(run.mapped_mb for run in runs):.0f} MB"
        for runs in zip(*pairs, strict=True)
    ]
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    print(f"| {name} | {' | '.join(sides)} | {spread} |", flush=True)
