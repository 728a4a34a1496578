import re
import subprocess
import sys
from pathlib import Path

import pytest

from edgewise_batcher.hf._support import PACKED_TYPES

ROOT = Path(__file__).parents[2]
README = (ROOT / "packages/batcher/README.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", README, re.DOTALL)


@pytest.mark.parametrize("number", range(3))
def test_each_example_prints_what_it_says(number, capsys):
    assert len(EXAMPLES) == 3
    exec(EXAMPLES[number], {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"(?m)^# (.*)", EXAMPLES[number])


def test_the_import_and_the_first_example_load_no_torch():
    check = "import sys, edgewise_batcher.hf\nassert not {'torch', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", EXAMPLES[0] + check], check=True)


def test_the_docs_list_the_packed_architectures():
    page = (ROOT / "docs/batcher.md").read_text(encoding="utf-8")
    listed = page.partition("transformers' for:\n\n")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", listed)) == PACKED_TYPES
    assert f"T5 and {len(PACKED_TYPES) - 1} decoder-only" in README
