"""The table behind the grades' limits. Usage: check_grades.py SOURCE QUESTIONS MODEL...

For each export: its check, and how many of arc_easy's first QUESTIONS it answers otherwise than its
source does. It needs the Hub, or EDGEWISE_DATA_DIR.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import BIN

source, questions, *models = sys.argv[1:]


def edgewise(*words):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        command = [BIN / "edgewise", *words, "--reference", source, "--threads", "1", "-o", output]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode not in (0, 3):
            raise SystemExit(done.stderr)
        return json.loads(output.read_text())["edgewise"]


print("| Export | KL | Grade | Other top token | Perplexity | Answers changed | Lost | Won |")
for model in models:
    check = edgewise("check", model)["check"]
    ran = edgewise("eval", model, "-d", "arc_easy", "--limit", questions, "--workers", "1")
    task = ran["reference"]["arc_easy"]
    accuracy = task["metrics"]["acc,none"]
    cells = [
        f"{check['kl']:.2g}",
        check["grade"],
        f"{1 - check['top1']:.0%}",
        f"{check['ppl_ratio'] - 1:+.1%}",
        f"{task['changed'] / int(questions):.0%}",
        accuracy["to_wrong"],
        accuracy["to_right"],
    ]
    print(f"| {model} | {' | '.join(map(str, cells))} |", flush=True)
