"""Attention for accelerators, where a step costs what it takes to launch its kernels.

Sequences of like lengths are gathered from the cache into padded batches, so a layer launches the
same few kernels for any number of them, and a pass sends the device one array.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from edgewise_batcher.hf._pages import PAGE, PageTable, Span

_FREE_SCORES = 2**16
"""Padding that costs less than another batch would."""
_MOST_CELLS = 2**17
"""The keys and values of one batch are a copy, which this bounds."""


class Shape(NamedTuple):
    """A padded batch. `tokens` of its `rows * queries` are real."""

    rows: int
    queries: int
    keys: int
    tokens: int


class Plan(NamedTuple):
    shapes: tuple[Shape, ...]
    numbers: Any
    """Each token's id, position and cell, then each batch's indices, in one int64 array."""


def order(span: Span) -> tuple[bool, int]:
    """How a pass must be sorted: lone tokens first, and then the longest first."""
    return len(span.tokens) > 1, -span.end


def plan(spans: list[Span], multiple: int = PAGE) -> Plan:
    """Lay out a sorted pass, with its keys padded to a `multiple`."""
    parts: list[Any] = [
        [token for span in spans for token in span.tokens],
        [position for span in spans for position in range(span.start, span.end)],
        [cell for span in spans for cell in span.chain.cells[span.start : span.end]],
    ]
    shapes = []
    for batch in _batches(spans):
        sizes = np.array([len(span.tokens) for span in batch])
        queries, keys = int(sizes.max()), -(-batch[0].end // multiple) * multiple
        cells = np.empty((len(batch), keys), np.int64)
        for row, span in zip(cells, batch, strict=True):
            # Padding repeats a cell of its own, since a NaN in a masked cell would still spread.
            row[: span.end], row[span.end :] = span.chain.cells[: span.end], span.chain.cells[0]
        parts.append(cells.ravel())
        if queries > 1:
            places = np.arange(queries)[None].repeat(len(batch), 0)
            if keys <= 2 * queries:
                # With each query at its own position, the causal kernels need no mask.
                queries = keys
                places = np.arange(keys) - np.array([[span.start] for span in batch])
            real = places.clip(0, sizes[:, None] - 1)
            parts += (
                (real + (sizes.cumsum() - sizes)[:, None]).ravel(),
                np.flatnonzero(real == places),
            )
        shapes.append(Shape(len(batch), queries, keys, int(sizes.sum())))
    return Plan(tuple(shapes), np.concatenate(parts))


def _batches(spans: list[Span]) -> Iterator[list[Span]]:
    """Cut where padding would more than double the work."""
    batch: list[Span] = []
    queries = needed = 0
    for span in spans:
        size = len(span.tokens)
        if batch:
            cells = (len(batch) + 1) * batch[0].end
            wasteful = cells * max(queries, size) > 2 * (needed + size * span.end) + _FREE_SCORES
            if wasteful or cells > _MOST_CELLS or (size > 1) != (queries > 1):
                yield batch
                batch, queries, needed = [], 0, 0
        batch.append(span)
        queries, needed = max(queries, size), needed + size * span.end
    yield batch


def ready_kernels() -> Any:
    """Attention without cuDNN's kernel, which is compiled anew for each shape."""
    left_out = "CUDNN_ATTENTION", "ERROR"
    return sdpa_kernel([k for name, k in SDPBackend.__members__.items() if name not in left_out])


class Store:
    """Each layer's keys and values, as [cells, 2, kv_heads, dim]."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self._layers: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._cells = 0

    def reserve(self) -> int:
        """How many cells each layer has from its next write on. They move when this changes."""
        if self._cells < self._table.size * PAGE:
            self._cells = 2 * self._table.size * PAGE
        return self._cells

    def write(self, layer: int, cells: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store [1, kv_heads, tokens, dim] of each, and return all that the layer holds."""
        held = self._layers.get(layer)
        if held is None or held[0].shape[0] < self._cells:
            both = values.new_empty(self._cells, 2, values.shape[1], values.shape[3])
            if held:
                both[: len(held[0])] = held[0]
            turned = both.permute(1, 2, 0, 3)
            held = self._layers[layer] = both, turned[:1], turned[1:]
        held[1].index_copy_(2, cells, keys.to(values.dtype))  # autocast leaves them wider
        held[2].index_copy_(2, cells, values)
        return held[0]


class PaddedPass:
    """The inputs and the attention of one forward pass. It reads nothing back from the device."""

    def __init__(self, shapes: tuple[Shape, ...], numbers: Tensor, store: Store) -> None:
        self._store, self._counts = store, [shape.tokens for shape in shapes]
        sizes = [sum(self._counts)] * 3
        for rows, queries, keys, tokens in shapes:
            sizes += [rows * keys, rows * queries, tokens] if queries > 1 else [rows * keys]
        parts = iter(numbers.split(sizes))
        self.ids, self.positions, self._cells = islice(parts, 3)
        self._batches = [
            _Batch(shape, positions, *islice(parts, 3 if shape.queries > 1 else 1))
            for shape, positions in zip(shapes, self.positions.split(self._counts), strict=True)
        ]

    def attend(
        self, layer: int, scale: float, window: int | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """[1, heads, tokens, dim] of each in, and [1, tokens, heads, dim] out."""
        stored = self._store.write(layer, self._cells, k, v)
        q = q.transpose(1, 2)
        if len(self._batches) == 1:
            return self._batches[0].attend(q, stored, scale, window)
        pairs = zip(self._batches, q.split(self._counts, 1), strict=True)
        return torch.cat([batch.attend(part, stored, scale, window) for batch, part in pairs], 1)


class _Batch:
    def __init__(self, shape: Shape, positions: Tensor, cells: Tensor, *padding: Tensor) -> None:
        """`padding` is the token of each query and the query of each token, if they differ."""
        self._shape, self._cells, self._padding = shape, cells, padding
        self._positions = positions[padding[0]] if padding else positions
        self._masks: dict[int | None, Tensor | None] = {}

    def attend(self, q: Tensor, stored: Tensor, scale: float, window: int | None) -> Tensor:
        """`q` and the result are [1, tokens, heads, dim]."""
        rows, queries, keys, _ = self._shape
        (_, _, heads, dim), kv_heads = q.shape, stored.shape[2]
        if window not in self._masks:
            self._masks[window] = self._mask(window, q.dtype)
        mask = self._masks[window]
        both = stored.index_select(0, self._cells).view(rows, keys, 2, kv_heads, dim)
        attention = torch.nn.functional.scaled_dot_product_attention
        # The fused kernels that take a mask want as many heads of keys as of queries.
        if queries == 1:
            k, v = both.permute(2, 0, 3, 1, 4).unbind()
            output = attention(q.reshape(rows, kv_heads, -1, dim), k, v, mask, scale=scale)
            return output.reshape(1, rows, heads, dim)
        if heads > kv_heads:
            both = both.repeat_interleave(heads // kv_heads, 3)
        k, v = both.permute(2, 0, 3, 1, 4).unbind()
        q = q.index_select(1, self._padding[0]).view(rows, queries, heads, dim).transpose(1, 2)
        output = attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        return output.transpose(1, 2).reshape(1, -1, heads, dim).index_select(1, self._padding[1])

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        rows, queries, keys, _ = self._shape
        if queries == keys <= (window or keys):
            return None
        own = self._positions.view(rows, 1, queries, 1)
        others = torch.arange(keys, device=own.device)
        hidden = others > own
        if window is not None:
            hidden |= others <= own - window
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
