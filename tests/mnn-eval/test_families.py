import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import families
from edgewise_core.engine import Segment
from edgewise_core.errors import EdgewiseError
from edgewise_core.probes import probe_tokens
from edgewise_core.testing import all_logits
from edgewise_mnn_eval.backend import MnnBackend
from tiny_models import reference_logits, save_tiny_model, tiny_model, tiny_tokenizer


def assert_true_to(source, folder):
    """At 16 bits. The sources are in bfloat16, so nothing is rounded."""
    model = MnnBackend(folder).load(1)
    facts = model.engine.facts
    tokens = probe_tokens(facts, min(families.LENGTH, facts.context_length), seed=1)
    want = reference_logits(AutoModelForCausalLM.from_pretrained(source, dtype="float32"))(tokens)
    np.testing.assert_allclose(all_logits(model.engine, tokens), want, atol=0.01 * want.std())
    if facts.batches:
        half, got = len(tokens) // 2, []
        for start in 0, half:
            beside = Segment(0, [7], start // half, 0)
            segment = Segment(1, tokens[start : start + half], start, half)
            got.append(model.engine.forward_many([beside, segment]).copy())
        np.testing.assert_allclose(np.concatenate(got), want, atol=0.01 * want.std())
    return model


def test_the_docs_hold_the_table():
    page = families.DOCS.read_text()
    assert page == families.with_table(page), "run: python tests/families.py"


@pytest.mark.parametrize("name", families.works("mnn-export"))
def test_a_family_is_exported_truly(name, export, tmp_path):
    source, said = families.save_family(tmp_path / "source", name, dtype="bfloat16"), []
    model = assert_true_to(source, export(source, tmp_path / "mnn", bits=16, notify=said.append))
    assert bool(model.engine.facts.max_tree) == (
        name not in ("mistral-window", "qwen3-moe", "gemma3", "lfm2", "granite")
    )
    assert model.engine.facts.batches == bool(model.engine.facts.max_tree)
    assert any("within 256 tokens" in line for line in said) == (name == "phi4-mini")


@pytest.mark.parametrize("name", families.refused("mnn-export"))
def test_a_family_is_refused(name, export, tmp_path):
    source = families.save_family(tmp_path / "source", name)
    with pytest.raises(EdgewiseError, match=r"docs/models\.md"):
        export(source, tmp_path / "mnn")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        ("qwen3_moe", {**families.FAMILIES["qwen3-moe"].config, "norm_topk_prob": False}),
    ],
)
def test_a_feature_outside_the_table_is_exported_truly(kind, config, export, tmp_path):
    source = save_tiny_model(tmp_path / "source", kind, dtype="bfloat16", **config)
    assert_true_to(source, export(source, tmp_path / "mnn", bits=16))


@pytest.mark.parametrize("kind", ["cohere", "helium", "olmo2"])
def test_an_architecture_that_llmexport_takes_for_llama_is_refused(kind, export, tmp_path):
    source = save_tiny_model(tmp_path / "source", kind, head_dim=16)
    with pytest.raises(EdgewiseError, match=f"cannot write this {kind} model"):
        export(source, tmp_path / "mnn")


def test_gemma_3_with_an_image_encoder_gives_its_text_model(export, tmp_path):
    text = tiny_model("gemma3_text", **families.FAMILIES["gemma3"].config).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    source, said = tmp_path / "source", []
    AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(source)
    tiny_tokenizer(add_bos=True).save_pretrained(source)
    assert_true_to(source, export(source, tmp_path / "mnn", bits=16, notify=said.append))
    assert "Only the text model" in said[0]
    assert json.loads((tmp_path / "mnn/config.json").read_text())["precision"] == "normal"
    engine = MnnBackend(export(source, tmp_path / "8", bits=8, effort="quick")).load(1).engine
    tokens = probe_tokens(engine.facts, 32, seed=1)
    want = all_logits(MnnBackend(tmp_path / "mnn").load(1).engine, tokens)
    assert np.abs(all_logits(engine, tokens) - want).mean() < 0.05 * want.std()
