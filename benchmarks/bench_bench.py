"""`edgewise bench` against a bare script on the same runtime. Needs Linux.

Usage: bench_bench.py MODEL... [--rounds N] [--threads N] [--prompt-tokens N] [--defaults]

It fails if a rate is more than 5% from the script's, or the memory more than 10%. `--defaults`
also times the command with no options, which must end within a minute.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measure import BIN, run_command

BOUNDS = {"prefill_tokens_per_s": 0.05, "decode_tokens_per_s": 0.05, "peak_memory_mb": 0.10}
NEW_TOKENS, REPEATS = 48, 3

parser = argparse.ArgumentParser()
parser.add_argument("models", nargs="+", type=Path)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--prompt-tokens", type=int, default=128)
parser.add_argument("--defaults", action="store_true")
args = parser.parse_args()
output = Path((scratch := tempfile.TemporaryDirectory()).name, "bench.json")
shape = list(map(str, (args.threads, args.prompt_tokens, NEW_TOKENS, REPEATS)))
names = ("--threads", "--prompt-tokens", "--new-tokens", "--repeats")
options = [word for pair in zip(names, shape, strict=True) for word in pair]


def one_round(model):
    run_command([BIN / "edgewise", "bench", model, *options, "-o", output])
    ours = json.loads(output.read_text())["edgewise"]
    script = [sys.executable, Path(__file__).with_name("bare_loops.py")]
    bare = run_command([*script, ours["model"]["runtime"].lower(), model, *shape])
    return ours["bench"][0], json.loads(bare.stdout.rpartition("FIGURES")[2])


faults = []
print("| Model | Loop | Figure | edgewise bench | Bare script | Ratio |\n|---|---|---|---|---|---|")
for model in args.models:
    rounds = [one_round(model) for _ in range(args.rounds)]
    if any(ours["busy"] for ours, _ in rounds):
        faults.append(f"{model.name}: the machine was busy")
    for key, bound in BOUNDS.items():
        ratios = [ours[key] / bare[key] for ours, bare in rounds]
        sides = [statistics.median(one[key] for one in side) for side in zip(*rounds, strict=True)]
        ratio = statistics.median(ratios)
        print(
            f"| {model.name} | {rounds[0][0]['loop']} | {key} | {sides[0]:.1f} | {sides[1]:.1f} | "
            f"{ratio:.3f} ({min(ratios):.3f}-{max(ratios):.3f}) |",
            flush=True,
        )
        if abs(ratio - 1) > bound:
            faults.append(f"{model.name}: {key} is {ratio:.3f} of the bare script's")
for model in args.models * args.defaults:
    run = run_command([BIN / "edgewise", "bench", model])
    print(f"\n{model.name}, with no options, in {run.seconds:.0f} s:\n{run.stdout}", flush=True)
    if run.seconds > 60:
        faults.append(f"{model.name}: the defaults took {run.seconds:.0f} s")
sys.exit("\n".join(faults) or None)
