"""What core itself costs. Needs EDGEWISE_DATA_DIR. Usage: bench_core.py [ROW...] [--repeats N]"""

import argparse
import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from edgewise_core.evaluation.journal import Journal
from measure import compare, run_command

HERE = Path(__file__).parent.resolve()
scratch = Path((folder := tempfile.TemporaryDirectory()).name)
env = {**os.environ, "XDG_CACHE_HOME": str(scratch), "PYTHONPATH": str(HERE)}


def evaluate(cost, *options, prefix=()):
    command = [sys.executable, HERE / "null_backend.py", str(cost), "--fresh", *options]
    return run_command([*prefix, *command, "-o", scratch / "results.json"], env=env)


def about():
    return json.loads((scratch / "results.json").read_text())["edgewise"]


def overhead():
    seconds = [evaluate(0).seconds for _ in range(args.repeats)]
    print(f"all of arc_challenge, outside the model: {statistics.median(seconds):.2f} s")


def journal():
    with contextlib.closing(Journal(print, scratch / "journal")) as store:
        started = time.perf_counter()
        for _ in range(5000):
            store.get(key := os.urandom(32))
            store.put(key, bytes(1200))
        print(f"journal: {(time.perf_counter() - started) / 5:.3f} ms a unit")


def scale():
    """57 subjects with five fixed examples each, as MMLU has."""
    dice = random.Random(0)
    words = ["x" * length for length in range(1, 40)]
    for questions in (246, 2460):
        tasks = scratch / f"tasks-{questions}"
        tasks.mkdir()
        for subject in range(57):
            data = tasks / f"{subject}.jsonl"
            rows = ({"q": " ".join(dice.choices(words[:8], k=110))} for _ in range(questions))
            data.write_text("\n".join(map(json.dumps, rows)))
            task = {
                "task": f"subject_{subject}",
                "dataset_path": "json",
                "dataset_kwargs": {"data_files": {"test": str(data)}},
                "test_split": "test",
                "description": " ".join(dice.choices(words[:8], k=550)) + " ",
                "output_type": "multiple_choice",
                "doc_to_text": "q",
                "doc_to_choice": words[:4],
                "doc_to_target": 0,
            }
            (tasks / f"{subject}.yaml").write_text(json.dumps(task))
        run = evaluate(0, "--include-path", tasks, "-d", "subject_*")
        units, scoring = about()["units"], about()["seconds"]["score"]
        print(
            f"{57 * 4 * questions:,} requests: {run.seconds:.1f} s, {run.peak_mb:.0f} MB, "
            f"{units:,} units, {1000 * scoring / units:.2f} ms a unit"
        )


def ray():
    """A two-minute run, at the cost for each token of a 135M model."""
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    work = [0.003, "-d", "ai2_arc", "--limit", "1300"]
    scores = []

    def side(*options):
        run = evaluate(*work, *options, prefix=isolated)
        scores.append(about()["per_document"])
        return run

    def agree(*_):
        assert scores[-1] == scores[-2]

    evaluate(0, "-d", "ai2_arc", "--ray", "local", prefix=isolated)
    print(f"Ray: {1000 * about()['seconds']['score'] / about()['units']:.2f} ms a unit")
    compare("local pool, against Ray", side, lambda: side("--ray", "local"), agree, args.repeats)


def sketch():
    """KL from sketches against exact KL, for a model with weights rounded to 8 and 4 bits."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from edgewise_core import logits
    from edgewise_core.scoring import sketch as sketches

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pages = Path(os.environ["EDGEWISE_DATA_DIR"], "EleutherAI/wikitext_document_level")
    text = json.loads(next((pages / "wikitext-2-raw-v1/test.jsonl").open()))["page"]
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1024]

    @torch.inference_mode()
    def run(bits):
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        for weight in (p for p in model.parameters() if bits and p.ndim == 2):
            blocks = weight.view(-1, 64)
            step = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            blocks.copy_((blocks / step).round() * step)
        return model(ids).logits[0].numpy()

    source = run(None)
    kept = [sketches.sketch(row, logits.log_normaliser(row)[0]) for row in source]
    for bits in (8, 4):
        rows = run(bits)
        exact = logits.kl_divergence(source, rows)
        pairs = zip(kept, rows, strict=True)
        near = np.array([sketches.sketched_kl(k, r, logits.log_normaliser(r)[0]) for k, r in pairs])
        errors = [f(near) / f(exact) - 1 for f in (np.mean, lambda x: np.percentile(x, 99), np.max)]
        print(
            f"{bits} bits, KL {exact.mean():.4f}: error of mean, 99% and max "
            f"{', '.join(f'{error:+.1%}' for error in errors)}; "
            f"of one token, median {np.median(abs(near - exact) / (exact + 1e-9)):.1%}"
        )


ROWS = {row.__name__: row for row in (overhead, journal, scale, ray, sketch)}
parser = argparse.ArgumentParser()
parser.add_argument("rows", nargs="*", default=list(ROWS))
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()
for row in args.rows:
    ROWS[row]()
