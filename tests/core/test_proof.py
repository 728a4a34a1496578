"""The proof, with transformers standing in for an exporter that misreads one thing."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from edgewise_core.errors import EdgewiseError
from edgewise_core.source.engine import TransformersEngine
from edgewise_core.source.proof import prove
from edgewise_core.source.twin import twin_config
from families import FAMILIES

SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 24,
    "vocab_size": 128256,
    "eos_token_id": [128001, 128009],
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
LLAMA3 = {"model_type": "llama", **SIZES, **FAMILIES["llama3"].config}
WINDOWED = {"model_type": "mistral", **SIZES, "sliding_window": 4096}
GEMMA3 = {"model_type": "gemma3_text", **SIZES, "sliding_window": 512, "sliding_window_pattern": 6}
SMOLLM3 = {"model_type": "smollm3", **SIZES, "no_rope_layers": [1, 1, 1, 0] * 6}
GRANITE = {"model_type": "granite", **SIZES, "residual_multiplier": 0.22}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
PHI = {"model_type": "phi3", **SIZES, "original_max_position_embeddings": 4096}


def run(config, **misread):
    def build(twin, _):
        values = json.loads((twin / "config.json").read_text()) | misread
        changed = AutoConfig.for_model(**values)
        model = AutoModelForCausalLM.from_pretrained(twin, config=changed, dtype="float32")
        return TransformersEngine(model)

    prove(config, build, exporter=f"our {list(misread)}", cure="Use another.")


@pytest.mark.parametrize(
    ("config", "misread", "words"),
    [
        (LLAMA3, {"rope_parameters": {"rope_theta": 5e5}}, "RoPE.*rope_parameters"),
        (WINDOWED, {"sliding_window": None}, "longer than the sliding window.*window=4096"),
        (GEMMA3, {"sliding_window_pattern": 7}, "RoPE or its attention"),
        (SMOLLM3, {"no_rope_layers": [1] * 4}, "RoPE.*no_rope_layers"),
        (GRANITE, {"residual_multiplier": 1.0}, "first token's.*residual_multiplier=0.22"),
        (
            PHI | {"rope_scaling": LONGROPE},
            {"rope_scaling": LONGROPE | {"long_factor": [1.0] * 32}},
            "RoPE.*rope_scaling",
        ),
    ],
)
def test_a_misread_feature_is_named_every_time(config, misread, words):
    for _ in range(2):
        with pytest.raises(EdgewiseError, match=f"{words}.*Use another"):
            run(config, **misread)


def test_a_proof_is_kept_for_its_config_alone():
    def fail(*_):
        raise RuntimeError("no such layer")

    run(LLAMA3)
    prove(LLAMA3, fail, exporter="our []", cure="")
    with pytest.raises(EdgewiseError, match="no such layer"):
        prove(LLAMA3 | {"rms_norm_eps": 0.1}, fail, exporter="our []", cure="")


def test_a_twin_keeps_the_heads_width_and_one_layer_of_each_kind():
    experts = {"model_type": "deepseek_v3", **SIZES, "first_k_dense_replace": 3}
    seeing = {"model_type": "gemma3", "text_config": GEMMA3}
    twins = [twin_config(config) for config in (LLAMA3, GEMMA3, SMOLLM3, experts, seeing)]
    assert [twin["num_hidden_layers"] for twin in twins] == [2, 6, 4, 4, 6]
    assert twins[2]["hidden_size"] // twins[2]["num_attention_heads"] == 64


def test_an_unknown_architecture_is_refused():
    with pytest.raises(EdgewiseError, match="unheard_of model: transformers cannot"):
        run({"model_type": "unheard_of"})
