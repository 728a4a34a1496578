"""Time and memory at real sizes: whole commands in turn, against a release or eval_llama.

reference  mnn-eval on edgewise_quick with --reference, against the release
choices    mnn-eval on arc_challenge, against the release
gsm8k      et-eval on gsm8k, 5-shot, against the release
arc        et-eval on arc_challenge, against eval_llama
wide       a random model of two layers and 152,000 tokens, against the release
workers    what a further worker costs, and what the planner expects of a long text

The data sets come from the Hub, or from EDGEWISE_DATA_DIR.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import bench_et_eval
from edgewise_core.system.files import cache_folder
from edgewise_core.system.machine import cores
from edgewise_core.workers.process import thread_limits
from measure import BIN, compare, held_mb, run_command

SCRATCH = tempfile.TemporaryDirectory()
WIDE = {
    "vocab_size": 151_936,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.05,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def evaluation(folder, model, words):
    """A function that runs it with the commands in `folder`, and adds `results` to the run."""
    front = ["et-eval", "--pte"] if model.suffix == ".pte" else ["mnn-eval", "-m"]
    output = Path(SCRATCH.name, "results.json")
    command = [folder / front[0], front[1], model, *words.split(), "--fresh", "--log-samples"]

    def run():
        done = run_command([*command, "-o", output])
        done.results = json.loads(output.read_text())
        return done

    return run


def answers(run, task):
    samples = sorted(run.results["samples"][task], key=lambda sample: sample["doc_id"])
    return [one for sample in samples for (one,) in sample["resps"]]


def same_scores(*runs):
    """Rounded activations move a score with the way that its text is cut into calls."""
    for task in runs[0].results["samples"]:
        ours, theirs = (np.array(answers(run, task), float).reshape(-1) for run in runs)
        if task.endswith("text"):
            assert np.allclose(ours, theirs, rtol=0.01), (ours, theirs)
        else:
            ours, theirs = ours[::2], theirs[::2]
            assert np.abs(ours - theirs).mean() < 0.25 * theirs.std(), (ours, theirs)


def same_comparison(*runs):
    same_scores(*runs)
    ours, theirs = (run.results["edgewise"]["reference"] for run in runs)
    for task, found in ours.items():
        assert abs(found["kl"] / theirs[task]["kl"] - 1) < 0.25, (task, found, theirs[task])
        for name, metric in found["metrics"].items():
            assert np.isclose(metric["reference"], theirs[task]["metrics"][name]["reference"], 1e-4)


def same_texts(*runs):
    ours, theirs = (answers(run, "gsm8k") for run in runs)
    assert any(ours)
    assert ours == theirs, (ours, theirs)


def eval_llama(pte, words):
    command = [sys.executable, "-c", bench_et_eval.RIVAL, str(cores()), "--pte", pte]
    command += ["-t", pte.with_name("tokenizer.json"), "--max_seq_length=1024", *words.split()]
    # The datasets library finds <org>/<name> in the working folder.
    place = {"cwd": os.environ.get("EDGEWISE_DATA_DIR"), "env": os.environ | thread_limits(cores())}
    return lambda: run_command(command, **place)


def wide_models(folder):
    """SmolLM2's tokenizer, filled up with words that no text has."""
    source, mnn, pte = folder / "source", folder / "mnn", folder / "et" / "model.pte"
    if not source.exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(0)
        config = AutoConfig.for_model("qwen3", **WIDE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
        AutoTokenizer.from_pretrained(bench_et_eval.MODEL).save_pretrained(source)
        file = json.loads((source / "tokenizer.json").read_text())
        words = file["model"]["vocab"]
        words |= {f"zq{n}": n for n in range(len(words), WIDE["vocab_size"])}
        (source / "tokenizer.json").write_text(json.dumps(file))
    for command, output in ("mnn-export", mnn), ("et-export", pte):
        if not output.exists():
            run_command([BIN / command, source, "-o", output, "--effort", "none"])
    for record in mnn / "edgewise.json", pte.with_suffix(".export.json"):
        record.unlink(missing_ok=True)  # a release refuses those of a later format
    return mnn, pte


def further_worker(model, tokens):
    """Each worker scores a text of so many tokens, and keeps the memory that it took."""
    from edgewise_core.errors import silent
    from edgewise_core.runtimes import open_model
    from edgewise_core.scoring.plan import Query, plan
    from edgewise_core.workers import host
    from edgewise_core.workers.remote import RemoteModel

    me, found = psutil.Process(), []
    for count in 1, 2:
        remote = RemoteModel(open_model(str(model)), workers=count, threads=1, notify=silent)
        remote.fit(tokens)
        text = Query(np.arange(100, 101 + tokens, dtype=np.int32), tokens)
        ((unit, _),) = plan([text], remote.description.facts)
        seen, peak = set(), 0
        while len(seen) < count:
            jobs = [([], True, host.score, unit, False, None)] * count
            for _, reply in remote.start().map(host.perform, jobs):
                seen.add(reply.worker)
                peak = max(peak, sum(held_mb(child)[0] for child in me.children()))
        found.append((peak, (remote.need() - remote.size.mapped) / 2**20))
        remote.close()
    (one, planned_one), (two, planned_two) = found
    print(
        f"| {model}, {tokens} tokens | one worker {one:.0f} MB, planned {planned_one:.0f} | "
        f"two {two:.0f} MB, planned {planned_two:.0f} | the second costs {two / one - 1:.0%} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    needs = {
        "reference": "release mnn",
        "choices": "release mnn",
        "gsm8k": "release pte",
        "arc": "pte",
        "wide": "release",
        "workers": "",
    }
    parser.add_argument("--rows", nargs="+", choices=needs, default=list(needs))
    parser.add_argument("--release", type=Path, help="the folder of its commands")
    parser.add_argument("--mnn", type=Path, help="a folder from the release's mnn-export")
    parser.add_argument("--pte", type=Path, help="a file from the release's et-export")
    parser.add_argument("--models", type=Path, nargs="+", help="for workers; default: those two")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128], help="for workers")
    parser.add_argument("--wide", type=Path, default=cache_folder("benchmarks") / "wide")
    parser.add_argument("--limit", type=int, help="default: all, 8 of gsm8k, 200 of arc")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name in args.rows:
        for option in needs[name].split():
            if getattr(args, option) is None:
                parser.error(f"the row {name} needs --{option}")

    def against_release(model, words, agree):
        sides = (evaluation(folder, model.absolute(), words) for folder in (BIN, args.release))
        compare(f"{model}: {words}", *sides, agree, args.repeats)

    print("| Work | Ours: time, private + mapped | Rival | Ratio (range) |\n|---|---|---|---|")
    if "reference" in args.rows:
        limit = f" --limit {args.limit}" if args.limit else ""
        against_release(args.mnn, f"-d edgewise_quick --reference{limit}", same_comparison)
    choices = f"-d arc_challenge --limit {args.limit or 200}"
    if "choices" in args.rows:
        against_release(args.mnn, choices, same_scores)
    if "gsm8k" in args.rows:
        words = f"-d gsm8k --num-fewshot 5 --limit {args.limit or 8}"
        against_release(args.pte, words, same_texts)
    if "arc" in args.rows:
        pte, words = args.pte.absolute(), f"--tasks arc_challenge --limit {args.limit or 200}"
        sides = evaluation(BIN, pte, f"{words} --max-length 1023"), eval_llama(pte, words)
        compare(f"{args.pte}: {words}", *sides, bench_et_eval.agree, args.repeats)
    if "wide" in args.rows:
        for model in wide_models(args.wide.absolute()):
            against_release(model, choices, same_scores)
    if "workers" in args.rows:
        for model in args.models or filter(None, (args.mnn, args.pte)):
            for tokens in args.tokens:
                further_worker(model, tokens)


if __name__ == "__main__":
    main()
