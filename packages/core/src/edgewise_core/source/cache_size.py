"""The size of a model's KV cache."""

from collections.abc import Mapping
from typing import Any


def cache_values(config: Mapping[str, Any]) -> int:
    """How many keys and values a token leaves in all layers, by a Hugging Face text config."""

    def first(*names: str) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), 0)

    heads = first("num_attention_heads", "n_head", "n_heads", "num_heads")
    width = first("head_dim", "d_kv") or first("hidden_size", "n_embd", "d_model") // max(heads, 1)
    kinds = config.get("layer_types")
    layers = first("num_decoder_layers", "num_hidden_layers", "n_layer", "n_layers")
    if isinstance(kinds, list):  # convolutions and linear attention keep a state of one size
        layers = sum(kind in ("full_attention", "sliding_attention", "attention") for kind in kinds)
    return 2 * layers * width * (first("num_key_value_heads") or heads) if heads else 0
