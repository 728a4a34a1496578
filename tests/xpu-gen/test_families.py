"""Our columns of the family table, and the published configs' other features."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3ForConditionalGeneration

import families
from edgewise_core.engine import Segment
from edgewise_core.errors import ModelError
from edgewise_core.testing import all_logits
from edgewise_xpu_gen import convert
from edgewise_xpu_gen.backend import open_model
from edgewise_xpu_gen.model.config import parse_config
from tiny_models import reference_logits, tiny_tokenizer
from xpu_models import edit_json, unsettle, write

COLUMN = "xpu-convert, native"
TOKENS = random.Random(0).choices(range(320), k=families.LENGTH)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MORE = {
    "qwen3 yarn": ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "deepseek yarn": (
        "moonlight",
        {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 1.0}},
    ),
    "qwen2 window": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3-moe dense layer": ("qwen3-moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "gemma3 scale": ("gemma3", {"query_pre_attn_scalar": 20}),
}
CASES = {name: (name, {}) for name in families.works(COLUMN)} | MORE


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The transformers model, and its unquantised conversion."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        source = families.save_family(folder / "source", CASES[name][0], **CASES[name][1])
        model = unsettle(AutoModelForCausalLM.from_pretrained(source))
        model.save_pretrained(source)
        return model, write(source, folder / "converted", bits=32)

    return make


def engine_of(folder, engine_name):
    return open_model(folder, engine=engine_name, device="cpu").load(1).engine


def expected_logits(model):
    """Each row as `generate` would get it, which for longrope depends on the length so far."""
    logits = reference_logits(model)(TOKENS)
    if switch := getattr(model.config, "original_max_position_embeddings", None):
        logits[:switch] = reference_logits(model)(TOKENS[:switch])
    return logits


@pytest.mark.parametrize("name", CASES)
def test_a_family_matches_transformers(name, case, engine_name):
    model, folder = case(name)
    got = all_logits(engine_of(folder, engine_name), TOKENS)
    np.testing.assert_allclose(got, expected_logits(model), atol=1e-3)


@pytest.mark.parametrize("name", ["phi4-mini", "gemma3"])
def test_steps_batches_and_rewinds_cross_a_switch_or_a_window(name, case, engine_name):
    model, folder = case(name)
    engine, expected = engine_of(folder, engine_name), expected_logits(model)
    engine.forward_many([Segment(1, TOKENS[:250], 0, 0)])
    calls = [(250, 5), (255, 1), (256, 1), (257, 120), (377, 1), (300, 2), (200, 3), (203, 90)]
    for step, (start, count) in enumerate(calls):
        beside = Segment(0, TOKENS[step : step + 1], step, 1)
        got = engine.forward_many([Segment(1, TOKENS[start : start + count], start, count), beside])
        rows = [*range(start, start + count), step]
        np.testing.assert_allclose(got, expected[rows], atol=1e-3, err_msg=str(start))


@pytest.mark.parametrize("length", [0, 100, 256, 290])
def test_a_shared_prefix_takes_its_side_of_the_switch(length, case, engine_name):
    model, folder = case("phi4-mini")
    engine, expected = engine_of(folder, engine_name), expected_logits(model)
    for start in 0, 150:
        engine.forward_many([Segment(1, TOKENS[start : start + 150], start, 0)])
    engine.share_prefix(2, 1, length)
    steps = [
        Segment(2, TOKENS[length : length + 1], length, 1),
        Segment(1, TOKENS[300:301], 300, 1),
    ]
    np.testing.assert_allclose(engine.forward_many(steps), expected[[length, 300]], atol=1e-3)


@pytest.mark.parametrize("name", families.refused(COLUMN))
def test_other_families_are_refused(name, tmp_path):
    with pytest.raises(ModelError, match="optimum-cli"):
        convert(families.save_family(tmp_path / "source", name), tmp_path / "out")


def test_gemma_3_with_pictures_and_the_spelling_of_transformers_4(tmp_path, engine_name):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text = sizes | {
        "vocab_size": 320,
        "head_dim": 16,
        "initializer_range": 0.2,
        "sliding_window": 96,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 500,
    }
    vision = sizes | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=json.loads(json.dumps(text)),
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    model = unsettle(Gemma3ForConditionalGeneration(config).eval())
    model.save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", text_config=text | {"model_type": "gemma3_text"})
    engine = engine_of(write(tmp_path / "source", tmp_path / "out", bits=32), engine_name)
    np.testing.assert_allclose(
        all_logits(engine, TOKENS), reference_logits(model)(TOKENS), atol=1e-3
    )


@pytest.mark.parametrize("name", families.works(COLUMN))
def test_defaults_are_those_of_transformers(name):
    """Leaving out a key that has its default changes nothing, or is refused."""
    kind = families.FAMILIES[name].model_type
    whole = json.loads(AutoConfig.for_model(kind).to_json_string(use_diff=False))

    def meaning(config):
        parsed = parse_config(config, strict=True)
        layers = [(rope and rope.frequencies.tolist(), window) for rope, window in parsed.layers]
        # Another number of heads gives tensors of another shape, which are refused.
        return vars(parsed) | {"layers": layers, "kv_heads": None}

    expected, compared = meaning(whole), 0
    for key in whole:
        try:
            got = meaning({k: v for k, v in whole.items() if k != key})
        except ModelError:
            continue
        assert got == expected, key
        compared += 1
    assert compared > 15
