"""The model families that people ship, and what each exporter and engine does with them.

Each package's tests run its own columns. `python tests/families.py` rewrites the table in
docs/models.md.
"""

import copy
import re
from pathlib import Path
from typing import NamedTuple

from tiny_models import save_tiny_model

WINDOW = 96
LENGTH = 400
"""Tokens enough to pass every family's window and trained length, and to show a wrong RoPE."""
DOCS = Path(__file__).parents[1] / "docs/models.md"


class Family(NamedTuple):
    title: str
    model_type: str
    features: str
    config: dict
    """The published config's features. Sizes, windows and trained lengths are made small."""
    add_bos: bool = False


def _rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


_TIED = {"tie_word_embeddings": True}
_UNTIED = {"tie_word_embeddings": False}
_GEMMA = {
    "head_dim": 32,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_activation": "gelu_pytorch_tanh",
    **_TIED,
}

FAMILIES = {
    "llama": Family("Llama 2, SmolLM2", "llama", "plain RoPE", _rope(1e5) | _TIED),
    "llama3": Family(
        "Llama 3.1, 3.2",
        "llama",
        "`llama3` RoPE",
        _rope(
            5e5,
            "llama3",
            factor=32.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=8192,
        )
        | {"head_dim": 64, "max_position_embeddings": 131072, **_TIED},
        add_bos=True,
    ),
    "mistral": Family(
        "Mistral 0.3",
        "mistral",
        "untied head",
        _rope(1e6) | {"sliding_window": None, **_UNTIED},
        add_bos=True,
    ),
    "mistral-window": Family(
        "Mistral 0.1",
        "mistral",
        "a window in every layer",
        _rope(1e4) | {"sliding_window": WINDOW, **_UNTIED},
        add_bos=True,
    ),
    "qwen2": Family(
        "Qwen2.5",
        "qwen2",
        "biases, a window that is switched off",
        _rope(1e6) | {"sliding_window": WINDOW, "use_sliding_window": False, **_TIED},
    ),
    "qwen3": Family(
        "Qwen3",
        "qwen3",
        "normed queries and keys, heads of 128",
        _rope(1e6) | {"head_dim": 128, **_TIED},
    ),
    "qwen3-moe": Family(
        "Qwen3-MoE",
        "qwen3_moe",
        "experts",
        _rope(1e6)
        | {
            "head_dim": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
            **_UNTIED,
        },
    ),
    "gemma2": Family(
        "Gemma 2",
        "gemma2",
        "soft caps, windows",
        _rope(1e4)
        | _GEMMA
        | {
            "query_pre_attn_scalar": 32,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        add_bos=True,
    ),
    "gemma3": Family(
        "Gemma 3",
        "gemma3_text",
        "two RoPE bases, windows",
        _GEMMA
        | {
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            },
        },
        add_bos=True,
    ),
    "phi4-mini": Family(
        "Phi-4-mini",
        "phi3",
        "`longrope`, partial rotation, fused matrices",
        _rope(
            1e4,
            "longrope",
            partial_rotary_factor=0.75,
            short_factor=[1.0] * 6,
            long_factor=[1.0, 2.4, 5.9, 14.4, 32.1, 47.8],
            original_max_position_embeddings=256,
        )
        | {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 256,
            "max_position_embeddings": 8192,
            "sliding_window": 262144,
            **_TIED,
        },
    ),
    "lfm2": Family(
        "LFM2",
        "lfm2",
        "short convolutions",
        _rope(1e6) | {"layer_types": ["conv", "full_attention"], "conv_L_cache": 3, **_TIED},
        add_bos=True,
    ),
    "smollm3": Family(
        "SmolLM3",
        "smollm3",
        "layers without RoPE",
        _rope(5e6) | {"no_rope_layers": [1, 0], **_TIED},
    ),
    "granite": Family(
        "Granite 3",
        "granite",
        "four multipliers",
        _rope(1e7)
        | {
            "attention_multiplier": 0.0625,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "logits_scaling": 8.0,
            **_TIED,
        },
    ),
    "gpt2": Family("GPT-2", "gpt2", "learned positions", _TIED),
    "moonlight": Family(
        "Moonlight, DeepSeek-V3",
        "deepseek_v3",
        "latent attention, experts",
        _rope(5e4)
        | {
            "num_key_value_heads": 4,
            "q_lora_rank": None,
            "kv_lora_rank": 32,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 8,
            "v_head_dim": 16,
            "first_k_dense_replace": 1,
            "n_routed_experts": 8,
            "n_shared_experts": 2,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.446,
            **_UNTIED,
        },
    ),
}

# For each column, the families that it refuses and what to use instead. All others work.
REFUSED = {}
REFUSED["mnn-export"] = {
    "gemma2": "MNN's attention has no soft cap; use Gemma 3",
    "gpt2": "use a later family",
    "moonlight": "use xpu-convert",
}
REFUSED["xpu-convert, native"] = REFUSED["xpu-convert, OpenVINO"] = dict.fromkeys(
    ["gemma2", "lfm2", "gpt2"], "use optimum-intel"
)
REFUSED["et-export"] = {
    "qwen3-moe": "use mnn-export",
    "gemma2": "use Gemma 3",
    "lfm2": "use mnn-export",
    "gpt2": "use a later family",
    "moonlight": "use xpu-convert",
}


def works(column):
    return [name for name in FAMILIES if name not in REFUSED[column]]


def refused(column):
    return list(REFUSED[column])


def save_family(folder, name, **overrides):
    """Write the family's tiny random model as a Hugging Face folder, and return the folder."""
    family = FAMILIES[name]
    settings = copy.deepcopy(family.config) | overrides
    return save_tiny_model(folder, family.model_type, add_bos=family.add_bos, **settings)


def with_table(page):
    """docs/models.md's text with its first table made from this file."""
    rows = [["Family", "What sets it apart", *REFUSED], ["---"] * (2 + len(REFUSED))]
    for name, family in FAMILIES.items():
        cells = [f"refused: {no[name]}" if name in no else "works" for no in REFUSED.values()]
        rows.append([family.title, family.features, *cells])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(^\|.*\n)+", lambda _: table, page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    DOCS.write_text(with_table(DOCS.read_text()))
