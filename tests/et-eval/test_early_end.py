"""Calls that leave out the output layer, and what the planner reads from a file."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from edgewise_core.cursor import Cursor
from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_core.probes import probe_tokens
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.engine.probes import skipping_is_exact
from edgewise_et_eval.pte import early_end, layout, runtime
from lm_requests import ask

FIXTURES = Path(__file__).with_name("fixtures")
PTE = FIXTURES / "format-1" / "model.pte"


def rows(engine, length, count):
    return engine.forward(probe_tokens(engine.facts, length, seed=1), 0, count).copy()


@pytest.mark.parametrize("threads", [1, 2])
def test_skipping_leaves_the_output_alone_and_later_logits_the_same(threads):
    before, model = PTE.read_bytes(), open_file(PTE).load(threads)
    engine, tokens = model.engine, probe_tokens(model.engine.facts, 40, seed=1)
    assert model.settings["skips_logits"]
    skipped = rows(engine, 40, 3)
    # A view of the runtime's buffer, less the start, which the layers use too.
    output = engine.forward([5], 0, 1)[0, 160:]
    kept = output.copy()
    engine.forward([6], 0, 0)
    np.testing.assert_array_equal(output, kept)
    engine.without_logits = None
    engine.forward(tokens[:37], 0, 0)
    np.testing.assert_allclose(
        skipped, engine.forward(tokens[37:], 37, 3), atol=1e-5 * (threads - 1)
    )
    assert PTE.read_bytes() == before


def test_a_prompt_ends_in_the_same_bits_with_and_without_skipping():
    engine = open_file(PTE).load(1).engine
    engine.amend(max_call=16)
    tokens = probe_tokens(engine.facts, 47, seed=2)
    skipped = Cursor(engine).last_row(tokens, 0).copy()
    engine.without_logits = None
    np.testing.assert_array_equal(skipped, Cursor(engine).last_row(tokens, 0))


def test_forks_give_the_bits_of_one_worker():
    texts = [(f"{n} words that are said before the answer:", " yes") for n in range(40)]

    def scores(workers):
        with EdgewiseLM(open_file(PTE), workers=workers, threads=1, fresh=True) as lm:
            found = ask(lm, "loglikelihood", *texts)
            assert (lm._remote._forks and lm._remote._forks.obstacle) is None
            return found

    assert scores(2) == scores(1)


def test_an_end_that_comes_too_early_is_caught(monkeypatch):
    real = layout.ending
    monkeypatch.setattr(layout, "ending", lambda *args: real(*args)._replace(needed=3))
    model = open_file(PTE).load(1)
    assert "skips_logits" not in model.settings
    assert skipping_is_exact(model.engine, contextlib.nullcontext)


def test_other_systems_and_no_share_run_whole_calls(monkeypatch):
    assert open_file(PTE, share=False).load(1).engine.without_logits is None
    runtime.native()
    monkeypatch.setattr(early_end, "sys", type("sys", (), {"platform": "darwin"}))
    engine = open_file(PTE).load(1).engine
    assert engine.without_logits is None
    assert rows(engine, 40, 3).shape[0] == 3


def test_a_file_that_keeps_state_at_its_end_is_not_cut():
    assert layout.ending(FIXTURES / "optimum-gemma3" / "model.pte", "forward") is None


def test_the_cache_is_read_from_the_file(tmp_path):
    from edgewise_core.source.cache_size import cache_values
    from edgewise_core.source.checkpoint import Checkpoint

    config, sizes = Checkpoint.find(PTE.parent).text_config, layout.sizes(PTE, None)
    assert (sizes.per_token, sizes.row) == (4 * cache_values(config), 4 * config["vocab_size"])
    assert sizes.planned > 63 * (sizes.per_token + sizes.row)
    for length in 0, 30, 3000:
        (tmp_path / "cut.pte").write_bytes(PTE.read_bytes()[:length])
        assert layout.sizes(tmp_path / "cut.pte", None) == (0, 0, 0)
