"""et-eval against eval_llama on the same 8da4w file: whole commands, in turn."""

import argparse
import ast
import functools
import os
import sys
import tempfile
from pathlib import Path

import et_images
from edgewise_core.system.files import cache_folder
from edgewise_core.system.machine import cores
from edgewise_core.workers.process import thread_limits
from measure import BIN, compare, run_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 1024
ROWS = {
    "arc": "--tasks arc_challenge --limit 200",
    "arc5": "--tasks arc_challenge --limit 50 --num_fewshot 5",
    "mmlu5": "--tasks mmlu_anatomy --num_fewshot 5",
    "wikitext": "--tasks wikitext --limit 3",
}
# eval_llama has no flag for its threads.
RIVAL = """
import sys
from executorch.extension.pybindings import portable_lib
portable_lib._unsafe_reset_threadpool(int(sys.argv.pop(1)))
from executorch.examples.models.llama import eval_llama
eval_llama.main()
"""


def exported(path, model, *options):
    if not path.exists():
        run = run_command([BIN / "et-export", model, "-o", path, *options])
        name = " ".join([model, *options])
        print(f"et-export {name}: {run.seconds:.0f} s, {run.peak_mb:.0f} MB", flush=True)
    return path


def agree(*runs):
    """8da4w rounding depends on how text is cut into calls, so a few answers may differ."""
    ours, theirs = (ast.literal_eval(r.stdout.splitlines()[-1].split(": ", 1)[1]) for r in runs)
    assert ours["sample_len"] == theirs["sample_len"]
    for metric, bound in {"acc,none": 0.08, "bits_per_byte,none": 0.01}.items():
        if metric in ours:
            print(f"{metric}: {ours[metric]:.4f}, {theirs[metric]:.4f}", file=sys.stderr)
            assert abs(ours[metric] - theirs[metric]) <= bound, (ours, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    rows = [*ROWS, "last", "choices", "answers"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rival-threads", type=int, default=cores())
    parser.add_argument("--rival-torch-threads", type=int, help="default: its best for each row")
    parser.add_argument("--models", type=Path, default=cache_folder("benchmarks") / "et-eval")
    args = parser.parse_args()
    data = os.environ.get("EDGEWISE_DATA_DIR")

    def text_model(logits):
        path = args.models.absolute() / logits / "model.pte"
        return exported(path, MODEL, "--max-length", str(LENGTH), "--logits", logits)

    def vision_model(kind):
        path = args.models.absolute() / f"smolvlm-{kind}" / "model.pte"
        return exported(path, et_images.MODEL, "--quantize", kind)

    with tempfile.TemporaryDirectory() as scratch:

        def ours(pte, words):
            # eval_llama's window is one less than its --max_seq_length.
            options = ["--fresh", "-o", f"{scratch}/results.json", f"--max-length={LENGTH - 1}"]
            return run_command([BIN / "et-eval", "--pte", pte, *options, *words.split()])

        def rival(words):
            full = text_model("all")
            command = [sys.executable, "-c", RIVAL, str(args.rival_threads), "--pte", full]
            command += ["-t", full.with_name("tokenizer.json"), f"--max_seq_length={LENGTH}"]
            # On long texts, more than one makes its attention start threads inside threads.
            best = args.rival_threads if words == ROWS["arc"] else 1
            env = {**os.environ, **thread_limits(args.rival_torch_threads or best)}
            # The datasets library finds <org>/<name> in the working folder.
            return run_command([*command, *words.split()], cwd=data, env=env)

        print("| Row | et-eval | Rival | Ratio (range) |\n|---|---|---|---|")
        for row in args.rows:
            if row == "choices":
                et_images.choices(vision_model("8da4w"), Path(scratch), args.repeats)
                continue
            if row == "answers":
                files = {kind: vision_model(kind) for kind in ("none", "8da4w")}
                et_images.answers(files, Path(scratch), args.repeats)
                continue
            full = text_model("all")
            if row == "last":
                name = "arc, last-logit file against full-logits file"
                files = (text_model("last"), full)
                sides = [functools.partial(ours, pte, ROWS["arc"]) for pte in files]
            else:
                name = ROWS[row]
                sides = [functools.partial(ours, full, name), functools.partial(rival, name)]
            compare(name, *sides, agree, args.repeats)


if __name__ == "__main__":
    main()
