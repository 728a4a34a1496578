"""`edgewise eval` on an optimum-intel folder against lm-eval's openvino backend, whole commands.

Needs EDGEWISE_DATA_DIR, and an environment with optimum-intel, nncf, accelerate and lm-eval.
Usage: bench_xpu_eval.py --rival-python PYTHON [--model DIR] [--batch-sizes 1,4,16] [--repeats N]
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from measure import BIN, compare, run_command

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = "arc_challenge"

parser = argparse.ArgumentParser()
parser.add_argument("--rival-python", type=Path, required=True)
parser.add_argument("--model", type=Path, default=Path("build/bench/optimum-int4"))
parser.add_argument("--batch-sizes", default="1,4,16,32", help="The rival gets the fastest.")
parser.add_argument("--limit", default="200")
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()
model, data = args.model.resolve(), Path(os.environ["EDGEWISE_DATA_DIR"]).resolve()
python = args.rival_python.absolute()
scratch = Path((folder := tempfile.TemporaryDirectory()).name)
env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
env |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true", "NNCF_CI": "1"}
env.pop("PYTHONDONTWRITEBYTECODE", None)
if not model.exists():
    export = "export openvino --task text-generation-with-past --weight-format int4 --group-size 32"
    run_command([python.with_name("optimum-cli"), *export.split(), "-m", SOURCE, model], env=env)
env |= {"HF_HUB_OFFLINE": "1"}


def ours():
    options = f"-d {TASK} --limit {args.limit} --set device=cpu --log-samples --fresh".split()
    command = [BIN / "edgewise", "eval", model, *options, "-o", scratch / "ours.json"]
    return run_command(command, env=env | {"XDG_CACHE_HOME": str(scratch)})


def rival(batch_size):
    shutil.rmtree(scratch / "rival", ignore_errors=True)
    options = f"--tasks {TASK} --limit {args.limit} --batch_size {batch_size} --log_samples".split()
    command = [python, "-m", "lm_eval", "--model", "openvino", "--device", "cpu", *options]
    command += ["--model_args", f"pretrained={model}", "--output_path", scratch / "rival"]
    return run_command(command, env=env, cwd=data)


def answers(samples):
    ordered = sorted(samples, key=lambda one: one["doc_id"])
    return np.array([float(choice[0][0]) for one in ordered for choice in one["resps"]])


def agree(*_):
    mine = answers(json.loads((scratch / "ours.json").read_text())["samples"][TASK])
    (file,) = (scratch / "rival").rglob("samples_*.jsonl")
    gaps = np.abs(mine - answers(map(json.loads, file.read_text().splitlines())))
    print(f"  {len(gaps)} answers differ by {gaps.mean():.4f} nats, at most {gaps.max():.4f}")
    assert gaps.mean() < 0.02 and gaps.max() < 0.3


sizes = args.batch_sizes.split(",")
if len(sizes) > 1:
    seconds = {size: round(rival(size).seconds, 1) for size in sizes}
    print(f"The rival's seconds by batch size: {seconds}")
    sizes.sort(key=seconds.get)
print("| Work | edgewise eval | lm-eval openvino | Ratio (range) |\n|---|---|---|---|")
name = f"{TASK}, --limit {args.limit}; the rival at batch size {sizes[0]}"
compare(name, ours, lambda: rival(sizes[0]), agree, args.repeats)
