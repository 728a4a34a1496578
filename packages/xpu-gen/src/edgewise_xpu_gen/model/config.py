"""What a config.json says about a model's arithmetic. What is not implemented is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from edgewise_core.errors import ModelError

# transformers' values for keys that a file leaves out, where the families differ.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
    "deepseek_v3": {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rope_interleave": True,
    },
}
MAX_LAYERS = 512
MAX_EXPERTS = 1024
MAX_HEAD_VALUES = 2**16
"""In all heads of a layer together. DeepSeek-V3 has a quarter of that."""
MAX_SIZE = 2**24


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
    first_layer: int
    experts: int
    per_token: int
    shared: int
    width: int
    groups: int
    kept_groups: int
    normalise: bool
    factor: float


@dataclass(frozen=True, kw_only=True)
class Config:
    family: str
    vocab_size: int
    context_length: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    rope_dim: int
    """All of a head, except in latent attention."""
    frequencies: NDArray[np.float32]
    eps: float
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    latent: Latent | None
    mixture: Mixture | None


class _Values:
    """Typed reading of a JSON object."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.get = values.get

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not low <= value <= high:
            self.wrong(key, f"a whole number from {low} to {high}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            self.wrong(key, "a number from 1e-30 to 1e30")
        return float(value)

    def flag(self, key: str) -> bool:
        if not isinstance(self.get(key), bool | None):
            self.wrong(key, "true or false")
        return bool(self.get(key))

    def wrong(self, key: str, allowed: str) -> NoReturn:
        raise ModelError(f"config.json has {key} = {self.get(key)!r}; it must be {allowed}.")

    def only(self, key: str, *implemented: Any) -> None:
        if self.get(key) not in (None, *implemented):
            _refuse(f"{key} = {self.get(key)!r}")


def _refuse(feature: str) -> NoReturn:
    raise ModelError(
        f"The model's config.json asks for {feature}, which is not implemented. Export the model "
        "with `optimum-cli export openvino`, and give xpu-gen that folder."
    )


def parse_config(raw: Mapping[str, Any]) -> Config:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        _refuse(f"model_type {family!r} (not one of {', '.join(_DEFAULTS)})")
    if raw.get("quantization_config"):
        raise ModelError(
            "The model is already quantised (config.json has a quantization_config). "
            "Give its 16- or 32-bit original."
        )
    values = _Values({**_DEFAULTS[family], **raw})
    values.only("hidden_act", "silu", "swish")
    width, heads = values.size("hidden_size"), values.size("num_attention_heads", high=1024)
    layers = values.size("num_hidden_layers", high=MAX_LAYERS)
    context = values.size("max_position_embeddings")
    kv_heads = values.size("num_key_value_heads", heads)
    deepseek = family == "deepseek_v3"
    if heads % kv_heads or (deepseek and kv_heads != heads):
        values.wrong("num_key_value_heads", f"{'' if deepseek else 'a divisor of '}{heads}")
    rope_key = "qk_rope_head_dim" if deepseek else "head_dim"
    rope_dim = values.size(
        rope_key, None if deepseek else width // heads, high=min(4096, MAX_HEAD_VALUES // heads)
    )
    if rope_dim % 2:
        values.wrong(rope_key, "even")
    _check_full_attention(family, values, layers, context)
    bias = family not in ("mistral", "qwen2") and values.flag("attention_bias")
    return Config(
        family=family,
        vocab_size=values.size("vocab_size"),
        context_length=context,
        layers=layers,
        width=width,
        mlp_width=values.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        rope_dim=rope_dim,
        frequencies=_frequencies(values, rope_dim),
        eps=values.number("rms_norm_eps", 1e-6),
        tied=values.flag("tie_word_embeddings"),
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=family == "llama" and values.flag("mlp_bias"),
        latent=_latent(values, heads) if deepseek else None,
        mixture=_mixture(values) if deepseek else None,
    )


def _check_full_attention(family: str, values: _Values, layers: int, context: int) -> None:
    windowed = family == "mistral"
    if kinds := values.get("layer_types"):
        windowed |= kinds != ["full_attention"] * layers
    elif family.startswith("qwen") and values.flag("use_sliding_window"):
        windowed = values.size("max_window_layers", 28, low=0) < layers
    if windowed and (window := values.size("sliding_window", context)) < context:
        _refuse(f"a sliding window (sliding_window = {window})")


def _frequencies(values: _Values, dim: int) -> NDArray[np.float32]:
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        _refuse(f"the RoPE scaling {given!r}")
    rope = _Values({"rope_theta": values.get("rope_theta", 10000), **given})
    values.only("partial_rotary_factor", 1)
    rope.only("partial_rotary_factor", 1)
    rope.only("mscale_all_dim", 0)
    # In float32, as the models were trained: far positions multiply any difference.
    steps = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    plain = 1 / (rope.number("rope_theta") ** steps.astype(np.float64)).astype(np.float32)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        share: Any = 1.0
    elif kind == "linear":
        share = 1 / rope.number("factor")
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = rope.number("original_max_position_embeddings") * plain / (2 * math.pi)
        share = np.interp(turns, [low, high], [1 / rope.number("factor"), 1])
    else:
        _refuse(f"the RoPE scaling {kind!r} (rope_scaling or rope_parameters)")
    return np.asarray(plain * share, np.float32)


def _latent(values: _Values, heads: int) -> Latent:
    most = MAX_HEAD_VALUES // heads
    return Latent(
        q_rank=None if values.get("q_lora_rank") is None else values.size("q_lora_rank"),
        kv_rank=values.size("kv_lora_rank"),
        plain_dim=values.size("qk_nope_head_dim", high=most),
        value_dim=values.size("v_head_dim", high=most),
        interleaved=values.flag("rope_interleave"),
    )


def _mixture(values: _Values) -> Mixture:
    values.only("scoring_func", "sigmoid")
    values.only("topk_method", "noaux_tc")
    values.only("moe_layer_freq", 1)
    experts = values.size("n_routed_experts", high=MAX_EXPERTS)
    groups = values.size("n_group", 1)
    if experts % groups or (groups > 1 and experts < 2 * groups):
        values.wrong("n_group", f"a number that cuts {experts} experts into groups of 2 or more")
    kept = values.size("topk_group", 1, high=groups)
    return Mixture(
        first_layer=values.size("first_k_dense_replace", 3, low=0),
        experts=experts,
        per_token=values.size("num_experts_per_tok", high=experts // groups * kept),
        shared=values.size("n_shared_experts", 1, low=0),
        width=values.size("moe_intermediate_size"),
        groups=groups,
        kept_groups=kept,
        normalise=values.flag("norm_topk_prob"),
        factor=values.number("routed_scaling_factor"),
    )
