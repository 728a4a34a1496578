import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgewise_core.testing import check_engine
from tiny_models import VOCAB_SIZE, tiny_tokenizer


def test_the_guide_to_adding_a_runtime_gives_a_working_tool(tmp_path):
    guide = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    (tmp_path / "bigram.py").write_text(guide.split("```python\n")[1].split("```")[0])
    table = np.random.default_rng(0).standard_normal((VOCAB_SIZE, VOCAB_SIZE), np.float32)
    np.save(tmp_path / "table.npy", table)
    (tokenizer := tiny_tokenizer()).save_pretrained(tmp_path)
    check_engine(runpy.run_path(tmp_path / "bigram.py")["BigramEngine"](table), table.__getitem__)

    command = [sys.executable, "-c", "import bigram; bigram.main()", "table.npy", "--log-samples"]
    subprocess.run(command, cwd=tmp_path, check=True)
    sample = json.loads((tmp_path / "results.json").read_text())["samples"]["edgewise_quick_text"][
        0
    ]
    ids = [1, *tokenizer.encode(sample["target"])]
    logprobs = table - np.log(np.exp(table).sum(1, keepdims=True))
    assert sample["resps"][0][0] == pytest.approx(logprobs[ids[:-1], ids[1:]].sum())
