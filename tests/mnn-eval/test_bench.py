import json
import shutil
from pathlib import Path

import pytest

from edgewise_core.backend import Opening
from edgewise_core.bench.run import Plan, bench
from edgewise_core.errors import silent
from edgewise_core.runtimes import open_model
from edgewise_core.workers.process import Process, by_name

FIXTURE = Path(__file__).parent / "fixtures/tiny-int4"


def shipped(tmp_path, /, **settings):
    folder = shutil.copytree(FIXTURE, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return open_model(folder, Opening(scoring=False, share=False))


def timed(backend):
    plan = Plan(prompt_tokens=[100], threads=[1], new_tokens=300, repeats=3)
    return bench(backend, plan, silent).edgewise


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {"2": 100}},  # which would stop at once
        {"sampler_type": "penalty", "chunk": 32},
        {"sampler_type": "temperature", "temperature": 100, "use_mmap": True, "tmp_path": "app"},
    ],
)
def test_mnns_own_loop_runs_every_token_with_the_shipped_settings(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (row,) = timed(shipped(tmp_path, **settings)).bench
    assert (row.loop, row.new_tokens) == ("MNN's own loop", 300)
    assert row.prefill_tokens_per_s > row.decode_tokens_per_s > 0
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_worker_holds_what_the_app_would(tmp_path):
    worker = Process(1)
    backend = shipped(tmp_path, chunk=32)
    worker.call(by_name, "edgewise_core.bench.timing", "measure", backend, True, 1, 8, 2, 3)
    modules = worker.call(eval, "list(__import__('sys').modules)")
    worker.close()
    assert not {"torch", "jinja2", "scipy", "datasets", "lm_eval.api.task"} & set(modules)


def test_speculation_is_left_off_and_named(tmp_path):
    about = timed(shipped(tmp_path, speculative_type="lookahead"))
    assert about.bench[0].loop == "Edgewise's loop"
    assert "speculative_type=lookahead" in about.model.notices[-1]
