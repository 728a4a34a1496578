"""`edgewise check` against its targets. Usage: bench_check.py SMALL SECOND [LARGE]

SMALL and SECOND are two exports of SmolLM2-135M-Instruct, and LARGE is one of the 1.7B. Each row
runs once, on all cores. The gate's rival needs wikitext, from the Hub or EDGEWISE_DATA_DIR.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from measure import BIN

small, second, *large = sys.argv[1:]
scratch = tempfile.TemporaryDirectory()
# The Hub's downloads stay where they are while our own cache is moved.
cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(cache / "huggingface"))


def private_mb(process):
    """Less the pages of mapped files, which the system can take back."""
    with contextlib.suppress(psutil.Error):
        held = [one.memory_info() for one in [process, *process.children(recursive=True)]]
        return sum(one.rss - getattr(one, "shared", 0) for one in held) / 1e6
    return 0


def edgewise(cache, *words, limit=None):
    """Seconds, peak memory and the results; which are None if it was stopped at the `limit`."""
    output = Path(scratch.name, "results.json")
    env = {**os.environ, "XDG_CACHE_HOME": str(Path(scratch.name, cache))}
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        command = [BIN / "edgewise", *words, "-o", output]
        process = psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=log)
        while process.poll() is None:
            if limit and time.perf_counter() - started > limit:
                process.terminate()
                process.wait()
                return limit, peak, None
            peak = max(peak, private_mb(process))
            time.sleep(0.1)
        if process.returncode not in (0, 3):
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - started, peak, json.loads(output.read_text())["edgewise"]


def row(name, target, cache, *words):
    seconds, peak, results = edgewise(cache, "check", *words)
    check = results["check"]
    found = f"{check['grade']}, KL {check['kl']:.3g} on {check['tokens']} tokens"
    print(f"| {name} | {seconds:.1f} s | {peak:.0f} MB | {target} | {found} |", flush=True)
    return seconds, check


print("| Check | Time | Private memory | Target | Result |")
_, first = row("135M, nothing cached", "20 s", "a", small)
row("A second export", "its own pass", "a", second)
_, explained = row("135M with --explain, nothing cached", "30 s more", "b", small, "--explain")
assert abs(sum(one["kl"] for one in explained["blame"]) / explained["kl"] - 1) < 0.15
bound = ["--max-kl", str(first["kl"] / 1.25)]
seconds, gate = row("A gate 25% away, nothing cached", "", "c", small, *bound)
assert not gate["passed"]
if large:
    row("1.7B, nothing cached", "100 s, 3 GB", "d", large[0])

# All of wikitext takes many minutes, so its time is scaled up from the first article's.
rival = ["eval", small, "-d", "wikitext", "--reference", "--limit", "1", *bound]
_, _, results = edgewise("e", *rival, limit=90)
if results:
    tokens, articles = results["reference"]["wikitext"]["positions"], 62
    whole = results["seconds"]["score"] * articles
    print(f"wikitext's first article, of {tokens} tokens, scores in {whole / articles:.0f} s.")
    print(f"If all {articles} were as long, that is {whole / seconds:.0f} times the gate's time.")
else:
    print("wikitext's first article of 62 alone takes over 90 s.")
