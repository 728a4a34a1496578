"""Damaged files give a model or one message, soon and in little memory."""

import contextlib
import json
import shutil
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_xpu_gen import load
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.weights.kinds import converted_size, find_model
from edgewise_xpu_gen.weights.tensors import Tensors
from fuzzing import capped, damaged_bytes, damaged_json


@pytest.fixture(scope="module", params=["llama3-biased", "moonlight"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    target = tmp_path_factory.mktemp("damaged")

    def make(folder):
        shutil.rmtree(target)
        return shutil.copytree(folder, target)

    return make


def damage_json_file(draw, path):
    path.write_text(json.dumps(damaged_json(draw, json.loads(path.read_text()))))


@settings(max_examples=150)
@given(data=st.data(), part=st.sampled_from(["config", "header", "bytes"]))
def test_checkpoints(name, checkpoint, copy, data, part):
    folder = copy(checkpoint(name)[0])
    file = folder / "model.safetensors"
    content = file.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    if part == "config":
        damage_json_file(data.draw, folder / "config.json")
    elif part == "header":
        header = json.dumps(damaged_json(data.draw, json.loads(content[8:end]))).encode()
        file.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
    else:
        file.write_bytes(damaged_bytes(data.draw, content, end))
    with capped(), contextlib.suppress(EdgewiseError):
        model, _ = find_model(folder)
        assert converted_size(model, 4) > 0
        opened = Tensors(model)
        for weight in opened.inventory.weights.values():
            assert opened.rows(weight, 0, weight.rows).size == weight.rows * (weight.columns or 1)


@settings(max_examples=80)
@given(data=st.data(), part=st.sampled_from(["config", "manifest", "weights"]))
def test_converted_folders(name, converted, copy, data, part):
    """On the native engine, where a wrong size would become a wrong address."""
    load(converted(name, 4), engine="native", threads=1)
    folder = copy(converted(name, 4))
    manifest, weights = folder / "xpu-gen.json", folder / "weights.bin"
    if part == "config":
        content = json.loads(manifest.read_text())
        content["config"] = damaged_json(data.draw, content["config"])
        manifest.write_text(json.dumps(content))
    elif part == "manifest":
        damage_json_file(data.draw, manifest)
    else:
        weights.write_bytes(damaged_bytes(data.draw, weights.read_bytes()))
    with capped(), contextlib.suppress(EdgewiseError):
        assert load(folder, engine="native", threads=1).generate("Hi").tokens


def test_a_config_too_large_to_list_is_refused(checkpoint):
    config = json.loads((checkpoint("moonlight")[0] / "config.json").read_text())
    heads = {"num_attention_heads": 1024, "num_key_value_heads": 1024, "v_head_dim": 4096}
    with pytest.raises(ModelError, match="v_head_dim"):
        parse_config(config | heads)
