"""The native engine against an earlier release, whose programs are in the folder --release."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from edgewise_core.logits import kl_divergence
from edgewise_core.system.hub import model_folder
from measure import BIN, run_command
from xpu_gen_moonlight import CONFIG, write_checkpoint

BYTE_TOKENIZER = Path(__file__).parents[1] / "tests/xpu-gen/fixtures/format-1"
LOGITS = """
import sys, numpy
from edgewise_xpu_gen import load
engine = load(sys.argv[1], engine="native").engine
engine.forward(list(range(256)), 0, 1)
numpy.save(sys.argv[2], engine.forward(list(range(32)), 256, 32))
"""


def converted(args, source, name):
    """By the release, as both versions read its folders."""
    if not (folder := args.work / f"release-{name}").exists():
        args.work.mkdir(parents=True, exist_ok=True)
        run_command([args.release / "xpu-convert", source(), "-o", folder])
    return folder


def rates(args, name, folder, prompt, same_tokens):
    line = ["-m", folder, "--engine", "native", "--raw", "--ignore-eos", "--json"]
    line += ["--threads", str(args.threads), "--n-predict", "64", "--prompt", prompt]
    pairs = [
        [json.loads(run_command([own / "xpu-gen", *line]).stdout) for own in (BIN, args.release)]
        for _ in range(args.repeats)
    ]
    for ours, theirs in pairs:
        assert ours["prompt_token_count"] == theirs["prompt_token_count"]
        assert not same_tokens or ours["tokens"] == theirs["tokens"]
    print("| Tokens/s | Now | Release | Ratio (range) |\n|---|---|---|---|")
    for phase in "prefill", "decode":
        ours, theirs = ([pair[i][f"{phase}_tokens_per_s"] for pair in pairs] for i in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"| {name}, {pairs[0][0]['prompt_token_count']} tokens, {phase} "
            f"| {statistics.median(ours):.1f} | {statistics.median(theirs):.1f} "
            f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}) |",
            flush=True,
        )


def dense(args, prompt_of):
    """`prompt_of` takes a converted folder."""
    name = args.model.rpartition("/")[2]
    folder = converted(args, lambda: model_folder(args.model), name)
    rates(args, name, folder, prompt_of(folder), same_tokens=True)


def latent(args):
    """A few of Moonlight's layers with random weights. A token reads as many experts as in the
    real model, and as much of the vocabulary for each layer."""

    def source():
        sizes = {"first_k_dense_replace": 0, "n_routed_experts": 8}
        sizes["vocab_size"] = CONFIG["vocab_size"] * args.layers // 27
        write_checkpoint(
            folder := args.work / f"latent-{args.layers}", args.layers, sizes, BYTE_TOKENIZER
        )
        return folder

    folder, logits = converted(args, source, f"latent-{args.layers}"), []
    # A random model's greedy tokens turn on the last bits, so its logits are compared instead.
    for python in sys.executable, args.release / "python":
        subprocess.run([python, "-c", LOGITS, folder, file := args.work / "rows.npy"], check=True)
        logits.append(np.load(file))
    kl = np.median(kl_divergence(*logits))
    other = np.median(kl_divergence(logits[0][1:], logits[1][:-1]))
    print(f"KL from the release: {kl:.2g}. Between neighbouring positions: {other:.2g}.")
    assert kl < other / 100
    digits = "".join(map(str, np.random.default_rng(0).integers(10, size=args.depth)))
    rates(args, f"Moonlight's shapes, {args.layers} layers", folder, digits, same_tokens=False)
