import contextlib
import dataclasses
import json
import os
import subprocess
import sys

import pytest

from bench_backend import PROMPT_SECONDS, STEP_SECONDS, OwnLoopBackend, SleepingBackend
from edgewise_core.bench.loop import Lap
from edgewise_core.bench.run import Plan, bench, shapes, summarise
from edgewise_core.bench.timing import Measured
from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError, UsageError, silent
from edgewise_core.results import file, schema, speeds


@pytest.fixture
def timed(tmp_path):
    def run(kind, spec, **plan):
        (path := tmp_path / "model.json").write_text(json.dumps(spec))
        plan = Plan(**{"threads": [1], "new_tokens": 4, "repeats": 3, **plan})
        return file.parse(schema.as_json(bench(kind(path), plan, silent)), "the results")

    return run


def test_any_engine_is_timed_warm_and_past_its_stop_token(timed):
    results = timed(SleepingBackend, {}, prompt_tokens=[96, 32], repeats=5)
    short, long = results.edgewise.bench
    assert (short.prompt_tokens, long.prompt_tokens) == (32, 96)
    for row in short, long:
        assert (row.new_tokens, row.repeats, row.threads) == (4, 5, 1)
        # A sleep can only be late. Cold, the rates would be 0.62 and 0.5 of these.
        assert 0.7 < row.spread["prefill_tokens_per_s"][1] * PROMPT_SECONDS <= 1
        assert 0.7 < row.spread["decode_tokens_per_s"][1] * STEP_SECONDS <= 1
        assert row.first_token_seconds * row.prefill_tokens_per_s == pytest.approx(
            row.prompt_tokens
        )
        assert row.load_seconds > 0.1
        assert row.peak_memory_mb - row.memory_before_load_mb == pytest.approx(
            row.prompt_tokens + 4, abs=4
        )
    assert results.edgewise.model.runtime == "sleeper"


def test_the_runtimes_own_loop_is_preferred(timed):
    results = timed(OwnLoopBackend, {}, prompt_tokens=[8, 16], threads=[2, 1])
    rows = results.edgewise.bench
    assert [(row.threads, row.prompt_tokens) for row in rows] == [(1, 8), (1, 16), (2, 8), (2, 16)]
    assert [row.prefill_tokens_per_s for row in rows] == [1000, 1000, 2000, 2000]
    assert {(row.loop, row.decode_tokens_per_s) for row in rows} == {("its own loop", 50)}
    assert "Medians of its own loop" in speeds.summary(results)


@pytest.mark.parametrize(("fault", "why"), [("unfit", "eight is too few"), ("crash", "SIGABRT")])
def test_one_row_that_it_cannot_run_moves_all_rows_to_ours(timed, fault, why):
    results = timed(OwnLoopBackend, {"fault": fault}, prompt_tokens=[8, 16], new_tokens=1)
    assert [row.loop for row in results.edgewise.bench] == ["Edgewise's loop"] * 2
    assert why in speeds.summary(results)


def test_a_damaged_model_is_not_timed(timed):
    with pytest.raises(ModelError, match="NaN"):
        timed(OwnLoopBackend, {"logit": float("nan")})


def test_a_busy_machine_is_named(timed):
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
        results = timed(SleepingBackend, {}, prompt_tokens=[32], repeats=5)
    assert results.edgewise.bench[0].busy
    assert "too busy" in speeds.summary(results)


def test_medians_spreads_and_doubts():
    laps = [Lap(seconds, 1.0, 20) for seconds in [1.0, 0.1, 9.0, *[1.0] * 4, *[2.0] * 4]]
    fields = {"loop": "", "load_seconds": 1, "cold": True, "memory_before": 0, "processors": 4}
    quiet = Measured(laps=laps, peaks=[2**20], others=0.1, **fields)
    row = summarise(quiet, 100, 4)
    assert (row.prefill_tokens_per_s, row.spread["prefill_tokens_per_s"]) == (100, (50, 100))
    assert (row.decode_tokens_per_s, row.peak_memory_mb, row.busy) == (20, 1, False)
    assert "repeats differ" in speeds.doubts([row])[0]
    steady = dataclasses.replace(quiet, laps=laps[:1], others=1.0)
    assert summarise(steady, 100, 4).busy
    assert speeds.doubts([summarise(steady, 100, 1)]) == []
    crowded = summarise(dataclasses.replace(steady, others=0), 100, 8)
    assert "8 threads waited" in speeds.doubts([crowded])[0]


@pytest.mark.parametrize(
    ("facts", "want"),
    [
        ({}, ([128, 512, 1024], 32)),
        ({"context_length": 1057}, ([128, 512, 1024], 32)),
        ({"context_length": 1024}, ([128, 512], 32)),
        ({"context_length": 128}, ([64], 32)),
        ({"context_length": 3}, ([1], 1)),
        ({"context_length": 512, "cached": False}, ([128, 256], 2)),
    ],
)
def test_defaults_fit_the_context(facts, want):
    assert shapes(Plan(), Facts(vocab_size=9, **facts)) == want


def test_a_prompt_that_does_not_fit_is_refused():
    with pytest.raises(UsageError, match="context of 512"):
        shapes(Plan(prompt_tokens=[16, 480]), Facts(vocab_size=9, context_length=512))
