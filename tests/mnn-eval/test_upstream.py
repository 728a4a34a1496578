"""Folders that MNN's own exporter wrote."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import mnn_upstream
from edgewise_core.errors import ModelError
from edgewise_core.testing import check_engine
from edgewise_mnn_eval import evaluate
from edgewise_mnn_eval.backend import MnnBackend
from edgewise_mnn_eval.files.graph import is_quantised, weight_bytes
from edgewise_mnn_eval.files.upstream import check_runnable, recorded_source
from families import save_family
from tiny_models import reference_logits, save_tiny_model, tiny_model, tiny_tokenizer

FIXTURE = Path(__file__).parent / "fixtures/tiny-int4"


@pytest.fixture
def upstream(exporter, tmp_path):
    def export(source, **flags):
        exporter.call(functools.partial(mnn_upstream.export, **flags), source, tmp_path / "mnn")
        return tmp_path / "mnn"

    return export


@pytest.fixture
def source(tmp_path):
    return save_tiny_model(tmp_path / "source", dtype="bfloat16")


def loaded(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype="float32")


def test_a_graph_that_gives_only_the_last_row(upstream, source):
    backend = MnnBackend(upstream(source, last_row_only=True))
    model = backend.load(1)
    assert not model.engine.facts.all_rows
    check_engine(model.engine, reference_logits(loaded(source)), atol=2e-3)
    assert backend.source == str(source)
    assert (model.settings["arithmetic"], model.settings["activations"]) == ("float32", "float32")


def test_a_split_lora(upstream, source, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"lora_alpha": 8, "r": 4}')
    tuned, tensors = loaded(source), {}
    for number, layer in enumerate(tuned.model.layers):
        down, up = 0.1 * torch.randn(4, 64), 0.1 * torch.randn(64, 4)
        name = f"base_model.model.model.layers.{number}.self_attn.q_proj"
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        layer.self_attn.q_proj.weight.data += 2 * up @ down
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    folder = upstream(source, lora_path="adapter", lora_split=True)
    for name, right, words, recorded in [
        ("lora.mnn", tuned, "Running the LoRA lora.mnn", None),
        ("", loaded(source), "Running the base model", str(source)),
    ]:
        backend = MnnBackend(folder / name)
        model = backend.load(1)
        check_engine(model.engine, reference_logits(right), atol=2e-3)
        assert words in model.notices[0]
        assert backend.source == recorded
    shutil.copy(FIXTURE / "llm.mnn", folder / "other.mnn")
    with pytest.raises(ModelError, match=r"other\.mnn\.weight is missing"):
        MnnBackend(folder / "other.mnn").load(1)


@pytest.mark.parametrize(("name", "bits"), [("qwen3-moe", 4), ("gemma3", 8), ("lfm2", 16)])
def test_the_graph_reader_agrees_with_mnns_own_dump(upstream, tmp_path, name, bits):
    folder = upstream(save_family(tmp_path / "source", name), quant_bit=bits)
    dump = json.loads((folder / "llm.mnn.json").read_text())
    ops = dump["oplists"] + [op for graph in dump.get("subgraphs", []) for op in graph["nodes"]]
    ends = [sum(op.get("main", {}).get("external", [])) for op in ops]
    assert weight_bytes(folder / "llm.mnn") == max(ends)
    assert is_quantised(folder / "llm.mnn") == (bits < 16)


def test_heads_of_128_keep_tree_attention(upstream, tmp_path):
    folder = upstream(save_tiny_model(tmp_path / "source", "qwen3", head_dim=128))
    assert "attn_scale" in (folder / "llm_config.json").read_text()
    assert MnnBackend(folder).load(1).engine.facts.max_tree
    scaled = MnnBackend(folder, settings={"attn_scale": 0.09}).load(1)
    assert not scaled.engine.facts.max_tree


def test_text_tasks_on_a_vision_language_folder(upstream, tmp_path):
    rope = {"rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = tiny_model("qwen3", head_dim=16, num_hidden_layers=3).config.to_dict()
    text |= {"model_type": "qwen3_vl_text", "rope_parameters": {"rope_type": "default", **rope}}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0, 1, 2]}
    config = AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).to(torch.bfloat16)
    model.save_pretrained(source := tmp_path / "source")
    tiny_tokenizer().save_pretrained(source)
    folder = upstream(source)
    assert json.loads((folder / "llm_config.json").read_text())["is_visual"]
    found = evaluate(folder, "edgewise_quick_choice", limit=2, reference=True, workers=1)
    assert found["edgewise"]["reference"]["edgewise_quick_choice"]["kl"] < 1e-5


@pytest.mark.parametrize(
    ("kind", "flags", "cure"),
    [
        ("qwen3_5", {"fuse_linear_attn_gate": True}, "--disable_fuse_linear_attn_gate"),
        ("gemma3_text", {"transformer_c4": True}, "--disable_transformer_c4"),
        ("gemma4", {"fuse_linear_attn_gate": False}, "exporter of MNN 3.6.1"),
        ("qwen3", {"quant_bit": 3}, "--quant_bit 4"),
    ],
)
def test_a_graph_that_this_mnn_runs_wrongly_is_refused(kind, flags, cure, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "mnn")
    (folder / "export_args.json").write_text(json.dumps(flags))
    with pytest.raises(ModelError, match=f"export_args.json shows.*{cure}"):
        MnnBackend(folder, settings={"model_type": kind}).load(1)
    check_runnable(flags, kind, folder, "3.7.0", "aarch64")
    check_runnable(
        {"transformer_c4": True, "fuse_linear_attn_gate": True}, "qwen3", folder, "3.6.1", "x86_64"
    )


def test_only_a_source_that_is_surely_meant_is_used(tmp_path):
    cached = f"/home/a/.cache/huggingface/hub/models--Qwen--Qwen3-0.6B/snapshots/{'c' * 40}"
    found = recorded_source({"path": cached}, tmp_path)
    assert (found, found.revision) == ("Qwen/Qwen3-0.6B", "c" * 40)
    for args in ({"path": "models/Qwen3"}, {"path": "/gone"}, {"path": cached, "lora_path": "a"}):
        assert recorded_source({"dst_path": "./model", **args}, tmp_path) is None
