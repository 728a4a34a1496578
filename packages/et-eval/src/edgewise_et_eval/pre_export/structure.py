"""What a Hugging Face config asks of a decoder, or why it cannot be had. No weight is read."""

from dataclasses import dataclass
from typing import Any

from edgewise_core.errors import ModelError, UsageError, reason
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.vision import gallery

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "granite", "gemma3_text")
DEFAULT_LENGTH = 2048
CURE = "Export it with optimum-executorch or ExecuTorch's own tools, and give et-eval the .pte."
# Merged models carry stray keys, so these only explain a type that is refused anyway.
_OTHER_TYPES = {
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "short convolutions": ("conv_L_cache",),
    "learned positions": ("n_positions",),
}
_LACKING = {
    "soft caps on its logits": ("attn_logit_softcapping", "final_logit_softcapping"),
    "attention that looks ahead": ("use_bidirectional_attention",),
    "biases in its MLP": ("mlp_bias",),
    "weights that are quantised already": ("quantization_config",),
}


@dataclass(frozen=True, kw_only=True)
class Block:
    """All that shapes the graph of a layer."""

    dim: int
    hidden_dim: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    rotary_dim: int
    norm_eps: float
    qkv_bias: bool
    qk_norm: bool
    post_norms: bool
    """Attention's and the MLP's results are normed too, as in Gemma."""
    gelu: bool
    query_scale: float
    """Beside the usual one over the root of `head_dim`."""
    residual_scale: float


@dataclass(frozen=True, kw_only=True)
class Structure:
    config: Any
    sees: bool
    length: int
    block: Block
    windows: list[int | None]
    """For each layer; None where it sees the whole context."""
    ropes: list[str | None]
    """For each layer, the kind of its rotary embedding; None where it has none."""
    embedding_scale: float
    logit_scale: float

    def beyond_upstream(self) -> str | None:
        """A feature that et-export has and ExecuTorch's own transformer lacks."""
        block = self.block
        scales = block.query_scale, block.residual_scale, self.embedding_scale, self.logit_scale
        window = max(size or 0 for size in self.windows)
        features = {
            "norms after attention": block.post_norms,
            "the activation GELU": block.gelu,
            "multipliers": set(scales) != {1},
            f"a sliding window (--max-length {window} stays inside it)": window,
        }
        return next((name for name, present in features.items() if present), None)


def describe(checkpoint: Checkpoint, length: int | None) -> Structure:
    """`length` is the context; by default DEFAULT_LENGTH, or the model's own if that is less."""
    whole = _read_config(checkpoint)
    config, kind = whole.get_text_config(), whole.get_text_config().model_type
    if kind not in MODEL_TYPES:
        raise _refusal(f"a decoder of type {kind}")
    gemma = kind == "gemma3_text"
    activation = config.hidden_activation if gemma else config.hidden_act
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise _refusal(f"the activation {activation}")
    if getattr(config, "attention_bias", False):
        raise _refusal("a bias in its attention output")
    length = _length(config, length)

    count, heads = config.num_hidden_layers, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    window = (kind not in ("llama", "granite") and config.sliding_window) or length
    kinds = (getattr(config, "layer_types", None) or ["sliding_attention"] * count)[:count]
    # In SmolLM3's `no_rope_layers`, 1 means that the layer does rotate.
    rotates = getattr(config, "no_rope_layers", [1] * count)
    granite = config.to_dict() if kind == "granite" else {}
    score_scale = config.query_pre_attn_scalar**-0.5 if gemma else head_dim**-0.5
    share = config.rope_parameters.get("partial_rotary_factor", 1) if kind == "phi3" else 1
    block = Block(
        dim=config.hidden_size,
        hidden_dim=config.intermediate_size,
        n_heads=heads,
        n_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        rotary_dim=int(head_dim * share),
        norm_eps=config.rms_norm_eps,
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3" or gemma,
        post_norms=gemma,
        gelu=activation != "silu",
        query_scale=granite.get("attention_multiplier", score_scale) / head_dim**-0.5,
        residual_scale=granite.get("residual_multiplier", 1),
    )
    return Structure(
        config=config,
        sees=whole.model_type in gallery.MODEL_TYPES,
        length=length,
        block=block,
        windows=[window if k == "sliding_attention" and window < length else None for k in kinds],
        ropes=[(kinds[n] if gemma else "") if rotates[n] else None for n in range(count)],
        embedding_scale=block.dim**0.5 if gemma else granite.get("embedding_multiplier", 1),
        logit_scale=1 / granite.get("logits_scaling", 1),
    )


def _read_config(checkpoint: Checkpoint) -> Any:
    from transformers import AutoConfig

    settings = checkpoint.config | checkpoint.text_config
    known = MODEL_TYPES + gallery.MODEL_TYPES
    for feature, keys in (
        _LACKING | ({} if checkpoint.model_type in known else _OTHER_TYPES)
    ).items():
        if any(settings.get(key) for key in keys):
            raise _refusal(feature)
    if checkpoint.model_type not in known:
        raise ModelError(
            f"The model is of type {checkpoint.model_type}, and these can be converted: "
            f"{', '.join(known)}. {CURE}"
        )
    try:
        return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # each field's validator raises its own kind
        file = checkpoint.folder / "config.json"
        raise ModelError(f"{file} is not valid: {reason(error)}.") from error


def _length(config: Any, asked: int | None) -> int:
    longest, why = config.max_position_embeddings, "the model's own limit"
    if config.rope_parameters.get("rope_type") == "longrope":
        # Past this, transformers turns every position by other factors, the earlier ones too.
        longest = min(longest, config.rope_parameters["original_max_position_embeddings"])
        why = "the most that one table of its longrope serves"
    if asked and asked > longest:
        raise UsageError(f"The length is {asked}, but {why} is {longest}. Give no more than that.")
    return asked or min(int(longest), DEFAULT_LENGTH)


def _refusal(feature: str) -> ModelError:
    return ModelError(f"The model has {feature}, which cannot be converted. {CURE}")
