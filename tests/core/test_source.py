import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from edgewise_core.errors import ModelError
from edgewise_core.source.backend import SourceBackend
from edgewise_core.source.engine import TransformersEngine
from edgewise_core.source.model import SourceModel
from edgewise_core.testing import all_logits, check_engine
from families import FAMILIES, save_family
from tiny_models import VOCAB_SIZE, reference_logits, save_tiny_model, tiny_tokenizer

TOKENS = list(range(3, 60))


def narrowed(folder, dtype=torch.bfloat16):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "wide", dtype=dtype)
    model.save_pretrained(folder)
    return folder


def table_type_if_exact(folder):
    mapped, plain = (SourceModel(folder, 1, how).model for how in ("all", "none"))
    ours, theirs = TransformersEngine(mapped), TransformersEngine(plain)
    assert ours.facts == theirs.facts
    np.testing.assert_array_equal(all_logits(ours, TOKENS), all_logits(theirs, TOKENS))
    return mapped.get_input_embeddings().weight.dtype


@pytest.mark.parametrize("family", FAMILIES)
def test_mapped_weights_give_the_bits_of_float32(tmp_path, family):
    save_family(tmp_path / "wide", family, hidden_size=96 if family != "phi4-mini" else 64)
    assert table_type_if_exact(narrowed(tmp_path)) == torch.bfloat16


def test_so_do_float16_matrices_that_are_widened_in_parts(tmp_path):
    save_family(tmp_path / "wide", "llama", intermediate_size=9000, mlp_bias=True)
    assert table_type_if_exact(narrowed(tmp_path, torch.float16)) == torch.float16


def test_a_model_that_would_round_is_loaded_in_float32(tmp_path):
    save_tiny_model(tmp_path / "mamba/wide", "mamba")  # it casts to the type of its head
    assert table_type_if_exact(narrowed(tmp_path / "mamba")) == torch.float32
    save_tiny_model(tmp_path / "wide")
    weights = load_file(file := narrowed(tmp_path) / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    save_file(weights | {"model.norm.weight": torch.rand(64)}, file, {"format": "pt"})
    assert table_type_if_exact(tmp_path) == torch.float32


def test_attention_keeps_its_soft_cap(tmp_path):
    save_family(tmp_path, "gemma2", attn_logit_softcapping=2.0)
    eager = transformers.Gemma2ForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    check_engine(SourceBackend(str(tmp_path)).load(1).engine, reference_logits(eager), atol=3e-4)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_a_vision_language_model_scores_text(tmp_path, kind):
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    text = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"head_dim": 16, "vocab_size": VOCAB_SIZE, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=sizes | text | {"rope_parameters": rope},
        vision_config=sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.bfloat16().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    plain = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    engine = SourceBackend(str(tmp_path)).load(1).engine
    assert engine.facts.rewind
    assert not engine.facts.pictures
    check_engine(engine, reference_logits(plain), atol=3e-4)


@pytest.mark.parametrize(("kind", "message"), [("new", "not know"), ("vit", "cannot continue")])
def test_a_source_that_cannot_run_gets_one_message(tmp_path, kind, message):
    (save_tiny_model(tmp_path) / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(ModelError, match=message):
        SourceModel(tmp_path, 1)
