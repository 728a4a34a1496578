"""Which models the packed path is proven to run as `generate` does."""

from typing import Any

# Each is compared with `generate` in tests/batcher/test_hf.py.
PACKED_TYPES = frozenset(
    {
        "gemma",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "gptj",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "starcoder2",
        "t5",
    }
)


def fallback_reason(model: Any) -> str | None:
    """Why `model` runs in length-sorted `generate` batches; None if it gets the packed path."""
    config = model.config
    if config.model_type not in PACKED_TYPES:
        return f"the {config.model_type} architecture is not tested on the packed path"
    if not type(model).__module__.startswith("transformers.models."):
        return f"{type(model).__name__} is not transformers' own class"
    if not (config.is_encoder_decoder or model.is_backend_compatible()):
        return f"this transformers cannot replace the attention of {type(model).__name__}"
    if rope_follows_length(config):
        return "its RoPE frequencies depend on the length of the sequence"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        return "its attention is not causal"
    if config.model_type == "t5" and str(model.dtype) == "torch.float16":
        return "T5 in float16 clamps its activations by batch"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights are on several devices"
    for name, module in model.named_modules():
        # Such code may expect one sequence in each row. transformers' own hooks only record.
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        foreign = any(
            not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks
        )
        if foreign or "forward" in vars(module):
            return f"{name or 'the model'} has a hook or a replaced forward method"
    return None


def rope_follows_length(config: Any) -> bool:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [
        entry.get("rope_type") or "" for entry in (rope, *rope.values()) if isinstance(entry, dict)
    ]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
