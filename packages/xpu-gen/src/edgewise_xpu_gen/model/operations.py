"""The operations that architectures are written in, and the weights that they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgewise_xpu_gen.model.config import Mixture
from edgewise_xpu_gen.model.rope import Rope

T = TypeVar("T")


@dataclass(frozen=True)
class Weight:
    """A matrix or vector, made by stacking tensors of the checkpoint."""

    name: str
    parts: dict[str, int]
    """Each tensor's name and its number of rows."""
    columns: int | None = None
    """None for a vector."""
    min_bits: Literal[4, 8, 32] = 32
    order: NDArray[np.intp] | None = None
    """Row i is row `order[i]` of the stack."""
    plus: float = 0
    """Added to every value."""

    @property
    def rows(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class Experts:
    mixture: Mixture
    router: Weight
    choice_bias: Weight | None
    gate_up: Sequence[Weight]
    down: Sequence[Weight]


class Operations(Protocol[T]):
    """A `T` stands for [tokens, width] values. Each engine turns these calls into its own code."""

    def embed(self, table: Weight) -> T: ...

    def norm(self, x: T, weight: Weight, eps: float) -> T:
        """RMS norm of each run of `weight.rows` values."""
        ...

    def linear(self, x: T, weight: Weight, bias: Weight | None = None) -> T: ...

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]: ...

    def add(self, x: T, y: T) -> T: ...

    def scale(self, x: T, factor: float) -> T: ...

    def swiglu(self, x: T, gelu: bool = False) -> T:
        """SiLU, or the tanh form of GELU, of the first half, times the second half."""
        ...

    def attention(self, q: T, k: T, v: T, shape: Attention, key_end: T | None = None) -> T:
        """RoPE and causal attention, with a cache of its own. `key_end` ends every head's key."""
        ...

    def latent_attention(self, q: T, latent: T, key_end: T, up: Weight, shape: Attention) -> T:
        """The result of `expanded_attention`, for which an engine may cache the latents alone."""
        ...

    def experts(self, x: T, experts: Experts) -> T:
        """The weighted sum of the SwiGLU networks that the router picks for each token."""
        ...

    def wanted(self, x: T) -> T:
        """Only the tokens whose logits were asked for."""
        ...


def can_cache_latents(shape: Attention, rank: int, key_end: int) -> bool:
    """Whether the sizes suit the native engine's kernels for `latent_attention`."""
    sizes = rank, key_end, shape.key_dim, shape.value_dim
    return not (any(size % 32 for size in sizes) or shape.heads % 4 or shape.window)


def expanded_attention(
    ops: Operations[T], q: T, latent: T, key_end: T, up: Weight, shape: Attention
) -> T:
    """`up` turns a latent into all heads' keys, less their ends, and then all their values."""
    values = shape.heads * shape.value_dim
    k, v = ops.split(ops.linear(latent, up), [up.rows - values, values])
    return ops.attention(q, k, v, shape, key_end)
