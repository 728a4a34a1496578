import json
import shutil
from pathlib import Path

import pytest

from edgewise_core.backend import Opening
from edgewise_core.bench.run import Plan, bench
from edgewise_core.errors import silent
from edgewise_core.runtimes import open_model


@pytest.fixture
def timed(tmp_path):
    def run(file, length):
        """With a vocabulary of whole characters, as a random model writes any byte."""
        shutil.copy(file, tmp_path)
        for name in "tokenizer.json", "tokenizer_config.json":
            shutil.copy(file.with_name(name), tmp_path)
        words = json.loads((tmp_path / "tokenizer.json").read_text())
        words["model"]["vocab"] = {
            piece if piece.replace("Ġ", "").isascii() else f"w{number}": number
            for piece, number in words["model"]["vocab"].items()
        }
        (tmp_path / "tokenizer.json").write_text(json.dumps(words))
        backend = open_model(tmp_path / file.name, Opening(scoring=False, share=False))
        plan = Plan(prompt_tokens=[length], threads=[1], new_tokens=6, repeats=3)
        return bench(backend, plan, silent).edgewise

    return run


def test_the_runner_is_timed_on_a_prompt_of_several_calls(timed):
    about = timed(Path(__file__).parent / "fixtures/format-1/model.pte", 40)
    (row,) = about.bench
    assert about.model.notices == []
    assert (row.loop, row.new_tokens) == ("ExecuTorch's C++ runner", 6)
    assert row.prefill_tokens_per_s > row.decode_tokens_per_s > 0
    # torch, which the bindings link, is most of the process and no part of the load.
    assert row.memory_before_load_mb > 0.7 * row.peak_memory_mb


def test_a_prompt_that_the_runner_cuts_wrongly_goes_through_the_module(timed, models):
    about = timed(models.pte("last"), 20)
    assert (about.bench[0].loop, about.bench[0].new_tokens) == ("Edgewise's loop", 6)
    assert "ExecuTorch's runner fails on this file" in about.model.notices[-1]
