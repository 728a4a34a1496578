"""`edgewise check` against its targets, on all cores, with nothing cached unless a row says so.

SMALL and SECOND are exports of SmolLM2-135M-Instruct. The second should be close to its source,
since a damaged file has its graph tested too. The gate's rival needs wikitext, from the Hub or
EDGEWISE_DATA_DIR.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from measure import BIN, run_command

ROWS = ["first", "second", "explain", "gate", "rival", "more"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("small")
parser.add_argument("second")
parser.add_argument("more", nargs="*", help="exports of any size, each checked from nothing")
parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()
scratch = tempfile.TemporaryDirectory()
# The Hub's downloads stay where they are while our own cache is moved.
cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(cache / "huggingface"))


def edgewise(cache, *words):
    """Seconds, peak private memory and the results."""
    output = Path(scratch.name, "results.json")
    env = {**os.environ, "XDG_CACHE_HOME": cache}
    run = run_command([BIN / "edgewise", *words, "-o", output], codes=(0, 3), env=env)
    return run.seconds, run.private_mb, json.loads(output.read_text())["edgewise"]


def empty():
    return tempfile.mkdtemp(dir=scratch.name)


def row(name, target, caches, *words):
    runs = [edgewise(cache, "check", *words) for cache in caches]
    times, peaks, results = zip(*runs, strict=True)
    check, seconds = results[0]["check"], statistics.median(times)
    found = f"{check['grade']}, KL {check['kl']:.3g} on {check['tokens']} tokens"
    took = f"{seconds:.1f} s ({min(times):.1f}-{max(times):.1f})"
    print(f"| {name} | {took} | {max(peaks):.0f} MB | {target} | {found} |", flush=True)
    return seconds, check


def cold():
    return [empty() for _ in range(args.runs)]


print("| Check | Time | Private memory | Target | Result |")
if {"first", "second", "gate", "rival"} & {*args.rows}:
    _, first = row(args.small, "20 s", used := cold(), args.small)
    bound = ["--max-kl", str(first["kl"] / 1.25)]
if "second" in args.rows:
    row(f"{args.second} after it", "its own pass", used, args.second)
if "explain" in args.rows:
    _, explained = row("The first with --explain", "30 s more", cold(), args.small, "--explain")
    assert abs(sum(one["kl"] for one in explained["blame"]) / explained["kl"] - 1) < 0.15
if {"gate", "rival"} & {*args.rows}:
    seconds, gate = row("The first, with a gate 25% away", "", cold(), args.small, *bound)
    assert not gate["passed"]
for model in args.more if "more" in args.rows else []:
    row(model, "20 s at 135M; 100 s and 3 GB at 1.7B", cold(), model)
if "rival" in args.rows:
    # All of wikitext takes many minutes, so its time is scaled up from the first article's.
    rival = ["eval", args.small, "-d", "wikitext", "--reference", "--limit", "1", *bound]
    results = edgewise(empty(), *rival)[2]
    tokens, one = results["reference"]["wikitext"]["positions"], results["seconds"]["score"]
    print(f"wikitext's first article, of {tokens} tokens, scores in {one:.0f} s.")
    print(f"If all 62 were as long, that is {62 * one / seconds:.0f} times the gate's time.")
