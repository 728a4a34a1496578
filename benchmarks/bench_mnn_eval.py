"""mnn-eval against MNN's own method, whole commands. Needs EDGEWISE_DATA_DIR.

Usage: bench_mnn_eval.py [ROW...] [--repeats N] [--model DIR]
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from edgewise_core.system import machine
from edgewise_core.system.hub import model_folder
from edgewise_mnn_eval.export.write import export
from measure import BIN, compare, run_command

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Task, limit and shots.
ROWS = {
    "arc": ("arc_challenge", 200, 0),
    "arc-5": ("arc_challenge", 25, 5),
    "mmlu-5": ("mmlu_anatomy", 80, 5),
    "ceval": ("ceval-valid", 4, 0),
    "wikitext": ("wikitext", 2, 0),
    "gsm8k": ("gsm8k", 6, 5),
}

parser = argparse.ArgumentParser()
parser.add_argument("rows", nargs="*", default=[*ROWS, "reference", "source"])
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--model", type=Path, default=Path("build/bench/mnn-int4"))
args = parser.parse_args()
model, data = args.model.resolve(), Path(os.environ["EDGEWISE_DATA_DIR"]).resolve()
if not model.exists():
    export(SOURCE, model, bits=4)
source = model_folder(SOURCE)
scratch = Path((folder := tempfile.TemporaryDirectory()).name)
env = {**os.environ, "XDG_CACHE_HOME": str(scratch), "HF_HUB_OFFLINE": "1"}
env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
env.pop("PYTHONDONTWRITEBYTECODE", None)


def mnn_eval(task, limit, shots, *extra):
    options = f"-d {task} --limit {limit} -f {shots} --max-length 2048 --log-samples".split()
    command = [BIN / "mnn-eval", "-m", model, *options, "-o", scratch / "ours.json", *extra]
    return run_command(command, env=env)


def read(name):
    return json.loads((scratch / name).read_text())


def against_mnn(task, limit, shots):
    scoring = []

    def rival(limit=limit, *memory):
        script = Path(__file__).with_name("mnn_rival.py").resolve()
        numbers = map(str, [limit, shots, machine.cores()])
        command = [sys.executable, script, model, source, task, *numbers, scratch / "rival.json"]
        return run_command([*command, *memory], env=env, cwd=data)

    def answers():
        ours, theirs = read("ours.json"), read("rival.json")
        mine = [a[0] for rows in ours["samples"].values() for one in rows for a in one["resps"]]
        other = [a[0] for name in ours["samples"] for one in theirs["answers"][name] for a in one]
        return mine, other

    @functools.cache
    def exact_texts_agree():
        """With int8 activations, other call boundaries soon lead a greedy text elsewhere. Without
        them, in a run that is not timed, every character must agree."""
        mnn_eval(task, 3, shots, "--fresh", "--exact")
        rival(3, "normal")
        mine, other = answers()
        assert all(mine)
        assert mine == other, (mine, other)

    def agree(*_):
        seconds = read("ours.json")["edgewise"]["seconds"]["score"]
        scoring.append(read("rival.json")["scoring"] / seconds)
        mine, other = answers()
        if isinstance(mine[0], str):
            lengths = [sum(map(len, texts)) for texts in (mine, other)]
            assert max(lengths) < 1.5 * min(lengths), "one side wrote far more than the other"
            exact_texts_agree()
        else:
            mine, other = (np.array(x).reshape(len(x), -1)[:, 0] for x in (mine, other))
            assert np.abs(mine - other).mean() < max(1.5, 0.01 * np.abs(other).mean())

    name = f"{task}, {shots}-shot, --limit {limit}"
    compare(name, lambda: mnn_eval(task, limit, shots, "--fresh"), rival, agree, args.repeats)
    print(f"  scoring alone: {statistics.median(scoring):.2f}x")


def cached_reference():
    """A run with the source's results cached, against a plain one."""
    row, serial = ROWS["arc"], iter(range(1, 100))

    def run(*extra):
        # A setting that does nothing on x86, so that the model's own work is never reused.
        return mnn_eval(*row, "--set", f"cpu_sme_core_num={next(serial)}", *extra)

    run("--reference", source)
    compare("plain, against --reference", run, lambda: run("--reference", source),
            lambda *_: None, args.repeats)  # fmt: skip


def source_pass():
    """The source model through our tree, against lm-eval's hf backend."""
    script = Path(__file__).with_name("source_pass.py").resolve()

    def side(name):
        return lambda: run_command([sys.executable, script, name, source, "200"], env=env, cwd=data)

    def agree(ours, theirs):
        a, b = (json.loads(run.stdout.splitlines()[-1]) for run in (ours, theirs))
        np.testing.assert_allclose(a["answers"], b["answers"], atol=2e-3)
        print(f"  loading and scoring alone: {a['seconds']:.1f} s and {b['seconds']:.1f} s")

    compare("source pass, 200 questions", side("ours"), side("hf"), agree, args.repeats)


print("| Work | mnn-eval | Rival | Ratio (range) |\n|---|---|---|---|")
for row in args.rows:
    others = {"reference": cached_reference, "source": source_pass}
    others[row]() if row in others else against_mnn(*ROWS[row])
