"""Generation tasks, whole commands, against the release and against one row at a time.

Usage: bench_generation.py [ROW...] --release BIN --mnn DIR --xpu DIR

The row gsm8k needs EDGEWISE_DATA_DIR. The row scores is not timed: it says how far batches move a
task's texts and its score. The row for ARC against MNN's own script is bench_mnn_eval.py's arc.
"""

import argparse
import functools
import itertools
import json
import os
import random
import tempfile
from pathlib import Path

from measure import BIN, compare, run_command

FORMS = [
    "Explain {} to a ten-year-old, step by step.",
    "Write a short story in which {} matters.",
    "What are five common mistakes that people make about {}? Explain each.",
    "Write a letter to a friend about {}.",
    "I have to give a talk on {} tomorrow, and I know very little. Draft a detailed outline.",
    "Describe the history of {} in three paragraphs.",
    "Write a dialogue between a teacher and a student about {}.",
    "How will {} change in the next fifty years? Give your reasons at length.",
]
TOPICS = "volcanoes,baking bread,the railway,chess,sleep,solar power,beekeeping,saving money"
SUMS = "".join(f"{a} + {b} = {a + b}\n" for a, b in [(12, 35), (48, 27), (66, 91), (53, 19)])

parser = argparse.ArgumentParser()
parser.add_argument("rows", nargs="*", default=["chat", "reference", "xpu", "gsm8k", "scores"])
parser.add_argument("--release", type=Path, help="The folder with the release's commands.")
parser.add_argument("--mnn", type=Path, help="The 360M at 4 bits.")
parser.add_argument("--gsm8k-model", type=Path, help="Default: --mnn. The 135M hardly answers.")
parser.add_argument("--xpu", type=Path, help="For xpu: the 360M, converted at 4 bits.")
parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="Of --mnn.")
parser.add_argument("--prompts", type=int, default=64)
parser.add_argument("--new-tokens", type=int, default=96)
parser.add_argument("--questions", type=int, default=8, help="Of gsm8k.")
parser.add_argument("--sums", type=int, default=300)
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()
scratch = Path((folder := tempfile.TemporaryDirectory()).name)
env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
env["XDG_CACHE_HOME"] = str(scratch)
env.pop("PYTHONDONTWRITEBYTECODE", None)


def task(name, rows, tokens, until, description=""):
    (data := scratch / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {"task": name, "dataset_path": "json", "test_split": "test"}
    config |= {"dataset_kwargs": {"data_files": {"test": str(data)}}, "description": description}
    config |= {"output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a"}
    config["generation_kwargs"] = {"max_gen_toks": tokens, "until": [until], "do_sample": False}
    (file := scratch / f"{name}.yaml").write_text(json.dumps(config))
    return ["-d", file]


def chat_task():
    pairs = itertools.product(FORMS, TOPICS.split(","))
    rows = [{"q": form.format(topic), "a": "none"} for form, topic in pairs][: args.prompts]
    return [*task("chat", rows, args.new_tokens, "<|im_end|>"), "--apply-chat-template"]


def evaluate(command, name, *options):
    options = [*options, "--log-samples", "--fresh", "-o", scratch / f"{name}.json"]
    return run_command([*command, *map(str, options)], env=env)


def mnn_eval(commands, model):
    return [commands / "mnn-eval", "-m", model, "--max-length", "2048"]


def read(name):
    return json.loads((scratch / f"{name}.json").read_text())


def texts(name):
    (samples,) = read(name)["samples"].values()
    return list({one["doc_id"]: one["resps"][0][0] for one in samples}.values())


def same_texts():
    """How many of the last two runs' texts are the same, and of how many."""
    pairs = list(zip(texts("ours"), texts("rival"), strict=True))
    return sum(mine == theirs for mine, theirs in pairs), len(pairs)


def alike(*_):
    assert read("ours")["edgewise"]["model"]["batch"] > 1, "ours did not run in batches"
    lengths = [sum(map(len, texts(name))) for name in ("ours", "rival")]
    assert 0 < max(lengths) < 1.4 * min(lengths), f"one side wrote far more: {lengths}"
    same, count = same_texts()
    print(f"  {same} of {count} texts are the same; {lengths[0]} and {lengths[1]} characters")


def row(name, ours, rival, options, agree=alike):
    sides = [
        functools.partial(evaluate, command, side, *options)
        for command, side in ((ours, "ours"), (rival, "rival"))
    ]
    compare(name, *sides, agree, args.repeats)


def against_release(name, model, options, agree=alike):
    row(name, mnn_eval(BIN, model), mnn_eval(args.release, model), options, agree)


def exact_texts_agree(model, options):
    """With int8 activations, another rounding soon leads a greedy text elsewhere. Without them, in
    a short run that is not timed, every character must agree."""
    tokens = min(16, args.new_tokens)
    short = [*options, "--exact", "--limit", 3, "--gen-kwargs", f"max_gen_toks={tokens}"]
    evaluate(mnn_eval(BIN, model), "ours", *short)
    evaluate(mnn_eval(args.release, model), "rival", *short)
    assert read("ours")["edgewise"]["model"]["batch"] == 3
    assert any(texts("ours"))
    assert texts("ours") == texts("rival"), (texts("ours"), texts("rival"))


def chat():
    exact_texts_agree(args.mnn, chat_task())
    name = f"{args.prompts} chat prompts of {args.new_tokens} new tokens, MNN"
    against_release(name, args.mnn, chat_task())


def reference():
    def partings():
        return [read(n)["edgewise"]["reference"]["chat"]["generation"] for n in ("ours", "rival")]

    def agree(*_):
        alike()
        # Ours also feeds the source's texts to the model, for their KL. The release does not.
        assert read("ours")["edgewise"]["reference"]["chat"]["positions"] > 0
        assert [one["texts"] for one in partings()] == [args.prompts] * 2

    options = [*chat_task(), "--reference", args.source]
    exact_texts_agree(args.mnn, options)
    mine, theirs = partings()  # they quote the source's texts
    assert all(mine[key] == theirs[key] for key in theirs), (mine, theirs)
    against_release("The same with --reference", args.mnn, options, agree)


def xpu():
    def agree(*_):
        alike()
        same, count = same_texts()
        assert same >= 0.9 * count

    command = [BIN / "edgewise", "eval", args.xpu, "--set", "engine=native"]
    evaluate(command, "ours", *chat_task(), "--limit", 1)  # compiles the kernels
    name = "The same on xpu-gen's native engine, against its --no-share"
    row(name, command, [*command, "--no-share"], chat_task(), agree)


def gsm8k():
    exact_texts_agree(args.gsm8k_model or args.mnn, ["-d", "gsm8k", "-f", 2])
    options = ["-d", "gsm8k", "-f", 5, "--limit", args.questions]
    name = f"gsm8k, 5-shot, {args.questions} questions, MNN"
    against_release(name, args.gsm8k_model or args.mnn, options)


def scores():
    pairs = random.Random(0).sample(list(itertools.product(range(10, 100), repeat=2)), args.sums)
    rows = [{"q": f"{a} + {b} =", "a": f" {a + b}"} for a, b in pairs]
    options = task("sums", rows, 5, "\n", SUMS)
    evaluate(mnn_eval(BIN, args.mnn), "ours", *options)
    evaluate(mnn_eval(BIN, args.mnn), "rival", *options, "--no-share")
    together, alone = (
        [text == one["a"] for text, one in zip(texts(name), rows, strict=True)]
        for name in ("ours", "rival")
    )
    verdicts = list(zip(together, alone, strict=True))
    print(
        f"{len(rows)} sums: {sum(together)} right in batches and {sum(alone)} with --no-share; "
        f"{verdicts.count((True, False))} only in batches and {verdicts.count((False, True))} only "
        f"without; {same_texts()[0]} texts are the same."
    )


ROWS = {
    chat: ["release", "mnn"],
    reference: ["release", "mnn"],
    xpu: ["xpu"],
    gsm8k: ["release", "mnn"],
    scores: ["mnn"],
}
BY_NAME = {one.__name__: one for one in ROWS}
for name in args.rows:
    if name not in BY_NAME:
        parser.error(f"The rows are {', '.join(BY_NAME)}.")
    if missing := [need for need in ROWS[BY_NAME[name]] if getattr(args, need) is None]:
        parser.error(f"The row {name} needs --{missing[0]}.")
print("| Work | Ours | Rival | Ratio (range) |\n|---|---|---|---|")
for name in args.rows:
    BY_NAME[name]()
