"""The table behind the grades' limits, for exports of one source.

For each: the figures of a check's first 19 texts, and how many of arc_easy's first questions it
answers otherwise than its source. The journal keeps the source's part, so that runs once for all,
and a run that is stopped goes on where it was. It needs the Hub, or EDGEWISE_DATA_DIR.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from edgewise_core.backend import Opening
from edgewise_core.check.measure import Yardstick
from edgewise_core.results.grades import grade_of
from edgewise_core.runtimes import open_model
from edgewise_core.source.backend import SourceBackend
from measure import BIN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source")
parser.add_argument("models", nargs="+")
parser.add_argument("--questions", type=int, default=120, help="0 leaves the answers out")
args = parser.parse_args()


def answers(model):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        words = ["-d", "arc_easy", "--limit", str(args.questions), "--reference", args.source]
        command = [BIN / "edgewise", "eval", model, *words, "-o", output]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode not in (0, 3):
            raise SystemExit(done.stderr)
        task = json.loads(output.read_text())["edgewise"]["reference"]["arc_easy"]
    accuracy = task["metrics"]["acc,none"]
    return f"{task['changed'] / args.questions:.0%}", accuracy["to_wrong"], accuracy["to_right"]


# It leaves out a check's replies and its search for causes, which change none of these figures.
stick = Yardstick(SourceBackend(args.source), long=True)
print("| Export | KL | Grade | Other top token | Perplexity | Answers changed | Lost | Won |")
for model in args.models:
    measured = stick.measure(open_model(model, Opening(scoring=False, reference=args.source)))
    ours = np.concatenate([one.ours for one in measured.samples])
    theirs = np.concatenate([one.theirs for one in measured.samples])
    cells = [
        f"{measured.kl:.2g}",
        "broken" if measured.broken else grade_of(measured.kl),
        f"{np.mean(ours['best'] != theirs['best']):.0%}",
        f"{np.expm1(np.mean(theirs['logprob'] - ours['logprob'])):+.1%}",
        *(answers(model) if args.questions else ("not run", "", "")),
    ]
    print(f"| {model} | {' | '.join(map(str, cells))} |", flush=True)
