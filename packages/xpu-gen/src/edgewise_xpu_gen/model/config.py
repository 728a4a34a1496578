"""What a config.json says about a model's arithmetic. What is not implemented is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from edgewise_core.errors import ModelError
from edgewise_xpu_gen.model.families import FAMILIES, INERT_KEYS, INERT_VALUES
from edgewise_xpu_gen.model.rope import Rope, parse_rope, rope_kind, yarn_scale
from edgewise_xpu_gen.model.values import OTHER_WAY, Values, refuse

MAX_LAYERS = 512
MAX_EXPERTS = 1024
MAX_HEAD_VALUES = 2**16
"""In all heads of a layer together. DeepSeek-V3 has a quarter of that."""
BRIDGE_KEY = "edgewise_bridge"
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class Latent:
    """DeepSeek's attention, whose keys and values come from one narrow vector."""

    q_rank: int | None
    kv_rank: int
    plain_dim: int
    """The part of a head's query and key that is not rotated."""
    value_dim: int
    interleaved: bool


@dataclass(frozen=True, kw_only=True)
class Mixture:
    layers: frozenset[int]
    softmax: bool
    """Or else the scores are sigmoids, and a bias is added for the choice."""
    experts: int
    per_token: int
    shared: int
    width: int
    groups: int
    kept_groups: int
    normalise: bool
    factor: float


class Layer(NamedTuple):
    rope: Rope | None
    window: int | None
    """How many positions a token sees, its own included."""


@dataclass(frozen=True, kw_only=True)
class Config:
    family: str
    vocab_size: int
    context_length: int
    layers: tuple[Layer, ...]
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    """In latent attention, only the part that is turned."""
    score_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    eps: float
    tied: bool
    bridged: bool
    """Calibration has put a matrix before a tied head, so that it could rotate the table."""
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    latent: Latent | None
    mixture: Mixture | None

    @property
    def rope_switch(self) -> int | None:
        return next((r.switch for r, _ in self.layers if r and r.switch), None)


def parse_config(raw: Mapping[str, Any], *, strict: bool = False) -> Config:
    """With `strict`, as before a conversion, a key that is not known to be harmless is refused."""
    if raw.get("quantization_config"):
        raise ModelError(
            "The model is already quantised (config.json has a quantization_config). "
            "Give its 16- or 32-bit original."
        )
    bridged = raw.get(BRIDGE_KEY) is True
    if raw.get("model_type") == "gemma3" and isinstance(raw.get("text_config"), dict):
        tied = {"tie_word_embeddings": raw.get("tie_word_embeddings", True)}
        raw = {"model_type": "gemma3_text", **raw["text_config"], **tied}
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        refuse(f"model_type {family!r} (not one of {', '.join(FAMILIES)})")
    values = Values(raw, FAMILIES[family].defaults)
    config = _parse(values.get("model_type"), values)
    if strict:
        # A model with code of its own may borrow a family's name for other arithmetic.
        classes = str(values.get("architectures")).lower()
        if raw.get("architectures") and classes != str([FAMILIES[family].model_class]).lower():
            refuse(f"architectures = {raw['architectures']!r}")
        for key in values.unread():
            if not INERT_KEYS.fullmatch(key) and (key, raw.get(key)) not in INERT_VALUES.items():
                raise ModelError(
                    f"The model's config.json has the key {key!r}, which is not implemented for "
                    f"{family}. If it does not change the model's arithmetic, remove it from a "
                    f"copy of the model. Otherwise: {OTHER_WAY}"
                )
    return replace(config, bridged=bridged)


def _parse(family: str, values: Values) -> Config:
    deepseek, gemma, granite = (family == x for x in ("deepseek_v3", "gemma3_text", "granite"))
    if gemma:
        values.only("hidden_activation", "gelu_pytorch_tanh")
        values.only("hidden_act", "gelu_pytorch_tanh")
        values.only("use_bidirectional_attention", False)
        values.only("attn_logit_softcapping")
        values.only("final_logit_softcapping")
    else:
        values.only("hidden_act", "silu", "swish")
    width, heads = values.size("hidden_size"), values.size("num_attention_heads", high=1024)
    count = values.size("num_hidden_layers", high=MAX_LAYERS)
    context = values.size("max_position_embeddings")
    kv_heads = values.size("num_key_value_heads", heads)
    if heads % kv_heads or (deepseek and kv_heads != heads):
        values.wrong("num_key_value_heads", f"{'' if deepseek else 'a divisor of '}{heads}")
    head_key = "qk_rope_head_dim" if deepseek else "head_dim"
    head_dim = values.size(
        head_key, None if deepseek else width // heads, high=min(4096, MAX_HEAD_VALUES // heads)
    )
    if head_dim % 2:
        values.wrong(head_key, "even")
    latent = _latent(values, heads) if deepseek else None
    ropes = _rope_values(family, values)
    score_scale = (head_dim + (latent.plain_dim if latent else 0)) ** -0.5
    if gemma:
        score_scale = values.number("query_pre_attn_scalar") ** -0.5
    elif granite:
        score_scale = values.number("attention_multiplier", 1)
    elif deepseek:
        values.get("head_dim")  # transformers puts qk_rope_head_dim in its place
        if rope_kind(rope := ropes[_FULL]) != "default" and rope.get("mscale_all_dim"):
            score_scale *= yarn_scale(rope.number("factor"), rope.number("mscale_all_dim")) ** 2
    embedding_scale = values.number("embedding_multiplier", 1) if granite else 1
    bias = family not in ("mistral", "qwen2", "phi3") and values.flag("attention_bias")
    return Config(
        family=family,
        vocab_size=values.size("vocab_size"),
        context_length=context,
        layers=_layers(family, values, ropes, count, head_dim, context),
        width=width,
        mlp_width=values.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        score_scale=score_scale,
        embedding_scale=width**0.5 if gemma else embedding_scale,
        residual_scale=values.number("residual_multiplier", 1) if granite else 1,
        logit_scale=1 / values.number("logits_scaling", 1) if granite else 1,
        eps=values.number("rms_norm_eps", 1e-6),
        tied=values.flag("tie_word_embeddings"),
        bridged=False,
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=family in ("llama", "smollm3", "granite") and values.flag("mlp_bias"),
        latent=latent,
        mixture=_MIXTURES[family](values, count) if family in _MIXTURES else None,
    )


def _rope_values(family: str, values: Values) -> dict[str, Values]:
    """RoPE's settings for each type of layer, from the spelling of transformers 4 or of 5."""
    old, new = values.get("rope_scaling") or {}, values.get("rope_parameters") or {}
    if not (isinstance(old, dict) and isinstance(new, dict)):
        refuse(f"the RoPE scaling {old or new!r}")
    parts, thetas = {_FULL: old or new}, {_FULL: values.get("rope_theta", 10000)}
    if family == "gemma3_text":
        parts = {kind: new.get(kind) or {} for kind in (_FULL, _SLIDING)}
        if set(new) - set(parts) or not all(isinstance(part, dict) for part in parts.values()):
            refuse(f"the RoPE scaling {new!r}")
        parts[_FULL] = parts[_FULL] | old
        thetas[_SLIDING] = values.get("rope_local_base_freq", 10000)
    elif any(isinstance(value, dict) for value in parts[_FULL].values()):
        refuse(f"the RoPE scaling {parts[_FULL]!r}")
    partial = {"partial_rotary_factor": values.get("partial_rotary_factor")}
    return {
        kind: values.inner(part, {"rope_theta": thetas[kind], **partial})
        for kind, part in parts.items()
    }


def _rope(family: str, values: Values, rope: Values, dim: int, context: int) -> Rope:
    kind, key = rope_kind(rope), "original_max_position_embeddings"
    if family == "phi3":
        kind = "longrope" if kind in ("su", "yarn") else kind
        share = rope.number("partial_rotary_factor", 1)
        dim = int(dim * share)
        if share > 1 or dim % 2 or not dim:
            rope.wrong("partial_rotary_factor", "a share that leaves an even part of a head")
    else:
        rope.only("partial_rotary_factor", 1)
    if kind == "longrope" and family == "gemma3_text":
        refuse("longrope for one type of layer")
    trained = values.size(key, rope.size(key, context, low=2), low=2)
    return parse_rope(rope, kind, dim, context, trained)


def _layers(
    family: str, values: Values, settings: dict[str, Values], count: int, dim: int, context: int
) -> tuple[Layer, ...]:
    ropes = {kind: _rope(family, values, rope, dim, context) for kind, rope in settings.items()}
    turned, sliding = [1] * count, [family in ("mistral", "phi3")] * count
    has_switch = family in ("qwen2", "qwen3", "qwen3_moe", "smollm3")
    switched_on = has_switch and values.flag("use_sliding_window")
    if family == "gemma3_text":
        period = values.size("sliding_window_pattern", 6)
        sliding = [(index + 1) % period > 0 for index in range(count)]
    elif family == "smollm3":
        period = values.size("no_rope_layer_interval", 4)
        usual = [int((index + 1) % period > 0) for index in range(count)]
        turned = values.choices("no_rope_layers", (0, 1), usual)
        sliding = [switched_on and not turns for turns in turned]
    elif switched_on:
        first = 0 if family == "qwen3_moe" else values.size("max_window_layers", 28, low=0)
        sliding = [index >= first for index in range(count)]
    kinds = [_SLIDING if slides else _FULL for slides in sliding]
    mixed = family in ("mistral", "gemma3_text") or (switched_on and family != "qwen3_moe")
    kinds = values.choices("layer_types", (_FULL, _SLIDING) if mixed else tuple(kinds), kinds)
    window = context
    if has_switch or mixed or any(sliding):
        window = values.size("sliding_window", context, low=int(_SLIDING in kinds))
    return tuple(
        Layer(
            ropes.get(kind, ropes[_FULL]) if turns else None,
            window if kind == _SLIDING and window < context else None,
        )
        for kind, turns in zip(kinds, turned, strict=True)
    )


def _latent(values: Values, heads: int) -> Latent:
    most = MAX_HEAD_VALUES // heads
    return Latent(
        q_rank=None if values.get("q_lora_rank") is None else values.size("q_lora_rank"),
        kv_rank=values.size("kv_lora_rank"),
        plain_dim=values.size("qk_nope_head_dim", high=most),
        value_dim=values.size("v_head_dim", high=most),
        interleaved=values.flag("rope_interleave"),
    )


def _deepseek_mixture(values: Values, layers: int) -> Mixture:
    values.only("scoring_func", "sigmoid")
    values.only("topk_method", "noaux_tc")
    values.only("moe_layer_freq", 1)
    experts = values.size("n_routed_experts", high=MAX_EXPERTS)
    groups = values.size("n_group", 1)
    if experts % groups or (groups > 1 and experts < 2 * groups):
        values.wrong("n_group", f"a number that cuts {experts} experts into groups of 2 or more")
    kept = values.size("topk_group", 1, high=groups)
    return Mixture(
        layers=frozenset(range(values.size("first_k_dense_replace", 3, low=0), layers)),
        softmax=False,
        experts=experts,
        per_token=values.size("num_experts_per_tok", high=experts // groups * kept),
        shared=values.size("n_shared_experts", 1, low=0),
        width=values.size("moe_intermediate_size"),
        groups=groups,
        kept_groups=kept,
        normalise=values.flag("norm_topk_prob"),
        factor=values.number("routed_scaling_factor"),
    )


def _qwen_mixture(values: Values, layers: int) -> Mixture:
    older = values.size("num_experts", 128, high=MAX_EXPERTS)
    experts = values.size("num_local_experts", older, high=MAX_EXPERTS)
    step, dense = values.size("decoder_sparse_step", 1), values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        values.wrong("mlp_only_layers", "a list")
    return Mixture(
        layers=frozenset(index for index in range(step - 1, layers, step) if index not in dense),
        softmax=True,
        experts=experts,
        per_token=values.size("num_experts_per_tok", high=experts),
        shared=0,
        width=values.size("moe_intermediate_size"),
        groups=1,
        kept_groups=1,
        normalise=values.flag("norm_topk_prob"),
        factor=1,
    )


_MIXTURES = {"deepseek_v3": _deepseek_mixture, "qwen3_moe": _qwen_mixture}
