"""The parts of a decoder, with the operators of ExecuTorch's own and with random weights.

The linker finds each weight by its content and puts the real one there, so no two may be alike.
Each part's `example` is its inputs for three tokens.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torchao.quantization import IntxUnpackedToInt8Tensor

from edgewise_et_eval.pre_export.image_encoder import tanh_gelu
from edgewise_et_eval.pre_export.structure import Block
from edgewise_quant import Grid

# Finite, so that XNNPACK can work a mask out and 0 times it is 0.
_UNSEEN = -1e30


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.rand(shape), requires_grad=False)


def _codes(rows: int, columns: int, grid: Grid) -> tuple[Tensor, Tensor]:
    low, high = grid.codes
    draws = np.random.default_rng(int(torch.randint(2**31, ())))  # several times as fast as torch's
    codes = torch.from_numpy(draws.integers(-128, 128, (rows, columns), np.int8) >> 8 - grid.bits)
    return codes.clamp_(low, high), 1 + torch.rand(rows, grid.groups(columns))


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


def _rows_at(table: Tensor, input_pos: Tensor, count: int) -> Tensor:
    start = input_pos[0].item()
    torch._check(start >= 0)
    torch._check(start + count <= len(table))
    return table.narrow(0, start, count)


class Linear(nn.Module):  # type: ignore[misc]
    def __init__(self, rows: int, columns: int, grid: Grid | None, bias: bool = False) -> None:
        super().__init__()
        self.bias = _weight(rows) if bias else None
        if grid is None:
            self.weight = _weight(rows, columns)
            return
        codes, scales = _codes(rows, columns, grid)
        weight = IntxUnpackedToInt8Tensor(
            codes,
            scales,
            torch.zeros_like(scales, dtype=torch.int8),
            target_dtype=getattr(torch, f"int{grid.bits}"),
            block_size=(1, grid.width(columns)),
            dtype=torch.float32,
            activation_quantization="int8_asym_per_token",
        )
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)


class Linears(nn.ModuleList):  # type: ignore[misc]
    """Some of a layer's that take one input, for when their grids are not the usual one."""

    def __init__(self, *each: tuple[int, int, Grid, bool]) -> None:
        super().__init__(Linear(*arguments) for arguments in each)
        self.example = (torch.zeros(1, 3, each[0][1]),)

    def forward(self, hidden: Tensor) -> list[Tensor]:
        return [linear(hidden) for linear in self]


class Norm(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = _weight(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps) * self.weight


class Table(nn.Module):  # type: ignore[misc]
    def __init__(self, rows: int, columns: int, grid: Grid | None, scale: float) -> None:
        super().__init__()
        self.grid, self.scale, self.example = grid, scale, (torch.tensor([[1, 2, 3]]),)
        if grid is None:
            self.weight = _weight(rows, columns)
        else:
            codes, scales = _codes(rows, columns, grid)
            self.weight = nn.Parameter(codes, requires_grad=False)
            self.weight_scales = nn.Parameter(scales[:, 0], requires_grad=False)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.grid is None:
            return _scaled(nn.functional.embedding(tokens, self.weight), self.scale)
        rows = torch.ops.quantized_decomposed.embedding_byte.dtype(
            self.weight, self.weight_scales, None, -128, 127, tokens, dtype=torch.float32
        )
        return _scaled(rows, self.scale)


class Angles(nn.Module):  # type: ignore[misc]
    def __init__(self, dim: int, rotary_dim: int, length: int) -> None:
        super().__init__()
        self.cos, self.sin = _weight(length, rotary_dim), _weight(length, rotary_dim)
        self.example = torch.zeros(1, 3, dim), torch.tensor([0])

    def forward(self, hidden: Tensor, input_pos: Tensor) -> tuple[Tensor, ...]:
        return tuple(_rows_at(table, input_pos, hidden.shape[1]) for table in (self.cos, self.sin))


class Window(nn.Module):  # type: ignore[misc]
    """The additive [tokens, length] mask of a sliding window."""

    def __init__(self, dim: int, window: int, length: int) -> None:
        super().__init__()
        self.reach = (window - 1) / 2
        self.register_buffer("keys", torch.arange(length).float()[None])
        self.register_buffer("middles", torch.arange(length)[:, None] - self.reach)
        self.example = torch.zeros(1, 3, dim), torch.tensor([0])

    def forward(self, hidden: Tensor, input_pos: Tensor) -> Tensor:
        distance = (_rows_at(self.middles, input_pos, hidden.shape[1]) - self.keys).abs()
        return (distance - self.reach).clamp(0, 1) * _UNSEEN


class _Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, block: Block, grid: Grid | None, length: int) -> None:
        super().__init__()
        self.block = block
        queries, keys = block.n_heads * block.head_dim, block.n_kv_heads * block.head_dim
        self.wq, self.wk, self.wv = (
            Linear(rows, block.dim, grid, block.qkv_bias) for rows in (queries, keys, keys)
        )
        self.wo = Linear(block.dim, queries, grid)
        self.q_norm_fn, self.k_norm_fn = (
            Norm(block.head_dim, block.norm_eps) if block.qk_norm else nn.Identity() for _ in "qk"
        )
        for name in ("k_cache", "v_cache"):
            self.register_buffer(name, torch.zeros(1, length, block.n_kv_heads, block.head_dim))

    def _turn(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = self.block.rotary_dim
        partial = width < self.block.head_dim
        turning = heads[..., :width] if partial else heads
        swapped = torch.cat([-heads[..., width // 2 : width], heads[..., : width // 2]], -1)
        turned = turning * cos + swapped * sin
        return torch.cat([turned, heads[..., width:]], -1) if partial else turned

    def forward(
        self, hidden: Tensor, input_pos: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None
    ) -> Tensor:
        block, count, start = self.block, hidden.shape[1], input_pos[0].item()
        queries = self.wq(hidden).view(1, count, block.n_heads, block.head_dim)
        keys, values = (
            project(hidden).view(1, count, block.n_kv_heads, block.head_dim)
            for project in (self.wk, self.wv)
        )
        cos, sin = cos[:, None], sin[:, None]
        queries = self._turn(_scaled(self.q_norm_fn(queries), block.query_scale), cos, sin)
        ops = torch.ops.llama
        ops.update_cache(self._turn(self.k_norm_fn(keys), cos, sin), self.k_cache, start)
        ops.update_cache(values, self.v_cache, start)
        causal = mask is None
        mixed = ops.custom_sdpa(
            queries, self.k_cache, self.v_cache, start if causal else 0, mask, 0, causal
        )
        return self.wo(mixed.view(1, count, block.n_heads * block.head_dim))


class _FeedForward(nn.Module):  # type: ignore[misc]
    def __init__(self, block: Block, grid: Grid | None) -> None:
        super().__init__()
        self.activation = tanh_gelu if block.gelu else nn.functional.silu
        self.w1, self.w3 = (Linear(block.hidden_dim, block.dim, grid) for _ in range(2))
        self.w2 = Linear(block.dim, block.hidden_dim, grid)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.w2(self.activation(self.w1(hidden)) * self.w3(hidden))


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, block: Block, grid: Grid | None, length: int, masked: bool) -> None:
        super().__init__()
        self.scale = block.residual_scale
        self.attention = _Attention(block, grid, length)
        self.feed_forward = _FeedForward(block, grid)
        self.attention_norm, self.ffn_norm = (Norm(block.dim, block.norm_eps) for _ in range(2))
        self.post_attention_norm, self.post_ffn_norm = (
            Norm(block.dim, block.norm_eps) if block.post_norms else nn.Identity() for _ in range(2)
        )
        widths = [block.rotary_dim] * 2 + [length] * masked
        tables = (torch.zeros(3, width) for width in widths)
        self.example = torch.zeros(1, 3, block.dim), torch.tensor([0]), *tables

    def forward(
        self, hidden: Tensor, start: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        mixed = self.attention(self.attention_norm(hidden), start, cos, sin, mask)
        hidden = hidden + _scaled(self.post_attention_norm(mixed), self.scale)
        fed = self.feed_forward(self.ffn_norm(hidden))
        return hidden + _scaled(self.post_ffn_norm(fed), self.scale)


class Tail(nn.Module):  # type: ignore[misc]
    def __init__(
        self, rows: int, dim: int, eps: float, grid: Grid | None, scale: float, all_rows: bool
    ) -> None:
        super().__init__()
        self.norm, self.output = Norm(dim, eps), Linear(rows, dim, grid)
        self.scale, self.all_rows, self.example = scale, all_rows, (torch.zeros(1, 3, dim),)

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden if self.all_rows else hidden[:, -1]
        return self.output(_scaled(self.norm(rows), self.scale))
