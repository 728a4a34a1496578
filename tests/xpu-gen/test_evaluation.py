"""`edgewise eval` on each kind of folder."""

import json
import pickle
import platform
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import edgewise_core
from edgewise_core.backend import Opening
from edgewise_core.errors import UsageError
from edgewise_core.testing import all_logits, check_engine
from edgewise_core.workers.cluster import moved, root_of
from edgewise_xpu_gen.backend import opener
from tiny_models import reference_logits
from xpu_models import edit_json, write

FIXTURES = Path(__file__).parent / "fixtures"
EXPORT, SOURCE = FIXTURES / "optimum-gpt2", FIXTURES / "optimum-gpt2-source"
QUICK = {"limit": 4, "workers": 1, "threads": 1}


def opened(folder, **settings):
    return opener(str(folder), Opening(settings={"device": "cpu", **settings}))


def test_a_checkpoint_is_claimed_only_when_an_engine_is_named(checkpoint, tmp_path):
    folder = checkpoint("llama")[0]
    assert opened(folder) is opened(tmp_path) is opened("some/hub-id") is None
    assert opened(tmp_path, engine="openvino") is None
    backend = pickle.loads(pickle.dumps(opened(folder, engine="openvino", bits=8)))
    assert (backend.path, backend.source) == (folder, str(folder))
    assert {"weights.bin", "tokenizer.json"} < {file.name for file in backend.files()}
    assert backend.load(1).settings["bits"] == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "low"}, "not a setting"),
        ({"bits": "4"}, "must be 4, 8"),
        ({"bits": 8}, "already converted to 4"),
        ({"cache_precision": "u2"}, "one of f32"),
        ({"activation_group": False}, "one of 0"),
        ({"engine": "native", "cache_precision": "u8"}, "engine=openvino"),
        ({"trust_remote_code": "no"}, "true or false"),
    ],
)
def test_wrong_settings(settings, message, converted):
    with pytest.raises(UsageError, match=message):
        opened(converted("llama", 4), **settings)


def test_settings_say_which_cache_ran(converted):
    for folder in converted("llama", 4), EXPORT:
        logits = set()
        for asked in None, "u8", "f32":
            model = opened(folder, engine="openvino", cache_precision=asked).load(1)
            assert model.settings["cache_precision"] == (asked or "f16")
            model.engine.forward([5, 6, 7], 0, 0)
            logits.add(model.engine.forward([8], 3, 1).tobytes())
        assert len(logits) == 3


def test_a_converted_folder_gets_a_float32_cache_on_arm(converted, monkeypatch):
    backend = opened(converted("llama", 4), engine="openvino")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert backend.load(1).settings["cache_precision"] == "f32"


def test_an_export_rewinds_and_runs_trees():
    engine = opened(EXPORT, cache_precision="f32").load(1).engine
    assert engine.facts.rewind and engine.facts.max_tree == 512
    check_engine(engine, reference_logits(AutoModelForCausalLM.from_pretrained(SOURCE)), atol=1e-4)


@pytest.mark.parametrize(("name", "shortcuts"), [("qwen3-vl", True), ("qwen3.5", False)])
def test_vision_language_exports_run_text(name, shortcuts):
    """Qwen3.5 has recurrent layers, so the probes must refuse it both rewind and trees."""
    folder = FIXTURES / f"optimum-{name}"
    engine = opened(folder, tokenizer=EXPORT, cache_precision="f32").load(1).engine
    assert engine.facts.rewind == bool(engine.facts.max_tree) == shortcuts
    got = all_logits(engine, random.Random(0).choices(range(3, 300), k=400))[[0, 5, 255, 256, 399]]
    np.testing.assert_allclose(got, np.load(f"{folder}-logits.npy"), atol=2e-4)
    check_engine(engine, atol=1e-4)


def test_a_tree_is_no_larger_than_a_window(tmp_path):
    edit_json(shutil.copytree(EXPORT, tmp_path / "copy") / "config.json", sliding_window=100)
    assert opened(tmp_path / "copy").load(1).engine.facts.max_tree == 100


def test_an_export_without_a_tokenizer_takes_its_sources(tmp_path):
    folder = shutil.copytree(EXPORT, tmp_path / "copy", ignore=shutil.ignore_patterns("token*"))
    backend = opener(str(folder), Opening(reference=str(SOURCE)))
    assert SOURCE / "tokenizer.json" in backend.files()


def kl_of(results):
    return max(task["kl"] for task in results["edgewise"]["reference"].values())


def test_a_converted_folder_against_its_recorded_source(converted, engine_name):
    settings = {"engine": engine_name, "device": "cpu"}
    results = edgewise_core.evaluate(
        converted("qwen3", 32), "edgewise_quick", reference=True, settings=settings, **QUICK
    )
    assert kl_of(results) < 1e-5


def test_an_export_against_its_source():
    results = edgewise_core.evaluate(EXPORT, "edgewise_quick", reference=str(SOURCE), **QUICK)
    assert kl_of(results) < 1e-4


@pytest.mark.data
def test_an_unquantised_folder_gives_the_scores_of_lm_eval(real_unquantised, engine_name, data_dir):
    results = edgewise_core.evaluate(
        real_unquantised,
        "arc_challenge",
        settings={"engine": engine_name, "device": "cpu"},
        data_dir=data_dir,
        log_samples=True,
        **QUICK | {"limit": 50},
    )
    got = [[a[0][0] for a in one["resps"]] for one in results["samples"]["arc_challenge"]]
    lines = (data_dir.parent / "reference/arc_challenge.jsonl").read_text().splitlines()
    expected = [json.loads(line)["loglikelihoods"] for line in lines]
    np.testing.assert_allclose(np.concatenate(got), np.concatenate(expected), atol=0.002, rtol=0)


@pytest.fixture(scope="module")
def real_unquantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    return write("HuggingFaceTB/SmolLM2-135M-Instruct", folder / "32", bits=32)


@pytest.mark.parametrize("kind", ["checkpoint", "converted", "export", "vision"])
def test_a_node_needs_only_the_backends_files(kind, checkpoint, converted, tmp_path):
    """As Ray copies them."""
    backend = {
        "checkpoint": lambda: opened(checkpoint("llama")[0], engine="openvino"),
        "converted": lambda: opened(converted("llama", 4), engine="openvino"),
        "export": lambda: opened(EXPORT),
        "vision": lambda: opened(FIXTURES / "optimum-qwen3-vl", tokenizer=EXPORT),
    }[kind]()
    root = root_of(backend)
    for file in backend.files():
        (copy := tmp_path / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    there = moved(backend, root, tmp_path)
    assert all(file.is_relative_to(tmp_path) for file in there.files())
    here, there = (one.load(1) for one in (backend, there))
    assert (here.tokenizer.stop_ids, here.tokenizer.chat) == (
        there.tokenizer.stop_ids,
        there.tokenizer.chat,
    )
    assert (all_logits(here.engine, [5, 6, 7]) == all_logits(there.engine, [5, 6, 7])).all()
