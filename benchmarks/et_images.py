"""The rows of bench_et_eval.py that have pictures, on SmolVLM-256M with one tile a picture."""

import json
import os
import statistics
import sys
from pathlib import Path

from edgewise_core.system.machine import cores
from edgewise_core.workers.process import thread_limits
from et_answer_rivals import PROMPT
from measure import BIN, compare, run_command

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from drawings import write_tasks

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS, NEW_TOKENS = 40, 64


def choices(pte, scratch, repeats):
    folder = write_tasks(scratch / "choices", QUESTIONS, (640, 480))

    def score(*words):
        options = ["--tasks", folder / "see_choose.yaml", "--apply-chat-template", "--fresh"]
        options += ["--no-image-splitting", "-o", folder / "results.json"]
        run = run_command([BIN / "et-eval", "--pte", pte, *options, *words])
        run.results = json.loads((folder / "results.json").read_text())
        return run

    def agree(ours, rival):
        encoded = [run.results["edgewise"]["pictures"]["encoded"] for run in (ours, rival)]
        assert encoded == [QUESTIONS, 4 * QUESTIONS], encoded
        one, other = (run.results["results"]["see_choose"]["acc,none"] for run in (ours, rival))
        assert abs(one - other) <= 0.08, (one, other)

    name = f"{QUESTIONS} four-choice questions on pictures, against --no-share"
    compare(name, score, lambda: score("--no-share"), agree, repeats)


def answers(files, scratch, repeats):
    """`files` maps --quantize to an export."""
    picture = write_tasks(scratch / "answers", 3, (640, 480)) / "pictures" / "2.png"
    rival = [sys.executable, Path(__file__).with_name("et_answer_rivals.py")]
    ours = [BIN / "et-generate", "--prompt", PROMPT, "--image", picture, "--no-image-splitting"]
    rest = [picture, str(NEW_TOKENS), str(cores())]
    sides = {"transformers, none": [*rival, "transformers", MODEL, *rest]}
    for kind, pte in files.items():
        sides[f"et-generate, {kind}"] = [*ours, "--pte", pte, "--json", f"--n-predict={NEW_TOKENS}"]
        sides[f"MultimodalRunner, {kind}"] = [*rival, "runner", pte, *rest]
    runs = {name: [] for name in sides}
    for _ in range(repeats):
        for name, command in sides.items():
            threads = thread_limits(1 if "Runner" in name else cores())
            run = run_command(command, env=os.environ | threads)
            runs[name].append(json.loads(run.stdout.splitlines()[-1]) | {"whole": run.seconds})
    # 8da4w rounds by how the prompt is cut into calls, so only the float32 texts must be equal.
    texts = {one["text"] for name in runs if name.endswith("none") for one in runs[name]}
    assert len(texts) == 1, texts
    print("\n| One answer | First token | Decode, tokens/s | Whole command |\n|---|---|---|---|")
    for name, figures in runs.items():
        first, speed, whole = (
            statistics.median(one[key] for one in figures)
            for key in ("first_token_seconds", "decode_tokens_per_s", "whole")
        )
        print(f"| {name} | {first:.2f} s | {speed:.1f} | {whole:.1f} s |", flush=True)
