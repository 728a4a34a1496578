"""The source model under the transformers that ipex-llm needs."""

import json

import pytest
import torch
import transformers

from edgewise_core.source.backend import SourceBackend
from edgewise_core.testing import check_engine
from tiny_models import reference_logits, save_tiny_model


@pytest.mark.parametrize(("kind", "rewinds"), [("llama", True), ("gemma2", False)])
def test_a_folder_that_transformers_5_saved_keeps_its_rope(tmp_path, kind, rewinds):
    save_tiny_model(tmp_path, kind, rope_theta=50.0, head_dim=16, sliding_window=8)
    auto = transformers.AutoModelForCausalLM
    auto.from_pretrained(tmp_path, torch_dtype=torch.bfloat16).save_pretrained(tmp_path / "in")
    (tmp_path / "in/model.safetensors").replace(tmp_path / "model.safetensors")
    expected = reference_logits(auto.from_pretrained(tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = SourceBackend(str(tmp_path)).load(1).engine
    assert engine.facts.rewind == rewinds
    check_engine(engine, expected, atol=3e-4)
