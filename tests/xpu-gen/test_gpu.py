"""What is decided about a GPU, with the CPU in its place."""

import dataclasses
import os
import shutil
from collections import Counter

import numpy as np
import pytest

from edgewise_core.engine import Segment
from edgewise_core.errors import ModelError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.testing import all_logits, check_engine
from edgewise_xpu_gen import gpu
from edgewise_xpu_gen.backend import open_model
from edgewise_xpu_gen.ov import graph, runtime
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from xpu_models import edit_json

MARK = "DisablePrecisionConversion_0"


@pytest.fixture
def has_gpu(monkeypatch):
    """In this process alone, so that the worker which tries the GPU fails."""

    def plug(memory=2**33, matrix_units=True):
        monkeypatch.setattr(runtime, "intel_gpu", lambda: "GPU")
        monkeypatch.setattr(runtime, "describe", lambda _: ("Test", memory, matrix_units))

    return plug


def choice(folder, **options):
    notes = []
    return open_model(folder, notify=notes.append, **options), " ".join(notes)


def test_experts_stay_off_a_gpu_that_would_expand_them(has_gpu, converted):
    folder = converted("moonlight", 4)
    model = ConvertedFolder(folder)
    needs = [
        gpu.converted_need(gpu.Gpu("", 0, units), model.inventory, 4, model.size, 512)
        for units in (True, False)
    ]
    experts = 2 * 8 * 3 * 64 * 32
    assert needs[0] == model.size + experts // 64 + 512 * 3 * 4 * (24 + 16) * 2
    assert needs[1] - needs[0] == 2 * experts - experts * 18 // 32 - experts // 64
    has_gpu(memory=needs[0], matrix_units=False)
    backend, notes = choice(folder)
    assert (backend.device, backend.engine) == ("cpu", "native") and "every expert" in notes
    with pytest.raises(ModelError, match="of memory there"):
        choice(folder, device="xpu")


def test_an_exports_experts_are_counted_as_the_gpu_holds_them(checkpoint):
    model = Checkpoint.find(checkpoint("moonlight")[0])
    small, expanded = (gpu.exported_need(gpu.Gpu("", 0, u), model, 1000) for u in (True, False))
    assert small > 1000 and expanded - small == 2 * 8 * 3 * 64 * 32 * 3 // 2


@pytest.mark.parametrize("name", ["moonlight", "deepseek-grouped"])
def test_a_gpus_graph_marks_its_routers_and_nothing_before_them(name, converted):
    network, _ = graph.build(ConvertedFolder(converted(name, 4)), 1, for_gpu=True)
    marked, others = Counter(), Counter()
    for node in network.get_ops():
        (marked if MARK in node.get_rt_info() else others)[node.get_type_name()] += 1
    assert (marked["MatMul"], marked["Sigmoid"]) == (2, 2)
    assert marked["TopK"] and not others["TopK"] and not marked["ReduceMean"]
    model = open_model(converted(name, 4), device="cpu", engine="openvino").load(1)
    assert model.settings["router_precision"] == "f32"


def test_a_gpu_that_fails_is_left_for_the_cpu_and_not_tried_again(has_gpu, converted):
    has_gpu()
    for first in True, False:
        backend, notes = choice(converted("qwen2", 4))
        assert backend.device == "cpu" and "has no Intel GPU" in notes
        assert ("Comparing" in notes) == first


def test_a_gpu_that_passes_gets_one_worker(has_gpu, converted, monkeypatch):
    has_gpu()
    monkeypatch.setattr(gpu, "_trial", lambda *_: "passed")
    backend, _ = choice(converted("mistral", 4))
    assert (backend.device, backend.engine, backend.most_workers) == ("xpu", "openvino", 1)


def test_the_trial_tells_rounding_from_garbage_and_survives_a_crash(converted, tmp_path):
    def on(folder, **options):
        return open_model(folder, device="cpu", engine="openvino", **options)

    folder = converted("llama", 4)
    exact = on(folder, cache_precision="f32", activation_group=0)
    gpu.check_answers(on(folder), exact, "", print, retry=False)
    wrong = shutil.copytree(folder, tmp_path / "wrong")
    config = ConvertedFolder(wrong).path / "xpu-gen.json"
    edit_json(config, config=exact.model.config | {"rope_parameters": {"rope_theta": 1.1}})
    with pytest.raises(gpu.UnfitError, match="differ from the CPU's"):
        gpu.check_answers(on(wrong), exact, "", print, retry=False)

    class Crash:
        def __reduce__(self):
            return os.abort, ()

    crashing = dataclasses.replace(on(wrong), source=Crash())
    with pytest.raises(gpu.UnfitError, match="the process that tried it"):
        gpu.check_answers(crashing, exact, "", print, retry=True)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_absurd_logits_are_blamed_on_the_gpu(value, monkeypatch):
    monkeypatch.setattr(gpu, "_in_worker", lambda rows: np.full((8, 5), rows, np.float32))
    assert "absurdly large" in gpu._trial(value, 0)


@pytest.mark.parametrize("cause", ["It gave NaN", "It could not load (Bad size. See f(x). Sorry)"])
def test_a_gpus_failure_comes_without_advice_about_the_files(cause, monkeypatch):
    def fail(_):
        raise ModelError(f"{cause}. Its weights are damaged. Export it again.")

    monkeypatch.setattr(gpu, "_in_worker", fail)
    assert gpu._trial(0, 0) == f"it failed: {cause}"


@pytest.mark.parametrize("name", ["llama", "moonlight"])
def test_a_gpus_graph_and_padding_change_no_logits(name, converted, monkeypatch):
    def engine():
        floats = {"cache_precision": "f32", "activation_group": 0}
        return open_model(converted(name, 4), device="cpu", **floats).load(1).engine

    plain, build, sizes = engine(), graph.build, set()
    monkeypatch.setattr(graph, "build", lambda *given, for_gpu: build(*given, for_gpu=True))
    padded = engine()
    padded.runner.pad_and_warm()
    check_engine(padded, lambda tokens: all_logits(plain, tokens), atol=1e-4)
    prompts = [Segment(slot, [5 + slot] * (30 + slot), 0, 1) for slot in range(5)]
    for segments in prompts, [Segment(slot, [9], 30 + slot, 1) for slot in range(5)]:
        got = padded.forward_many(segments)
        np.testing.assert_allclose(got, plain.forward_many(segments), atol=1e-4)
        sizes |= {padded.runner._request.get_tensor(port).size for port in ("input_ids", "wanted")}
    assert sizes == {256, 8}
