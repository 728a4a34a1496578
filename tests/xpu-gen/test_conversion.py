import json
import os
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from edgewise_core.errors import EdgewiseError, ModelError, UsageError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.files import cache_folder
from edgewise_xpu_gen import convert, load, resources
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.weights import conversion, layout
from edgewise_xpu_gen.weights.quantise import quantise
from xpu_models import LLAMA3_ROPE, edit_json, run_process, save_variant, write


@given(
    rows=st.integers(1, 70),
    columns=st.integers(1, 100),
    size=st.sampled_from([0, 1e-30, 0.02, 1, 6e4]),
    bits=st.sampled_from([4, 8, 32]),
)
def test_blocks_hold_the_matrix(rows, columns, size, bits):
    matrix = size * np.random.default_rng(rows).standard_normal((rows, columns), np.float32)
    values = layout.values(quantise(matrix, bits), bits)
    assert not values[rows:].any() and not values[:, columns:].any()
    step = 0 if bits == 32 else np.abs(matrix).max() / (2 ** (bits - 1) - 2) + 1e-5
    assert np.abs(values[:rows, :columns] - matrix).max() <= step


def test_the_search_beats_plain_rounding():
    matrix = np.random.default_rng(0).standard_normal((256, 32), np.float32)
    scale = np.take_along_axis(matrix, np.abs(matrix).argmax(1)[:, None], 1) / -8
    plain = np.clip(np.rint(matrix / scale), -8, 7) * scale
    searched = layout.values(quantise(matrix, 4), 4)
    errors = [(np.abs(matrix) * np.square(m - matrix)).sum() for m in (searched, plain)]
    assert errors[0] < 0.9 * errors[1]


def weights(folder):
    return (folder / "weights.bin").read_bytes()


def test_shards_chunks_and_threads_change_nothing(converted, tmp_path, monkeypatch):
    expected = weights(converted("moonlight", 4))
    save_variant(tmp_path / "in", "moonlight", max_shard_size="100KB")
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 3
    monkeypatch.setattr(conversion, "_CHUNK", 1)
    assert weights(write(tmp_path / "in", tmp_path / "out", threads=3)) == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_checkpoints(dtype, copy_of, tmp_path):
    folder = copy_of("llama")
    file = folder / "model.safetensors"
    narrow = {name: tensor.astype(dtype) for name, tensor in load_file(file).items()}
    save_file(narrow, file)
    first = write(folder, tmp_path / "narrow")
    save_file({name: tensor.astype(np.float32) for name, tensor in narrow.items()}, file)
    assert weights(first) == weights(write(folder, tmp_path / "wide"))


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_the_cache_is_keyed_by_content(copy_of, tmp_path):
    def place(folder, bits=4):
        notes = []
        return conversion.cached(Checkpoint.find(folder), bits, 1, notes.append), bool(notes)

    folder = copy_of("qwen2")
    first, _ = place(folder)
    assert first.parent == cache_folder("xpu-gen")
    assert place(shutil.copytree(folder, tmp_path / "twin")) == (first, False)
    assert place(folder, 8)[0] != first
    before = (folder / "model.safetensors").stat()
    change_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill(2))
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    second, _ = place(folder)
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert len({first, second, place(folder)[0]}) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_nothing_that_loads(number, checkpoint, tmp_path):
    before = f"import os\nos.fsync = lambda _: os.kill(os.getpid(), {int(number)})"
    done = run_process("xpu_convert", checkpoint("llama")[0], "-o", tmp_path / "out", before=before)
    assert done.returncode in (128 + number, -number)
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("xpu-gen.json"))
    assert number == signal.SIGKILL or not list(tmp_path.iterdir())


def test_an_existing_output_is_kept(checkpoint, converted, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="already exists"):
        convert(checkpoint("llama")[0], tmp_path)
    with pytest.raises(UsageError, match="already converted"):
        convert(converted("llama", 4), tmp_path / "again")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_current_folder_is_not_replaced(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="current folder"):
        convert(checkpoint("llama")[0], ".")


def test_too_large_is_refused_before_the_weights_are_read(copy_of, tmp_path, monkeypatch):
    folder = copy_of("llama")
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(EdgewiseError, match="of disk"):
        convert(folder, tmp_path / "new" / "out")
    monkeypatch.setattr(resources, "total_memory", lambda: 1000)
    with pytest.raises(EdgewiseError, match="of memory"):
        load(folder, device="cpu")


NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), f"no tensor {UP}"),
        (lambda t: t.update({UP: t[UP][:5]}), r"shape \[5, 64\], not \[128, 64\]"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), "is I8"),
        (lambda t: t.update({"model.norm.bias": t[NORM].copy()}), "no place for the tensor"),
        (lambda t: t[UP].put(7, np.nan), "NaN"),
        (lambda t: t[NORM].put(7, np.inf), "NaN or infinite"),
        (lambda t: t[UP].put(7, 1e9), "too large"),
    ],
)
def test_wrong_tensors_are_refused(change, message, copy_of, tmp_path):
    folder = copy_of("llama")
    change_tensors(folder, change)
    with pytest.raises(ModelError, match=message):
        convert(folder, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def test_cut_and_pickled_checkpoints_are_refused(copy_of, tmp_path):
    file = copy_of("llama") / "model.safetensors"
    os.truncate(file, 5000)
    with pytest.raises(ModelError, match="Download or copy it again"):
        convert(file.parent, tmp_path / "out")
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(ModelError, match="Pickled"):
        convert(file.parent, tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "weights.bin", 4096), "damaged"),
        (lambda folder: (folder / "weights.bin").unlink(), "damaged"),
        (lambda folder: edit_json(folder / "xpu-gen.json", bits=8), "damaged"),
        (lambda folder: edit_json(folder / "xpu-gen.json", weights={}), "damaged"),
        (lambda folder: edit_json(folder / "xpu-gen.json", format=3), "Upgrade"),
    ],
)
def test_a_damaged_folder_is_refused(damage, message, converted, tmp_path):
    folder = shutil.copytree(converted("llama", 4), tmp_path / "copy")
    damage(folder)
    with pytest.raises(ModelError, match=message):
        load(folder, device="cpu")


def config_of(checkpoint, name):
    return json.loads((checkpoint(name)[0] / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "gemma2"}, "gemma2"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "mrope": [1]}}, "'mrope'"),
        ("llama", {"attention_multiplier": 0.1}, "'attention_multiplier'"),
        ("llama", {"rope_interleaved": True}, "'rope_interleaved'"),
        ("llama", {"architectures": ["LlamaBidirectionalModel"]}, "Bidirectional"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
        ("llama", {"sliding_window": 8}, "'sliding_window'"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "sliding"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("moonlight", {"scoring_func": "softmax"}, "softmax"),
        ("moonlight", {"num_experts_per_tok": 9}, "from 1 to 8"),
        ("llama", {"num_key_value_heads": 3}, "divisor"),
        ("llama", {"rms_norm_eps": 10**400}, "a number from"),
        ("llama", {"hidden_size": "64"}, "whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 512"),
    ],
)
def test_features_that_are_not_implemented_are_refused(name, changes, message, checkpoint):
    with pytest.raises(ModelError, match=message):
        parse_config(config_of(checkpoint, name) | changes, strict=True)


def test_configs_in_the_spelling_of_transformers_4(checkpoint):
    new = config_of(checkpoint, "llama3-biased")
    scaling = dict(LLAMA3_ROPE)
    old = new | {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta")}
    old["rope_scaling"] = scaling
    ropes = [parse_config(config, strict=True).layers[0].rope for config in (old, new)]
    np.testing.assert_array_equal(ropes[0].frequencies, ropes[1].frequencies)
    # Qwen2's files name a window that they do not use.
    unused = {"layer_types": None, "use_sliding_window": False, "sliding_window": 8}
    layers = parse_config(config_of(checkpoint, "qwen2") | unused, strict=True).layers
    assert [layer.window for layer in layers] == [None, None]


def test_an_adapter_is_refused(copy_of, converted, tmp_path):
    for folder in copy_of("llama"), shutil.copytree(converted("llama", 4), tmp_path / "copy"):
        (folder / "adapter_config.json").write_text("{}")
        with pytest.raises(ModelError, match="merge_and_unload"):
            load(folder, device="cpu")


def test_a_cache_that_cannot_be_written_names_the_cure(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(EdgewiseError, match="XDG_CACHE_HOME"):
        load(checkpoint("llama")[0], device="cpu")
