"""Timing ours against a rival, in turn, on the same cores."""

import os
import statistics
import subprocess
import sys
import tempfile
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


def run_command(command, **options):
    """Time a whole command. Memory is the peak of the sum over its processes."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        process = psutil.Popen(list(map(os.fspath, command)), stdout=out, stderr=err, **options)
        peak = 0
        while True:
            try:
                code = process.wait(0.25)
                break
            except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                peak = max(peak, _resident(process))
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        if code:
            raise SystemExit(f"{command} exited with {code}:\n{err.read()[-3000:]}")
        return Run(seconds, peak / 2**20, out.read())


def _resident(process):
    try:
        return sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
    except psutil.Error:
        return 0


def compare(name, ours, rival, agree, repeats=3):
    """Print one row. `ours` and `rival` each return a Run; `agree` raises if they differ."""
    pairs = []
    for _ in range(repeats):
        pairs.append((ours(), rival()))
        agree(*pairs[-1])
    ratios = [theirs.seconds / mine.seconds for mine, theirs in pairs]
    sides = [
        f"{statistics.median(run.seconds for run in runs):.1f} s, "
        f"{max(run.peak_mb for run in runs):.0f} MB"
        for runs in zip(*pairs, strict=True)
    ]
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    print(f"| {name} | {' | '.join(sides)} | {spread} |", flush=True)
