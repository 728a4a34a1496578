"""The decoder of every family, written once for all engines."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgewise_xpu_gen.model.config import Config, Latent, Layer, Mixture
from edgewise_xpu_gen.model.operations import (
    Attention,
    Experts,
    Operations,
    T,
    Weight,
    can_cache_latents,
    expanded_attention,
)

# DeepSeek's code does not pass the config's epsilon to the norms of its latents.
_LATENT_EPS = 1e-6


def decoder(ops: Operations[T], config: Config) -> T:
    """From token ids to logits.

    Some matrices never go below 8 bits, as they lose the most quality for their size: those of the
    vocabulary, attention's values, and a dense last layer's MLP.
    """
    width = config.width
    table = replace(_matrix("model", {"embed_tokens": config.vocab_size}, width), min_bits=8)
    head = Weight("lm_head.weight", {"lm_head.weight": config.vocab_size}, width, 8)
    gemma = config.family == "gemma3_text"

    def norm(x: T, name: str) -> T:
        return _norm(ops, x, name, width, config)

    def scaled(x: T, factor: float) -> T:
        return x if factor == 1 else ops.scale(x, factor)

    x = scaled(ops.embed(table), config.embedding_scale)
    for index, layer in enumerate(config.layers):
        module = f"model.layers.{index}"
        h = norm(x, f"{module}.input_layernorm")
        if config.latent:
            h = _latent_attention(ops, h, f"{module}.self_attn", config, layer, config.latent)
        else:
            h = _attention(ops, h, f"{module}.self_attn", config, layer)
        if gemma:
            h = norm(h, f"{module}.post_attention_layernorm")
        x = ops.add(x, scaled(h, config.residual_scale))
        if last := index == len(config.layers) - 1:
            x = ops.wanted(x)  # no other token reads what follows
        h = norm(x, f"{module}.{'pre_feedforward' if gemma else 'post_attention'}_layernorm")
        if config.mixture and index in config.mixture.layers:
            h = _mixture(ops, h, f"{module}.mlp", width, config.mixture)
        else:
            fused = config.family == "phi3"
            weights = _mlp_weights(f"{module}.mlp", width, config.mlp_width, fused)
            if last:
                weights = [replace(weight, min_bits=8) for weight in weights]
            h = _mlp(ops, h, weights, config.mlp_bias, gemma)
        if gemma:
            h = norm(h, f"{module}.post_feedforward_layernorm")
        x = ops.add(x, scaled(h, config.residual_scale))
    x = scaled(norm(x, "model.norm"), config.logit_scale)
    if config.bridged:
        x = ops.linear(x, Weight("bridge.weight", {"bridge.weight": width}, width, 8))
    return ops.linear(x, table if config.tied else head)


def _norm(ops: Operations[T], x: T, module: str, size: int, config: Config) -> T:
    weight = replace(_vector(f"{module}.weight", size), plus=config.family == "gemma3_text")
    return ops.norm(x, weight, config.eps)


def _attention(ops: Operations[T], x: T, module: str, config: Config, layer: Layer) -> T:
    dim = config.head_dim
    q_width, kv_width = config.heads * dim, config.kv_heads * dim
    if config.family == "phi3":
        # It turns the start of a head. Queries and keys are reordered alike, which keeps scores.
        turned = 2 * len(layer.rope.frequencies) if layer.rope else 0
        order = np.arange(q_width + 2 * kv_width)
        order[:-kv_width] = np.roll(order[:-kv_width].reshape(-1, dim), -turned, 1).ravel()
        qkv = ops.linear(x, _matrix(module, {"qkv_proj": len(order)}, config.width, order))
        q, k, v = ops.split(qkv, [q_width, kv_width, kv_width])
    else:
        qk_weight = _matrix(module, {"q_proj": q_width, "k_proj": kv_width}, config.width)
        v_weight = replace(_matrix(module, {"v_proj": kv_width}, config.width), min_bits=8)
        q, k = ops.split(_project(ops, x, qk_weight, config.qkv_bias), [q_width, kv_width])
        v = _project(ops, x, v_weight, config.qkv_bias)
    if config.family in ("qwen3", "qwen3_moe", "gemma3_text"):
        q = _norm(ops, q, f"{module}.q_norm", dim, config)
        k = _norm(ops, k, f"{module}.k_norm", dim, config)
    mixed = ops.attention(q, k, v, _shape(config, layer, dim, dim))
    output = _matrix(module, {"o_proj": config.width}, q_width)
    return _project(ops, mixed, output, config.output_bias)


def _latent_attention(
    ops: Operations[T], x: T, module: str, config: Config, layer: Layer, latent: Latent
) -> T:
    heads, rope, plain, value = config.heads, config.head_dim, latent.plain_dim, latent.value_dim

    def halves(count: int, size: int) -> NDArray[np.intp]:
        """The row order that turns RoPE on neighbours into RoPE on halves, in `count` heads."""
        pairs = np.r_[0:rope:2, 1:rope:2] if latent.interleaved else np.arange(rope)
        return np.arange(count * size).reshape(count, size)[:, np.r_[: size - rope, pairs - rope]]

    q_order = halves(heads, plain + rope).ravel()
    if latent.q_rank is None:
        q = ops.linear(x, _matrix(module, {"q_proj": len(q_order)}, config.width, q_order))
    else:
        q_a = _matrix(module, {"q_a_proj": latent.q_rank}, config.width)
        q = _project(ops, x, q_a, config.qkv_bias)
        q = ops.norm(q, _vector(f"{module}.q_a_layernorm.weight", latent.q_rank), _LATENT_EPS)
        q = ops.linear(q, _matrix(module, {"q_b_proj": len(q_order)}, latent.q_rank, q_order))

    order = halves(1, latent.kv_rank + rope).ravel()
    kv_a = _matrix(module, {"kv_a_proj_with_mqa": len(order)}, config.width, order)
    kv, key_end = ops.split(_project(ops, x, kv_a, config.qkv_bias), [latent.kv_rank, rope])
    kv = ops.norm(kv, _vector(f"{module}.kv_a_layernorm.weight", latent.kv_rank), _LATENT_EPS)
    # All heads' keys first, then all their values.
    rows = np.arange(heads * (plain + value)).reshape(heads, -1)
    order = np.r_[rows[:, :plain].ravel(), rows[:, plain:].ravel()]
    up = _matrix(module, {"kv_b_proj": len(order)}, latent.kv_rank, order)
    mixed = ops.latent_attention(q, kv, key_end, up, _shape(config, layer, plain + rope, value))
    output = _matrix(module, {"o_proj": config.width}, heads * value)
    return _project(ops, mixed, output, config.output_bias)


def _mlp(ops: Operations[T], x: T, weights: Sequence[Weight], bias: bool, gelu: bool = False) -> T:
    gate_up, down = weights
    return _project(ops, ops.swiglu(_project(ops, x, gate_up, bias), gelu), down, bias)


def _mixture(ops: Operations[T], x: T, module: str, width: int, mixture: Mixture) -> T:
    count = mixture.experts
    networks = [_mlp_weights(f"{module}.experts.{e}", width, mixture.width) for e in range(count)]
    bias = _vector(f"{module}.gate.e_score_correction_bias", count)
    experts = Experts(
        mixture=mixture,
        # A small error here picks another expert, so the router is not quantised.
        router=replace(_matrix(module, {"gate": count}, width), min_bits=32),
        choice_bias=None if mixture.softmax else bias,
        gate_up=[gate_up for gate_up, _ in networks],
        down=[down for _, down in networks],
    )
    routed = ops.experts(x, experts)
    if not mixture.shared:
        return routed
    shared = _mlp_weights(f"{module}.shared_experts", width, mixture.shared * mixture.width)
    return ops.add(routed, _mlp(ops, x, shared, False))


def _mlp_weights(module: str, width: int, inner: int, fused: bool = False) -> list[Weight]:
    parts = {"gate_up_proj": 2 * inner} if fused else {"gate_proj": inner, "up_proj": inner}
    return [_matrix(module, parts, width), _matrix(module, {"down_proj": width}, inner)]


def _shape(config: Config, layer: Layer, key_dim: int, value_dim: int) -> Attention:
    return Attention(
        heads=config.heads,
        kv_heads=config.kv_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        scale=config.score_scale,
        rope=layer.rope,
        window=layer.window,
    )


def _vector(name: str, size: int) -> Weight:
    return Weight(name, {name: size})


def _matrix(
    module: str, parts: dict[str, int], columns: int, order: NDArray[np.intp] | None = None
) -> Weight:
    tensors = {f"{module}.{part}.weight": rows for part, rows in parts.items()}
    return Weight(f"{module}.{'+'.join(parts)}.weight", tensors, columns, 4, order)


def _project(ops: Operations[T], x: T, weight: Weight, bias: bool) -> T:
    if not bias:
        return ops.linear(x, weight)
    parts = {name.removesuffix("weight") + "bias": rows for name, rows in weight.parts.items()}
    name = weight.name.removesuffix("weight") + "bias"
    return ops.linear(x, weight, Weight(name, parts, order=weight.order))


class Inventory:
    """Operations that only take note of a model's weights, in order of use, and of its cache."""

    def __init__(self, config: Config) -> None:
        self.weights: dict[str, Weight] = {}
        self.routed: set[str] = set()
        """The names of the experts' matrices."""
        self.cached_values = 0
        """For each token, with latents expanded."""
        self._config = config
        decoder(self, config)

    @property
    def compact_values(self) -> int:
        """For each token, with latents left as they are wherever the native engine can."""
        config, latent = self._config, self._config.latent
        if latent:
            dim = latent.plain_dim + config.head_dim
            shape = _shape(config, config.layers[0], dim, latent.value_dim)
            if can_cache_latents(shape, latent.kv_rank, config.head_dim):
                return len(config.layers) * (latent.kv_rank + config.head_dim)
        return self.cached_values

    def _note(self, *weights: Weight | None) -> None:
        self.weights.update((weight.name, weight) for weight in weights if weight)

    def embed(self, table: Weight) -> None:
        self._note(table)

    def norm(self, x: None, weight: Weight, eps: float) -> None:
        self._note(weight)

    def linear(self, x: None, weight: Weight, bias: Weight | None = None) -> None:
        self._note(weight, bias)

    def split(self, x: None, widths: Sequence[int]) -> Sequence[None]:
        return [None] * len(widths)

    def add(self, x: None, y: None) -> None:
        pass

    def scale(self, x: None, factor: float) -> None:
        pass

    def swiglu(self, x: None, gelu: bool = False) -> None:
        pass

    def attention(self, q: None, k: None, v: None, shape: Attention, key_end: None = None) -> None:
        self.cached_values += shape.kv_heads * (shape.key_dim + shape.value_dim)

    def latent_attention(
        self, q: None, latent: None, key_end: None, up: Weight, shape: Attention
    ) -> None:
        expanded_attention(self, q, latent, key_end, up, shape)

    def experts(self, x: None, experts: Experts) -> None:
        self._note(experts.router, experts.choice_bias, *experts.gate_up, *experts.down)
        self.routed.update(weight.name for weight in (*experts.gate_up, *experts.down))

    def wanted(self, x: None) -> None:
        pass
