"""What llmexport drops from a model, put back from the modules that transformers built.

llmexport reads a few keys of a config and takes the rest for Llama's. Anything that is not mended
here fails the proof.
"""

import copy
import math
from typing import Any

import torch

_SLIDING, _FULL = "sliding_attention", "full_attention"


def true_context(config: Any) -> int | None:
    """longrope turns every position anew once a text passes the trained length. No cache can."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def repair(exporter: Any, source: Any) -> None:
    """`exporter` is llmexport's, loaded from the transformers model `source`."""
    model, config = exporter.model, source.config
    _windows(exporter, config)
    _rope(model, source.model)
    _scales(exporter, source)
    for block in model.blocks:
        if getattr(block.mlp, "is_moe", False):
            block.mlp.norm_topk_prob = getattr(config, "norm_topk_prob", True)
    if context := true_context(config):
        exporter.llm_config["max_position_embeddings"] = context


def _windows(exporter: Any, config: Any) -> None:
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or [_SLIDING] * config.num_hidden_layers
    sliding = [number for number, kind in enumerate(kinds) if kind == _SLIDING]
    if window and sliding and (window < (true_context(config) or math.inf) or _FULL in kinds):
        # MNN makes a window's mask only for "mix".
        values = {"attention_type": "mix", "sliding_window": window}
        exporter.llm_config.update(values)
        exporter.config.update({**values, "sliding_attn_layers": sliding})


def _rope(model: Any, decoder: Any) -> None:
    theirs = decoder.rotary_emb

    def rotary(prefix: str) -> Any:
        ours = copy.deepcopy(model.rotary)
        ours.theta = getattr(theirs, f"{prefix}inv_freq").float()
        ours.attention_scaling = getattr(theirs, f"{prefix}attention_scaling")
        ours.is_scaled = ours.attention_scaling != 1
        return ours

    kinds = [kind for kind in (_SLIDING, _FULL) if hasattr(theirs, f"{kind}_inv_freq")]
    if len(kinds) == 2:
        model.rotary_full = rotary(f"{_FULL}_")
    model.rotary = rotary(f"{kinds[0]}_" if kinds else "")
    for block, layer in zip(model.blocks, decoder.layers, strict=True):
        if not getattr(getattr(layer, "self_attn", None), "use_rope", True):
            block.self_attn.rotary = None


def _scales(exporter: Any, source: Any) -> None:
    model, config = exporter.model, source.config
    # In float32: transformers rounds Gemma's scale to the weights' type.
    scale = getattr(source.model.embed_tokens, "scalar_embed_scale", None)
    if scale := scale or getattr(config, "embedding_multiplier", None):
        model.scale_emb = float(scale)
    if (multiplier := getattr(config, "residual_multiplier", 1)) != 1:
        for block in model.blocks:
            block.scale_depth = multiplier * math.sqrt(len(model.blocks))
    if (divisor := getattr(config, "logits_scaling", 1)) != 1:
        norm = model.final_layernorm
        norm.weight = torch.nn.Parameter(norm.weight / divisor)
    usual = exporter.config.head_dim**-0.5
    attention = (getattr(block.self_attn, "attn_scaling", None) for block in model.blocks)
    exporter.llm_config.pop("attn_scale", None)
    if not math.isclose(scale := next(filter(None, attention), usual), usual):
        exporter.llm_config["attn_scale"] = scale
