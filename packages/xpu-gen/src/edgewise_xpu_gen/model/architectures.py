"""Llama, Mistral, Qwen2, Qwen3 and DeepSeek-V3, each written once for all engines."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgewise_xpu_gen.model.config import Config, Latent, Mixture
from edgewise_xpu_gen.model.operations import Attention, Experts, Operations, T, Weight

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
    x = ops.embed(table)
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        h = ops.norm(x, _vector(f"{layer}.input_layernorm.weight", width), config.eps)
        if config.latent:
            h = _latent_attention(ops, h, f"{layer}.self_attn", config, config.latent)
        else:
            h = _attention(ops, h, f"{layer}.self_attn", config)
        x = ops.add(x, h)
        h = ops.norm(x, _vector(f"{layer}.post_attention_layernorm.weight", width), config.eps)
        if config.mixture and index >= config.mixture.first_layer:
            h = _mixture(ops, h, f"{layer}.mlp", width, config.mixture)
        else:
            weights = _mlp_weights(f"{layer}.mlp", width, config.mlp_width)
            if index == config.layers - 1:
                weights = [replace(weight, min_bits=8) for weight in weights]
            h = _mlp(ops, h, weights, config.mlp_bias)
        x = ops.add(x, h)
    x = ops.norm(ops.wanted(x), _vector("model.norm.weight", width), config.eps)
    return ops.linear(x, table if config.tied else head)


def _attention(ops: Operations[T], x: T, module: str, config: Config) -> T:
    dim = config.rope_dim
    q_width, kv_width = config.heads * dim, config.kv_heads * dim
    qk_weight = _matrix(module, {"q_proj": q_width, "k_proj": kv_width}, config.width)
    v_weight = replace(_matrix(module, {"v_proj": kv_width}, config.width), min_bits=8)
    q, k = ops.split(_project(ops, x, qk_weight, config.qkv_bias), [q_width, kv_width])
    v = _project(ops, x, v_weight, config.qkv_bias)
    if config.family == "qwen3":
        q = ops.norm(q, _vector(f"{module}.q_norm.weight", dim), config.eps)
        k = ops.norm(k, _vector(f"{module}.k_norm.weight", dim), config.eps)
    mixed = ops.attention(q, k, v, _shape(config, dim, dim))
    output = _matrix(module, {"o_proj": config.width}, q_width)
    return _project(ops, mixed, output, config.output_bias)


def _latent_attention(ops: Operations[T], x: T, module: str, config: Config, latent: Latent) -> T:
    heads, rope, plain, value = config.heads, config.rope_dim, latent.plain_dim, latent.value_dim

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
    kv = ops.linear(kv, _matrix(module, {"kv_b_proj": len(order)}, latent.kv_rank, order))
    k, v = ops.split(kv, [heads * plain, heads * value])
    mixed = ops.attention(q, k, v, _shape(config, plain + rope, value), key_end)
    output = _matrix(module, {"o_proj": config.width}, heads * value)
    return _project(ops, mixed, output, config.output_bias)


def _mlp(ops: Operations[T], x: T, weights: Sequence[Weight], bias: bool) -> T:
    gate_up, down = weights
    return _project(ops, ops.swiglu(_project(ops, x, gate_up, bias)), down, bias)


def _mixture(ops: Operations[T], x: T, module: str, width: int, mixture: Mixture) -> T:
    count = mixture.experts
    networks = [_mlp_weights(f"{module}.experts.{e}", width, mixture.width) for e in range(count)]
    experts = Experts(
        mixture=mixture,
        # A small error here picks another expert, so the router is not quantised.
        router=replace(_matrix(module, {"gate": count}, width), min_bits=32),
        choice_bias=_vector(f"{module}.gate.e_score_correction_bias", count),
        gate_up=[gate_up for gate_up, _ in networks],
        down=[down for _, down in networks],
    )
    routed = ops.experts(x, experts)
    if not mixture.shared:
        return routed
    shared = _mlp_weights(f"{module}.shared_experts", width, mixture.shared * mixture.width)
    return ops.add(routed, _mlp(ops, x, shared, False))


def _mlp_weights(module: str, width: int, inner: int) -> list[Weight]:
    gate_up = _matrix(module, {"gate_proj": inner, "up_proj": inner}, width)
    return [gate_up, _matrix(module, {"down_proj": width}, inner)]


def _shape(config: Config, key_dim: int, value_dim: int) -> Attention:
    return Attention(
        heads=config.heads,
        kv_heads=config.kv_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        frequencies=config.frequencies,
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
        self.cached_values = 0
        """For each token."""
        decoder(self, config)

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

    def swiglu(self, x: None) -> None:
        pass

    def attention(self, q: None, k: None, v: None, shape: Attention, key_end: None = None) -> None:
        self.cached_values += shape.kv_heads * (shape.key_dim + shape.value_dim)

    def experts(self, x: None, experts: Experts) -> None:
        self._note(experts.router, experts.choice_bias, *experts.gate_up, *experts.down)

    def wanted(self, x: None) -> None:
        pass
