"""Every feature through every interface, on a small input and a large one, as whole processes.

It needs all the packages, and EDGEWISE_DATA_DIR.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

import scoring_limit
from feature_inputs import FORMS, LARGE, SMALL, VISION, Inputs
from measure import BIN, run_command

EXPORTS = {
    "mnn-export": ("mnn-135m", "mnn-360m"),
    "et-export": ("et-135m", "et-360m"),
    "et-export, SmolVLM": ("vlm-float", "vlm-8da4w"),
    "xpu-convert": ("xpu-135m", "xpu-360m"),
}
# The words in braces are `Inputs`.
MNN, ET = "mnn-eval -m {mnn-360m} --fresh", "et-eval --pte {et-360m} --fresh"
CHOICES = "-d piqa --limit 5", "-d piqa --limit 100"
GENERATION = [
    f"-d gsm8k -f 0 --apply-chat-template --gen-kwargs max_gen_toks=48 --limit {n}" for n in (2, 12)
]
KINDS = {
    "choices": CHOICES,
    "choices, 5-shot": [f"-d mmlu_computer_security -f 5 --limit {n}" for n in (2, 60)],
    "perplexity": ("-d edgewise_quick_text --limit 2", "-d wikitext --limit 2 --max-length 1024"),
    "generation": GENERATION,
}
SEE = "et-eval --pte {vlm-8da4w} --fresh --include-path {pictures} --apply-chat-template"
SEE += " --no-image-splitting"
ASK = "--image {picture} --prompt 'Describe this.' --n-predict 32"
TILES = "--no-image-splitting", "--image-splitting"
BEFORE_EXPORT = {
    "eager": "",
    "eager, 8da4w": "-qmode 8da4w -G 32",
    "PT2E graph": "--pt2e_quantize xnnpack_dynamic",
}
PROMPTS = "{prompts-4}", "{prompts-64}"
RESULTS = "{results-5}", "{results-300}"
SHARED = [
    ("edgewise check --chats", "edgewise check MODEL --fresh --chats", "{chats-2}", "{chats-36}"),
    ("edgewise eval", "edgewise eval MODEL --fresh", *CHOICES),
    (
        "edgewise generate",
        "edgewise generate MODEL --n-predict 32 --prompt",
        "{text-1}",
        "{text-16}",
    ),
    (
        "edgewise generate, a file",
        "edgewise generate MODEL --n-predict 32 --prompts-file",
        *PROMPTS,
    ),
    ("edgewise bench", "edgewise bench MODEL --prompt-tokens", "16", "512"),
    ("edgewise_core.load", "python chat MODEL", "1", "8"),
]


def rows():
    """The name, the command, and what to add to it for the small input and for the large."""
    for runtime in "mnn", "et", "xpu":
        model = f"{{{runtime}-360m}}"
        for name, line, *sizes in SHARED:
            yield f"{name}, {runtime}", line.replace("MODEL", model), *sizes
    for name, tool in ("mnn-eval", MNN), ("et-eval", ET):
        yield f"{name}, start-up", tool, "--help", "-d edgewise_quick_choice --limit 1"
        for kind, sizes in KINDS.items():
            yield f"{name}, {kind}", tool, *sizes
        model = tool.split()[2]
        yield f"{name}, Python `evaluate`", f"python evaluate {name} {model}", "5", "100"
        yield f"{name}, in `simple_evaluate`", f"python in_lm_eval {name} {model}", "5", "100"
    yield "et-eval, generation by `--runner`", f"{ET} --runner", *GENERATION
    for form in FORMS:
        yield f"et-eval, form: {form}", f"et-eval --pte '{{form-{form}}}' --fresh", *CHOICES
    for name, flags in BEFORE_EXPORT.items():
        yield f"et-eval, {name}", f"et-eval --model {SMALL} -kv {flags} --fresh", *CHOICES
    yield "et-eval, pictures, choices", f"{SEE} -d see_choose", "--limit 2", "--limit 16"
    yield "et-eval, pictures, generation", f"{SEE} -d see_write", "--limit 2", "--limit 16"

    text = "et-generate --pte {et-360m} --n-predict 32 --prompt"
    yield "et-generate, text", text, "{text-1}", "{text-16}"
    yield "et-generate, a picture", f"et-generate --pte {{vlm-8da4w}} {ASK}", *TILES
    yield "et-generate `--reference`", f"et-generate --pte {{vlm-8da4w}} --reference {ASK}", *TILES
    yield "et-generate `--model`", f"et-generate --model {VISION} {ASK}", *TILES
    for call in "generate", "check":
        line = f"python answer {call} {{vlm-8da4w}} {{pictures}}"
        yield f"et-generate, Python `{call}`", line, "1", "4"

    yield "mnn-eval `--reference`", f"{MNN} --reference {LARGE}", *CHOICES
    again = "mnn-eval -m {mnn-135m} -d piqa --reference --report r.html"
    yield "mnn-eval `--report`, from the journal", again, "--limit 5", "--limit 300"
    four = [" ".join(f"{name}.{number}" for number in range(4)) for name in RESULTS]
    yield "edgewise compare", "edgewise compare", *four
    yield "edgewise compare `--report`", "edgewise compare --report r.html", *four

    for engine in "native", "openvino":
        xpu_gen = f"xpu-gen -m {{xpu-360m}} --engine {engine} --ignore-eos"
        yield f"xpu-gen, {engine}", f"{xpu_gen} --prompt", "{text-1}", "{text-32}"
        yield f"xpu-gen, {engine}, `--prompts-file`", f"{xpu_gen} --prompts-file", *PROMPTS
    yield "xpu-gen, Python `generate_many`", "python generate_many {xpu-360m}", *PROMPTS
    yield "batcher, `hf.generate`", f"python batch {LARGE}", *PROMPTS
    yield "batcher, `run` with no model", "python schedule", "100", "100000"


def run_line(line):
    program, *words = (word.format_map(inputs) for word in shlex.split(line))
    calls = [sys.executable, Path(__file__).resolve().with_name("feature_calls.py")]
    with tempfile.TemporaryDirectory() as scratch:
        command = [*(calls if program == "python" else [BIN / program]), *words]
        run = run_command(command, cwd=scratch)
        for file in Path(scratch).glob("results.json"):
            about = json.loads(file.read_text())["edgewise"]
            run.scoring = f"{about['tokens']['run']:,} tokens in {about['seconds']['score']:.1f} s"
    return run


def report(name, job, sizes):
    runs = [[job(size) for _ in range(args.repeats)] for size in sizes]
    medians = [statistics.median(run.seconds for run in some) for some in runs]
    cells = [name, *(f"{seconds:.{1 + (seconds < 1)}f}" for seconds in medians)]
    large = runs[1][0]
    cells += [f"{large.peak_mb:.0f}" if large.peak_mb else "", getattr(large, "scoring", "")]
    print(f"| {' | '.join(cells)} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="?", default="", help="a regular expression for the rows to run")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--work", type=Path, default=Path("build/bench-features"))
args = parser.parse_args()
inputs = Inputs(args.work.absolute())
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
os.environ |= {"XDG_CACHE_HOME": str(inputs.work / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}

print("| Feature | Small, s | Large, s | Peak MB | Scoring of the large |\n|---|---|---|---|---|")
for name, sizes in EXPORTS.items():
    if re.search(args.only, name):
        report(name, inputs.export, sizes)
for name, line, *sizes in rows():
    if re.search(args.only, name):
        if "journal" in name:
            " ".join(RESULTS).format_map(inputs)  # making them fills it
        report(name, run_line, [f"{line} {size}" for size in sizes])
if re.search(args.only, "limit"):
    scoring_limit.report(inputs)
