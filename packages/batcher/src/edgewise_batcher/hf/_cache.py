"""Keys and values in pages, and attention that reads only the pages in use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise_batcher.hf._pages import PAGE, Chain, PageTable, Span


class Cells:
    """Places in the cache, on the model's device."""

    def __init__(self, cells: Sequence[int], device: Any) -> None:
        pairs = np.divmod(np.array(cells, np.int64), PAGE)
        self.pages, self.offsets = (torch.from_numpy(part).to(device) for part in pairs)


class LayerCache:
    """One layer's keys [pages, kv_heads, dim, PAGE] and values [pages, kv_heads, PAGE, dim]."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self.keys = self.values = torch.empty(0)

    def write(self, cells: Cells, keys: Tensor, values: Tensor) -> None:
        """Store [tokens, kv_heads, dim] of each."""
        if len(self.keys) < self._table.size:
            pages, (_, heads, dim) = 2 * self._table.size, keys.shape
            # Scores take the keys' type, and in half precision they round badly or overflow.
            self.keys = _grown(self.keys, (pages, heads, dim, PAGE), keys.float())
            self.values = _grown(self.values, (pages, heads, PAGE, dim), values)
        self.keys[cells.pages, :, :, cells.offsets] = keys.float()
        self.values[cells.pages, :, cells.offsets] = values

    def read(self, cells: Cells) -> tuple[Tensor, Tensor]:
        return self.keys[cells.pages, :, :, cells.offsets].to(self.values.dtype), self.values[
            cells.pages, :, cells.offsets
        ]


def _grown(old: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    # Zeros, because a NaN in a masked cell would still spread.
    if like.device.type == "cpu":
        # NumPy's zeros take no memory or time until they are written.
        raw = np.zeros((*shape[:-1], shape[-1] * like.element_size()), np.uint8)
        new = torch.from_numpy(raw).view(like.dtype)
    else:
        new = like.new_zeros(shape)
    if len(old):
        new[: len(old)] = old
    return new


class PagedAttention:
    """Attention of one query for each chain. Built once a step, and used by every layer.

    Both products are weighted sums of rows of the cache, which `embedding_bag` computes in place
    on any device: a page's scores from its `dim` rows of keys, and the output from rows of values.
    Only the scores are padded to the longest chain.
    """

    def __init__(self, chains: Sequence[Chain], heads: int, cache: LayerCache) -> None:
        _, kv_heads, dim, _ = cache.keys.shape
        most = max(len(chain.pages) for chain in chains)
        pages = np.full((len(chains), most), -1)
        starts = np.empty((len(chains), most + 1), np.int64)
        for row, chain in enumerate(chains):
            count = len(chain.pages)
            pages[row, :count] = chain.pages
            starts[row, :count], starts[row, count:] = chain.starts, len(chain.cells)
        positions = starts[:, :-1, None] + np.arange(PAGE)
        hidden = positions >= starts[:, 1:, None]
        distances = np.where(hidden, -1, starts[:, -1:, None] - 1 - positions)

        used = np.broadcast_to(pages[:, None] >= 0, (len(chains), heads, most))
        kv_head = np.arange(heads) // (heads // kv_heads)
        blocks = (pages[:, None] * kv_heads + kv_head[:, None])[used]
        before: Any = np.cumsum(used) - used.ravel()
        places = np.flatnonzero(used)
        index = (
            torch.int32
            if cache.keys.numel() < 2**31 and len(blocks) * max(dim, PAGE) < 2**31
            else torch.int64
        )

        def move(array: Any) -> Tensor:
            return torch.from_numpy(array).to(cache.keys.device, index)

        def rows_of_blocks(size: int) -> Tensor:
            return (move(blocks * size)[:, None] + move(np.arange(size))).view(-1)

        self.distances = move(distances.reshape(len(chains), 1, -1))
        """[chains, 1, cells]: how far each cell lies before the last; -1 for a hidden cell."""
        self._key_rows, self._key_bags = rows_of_blocks(dim), move(before * dim)
        self._value_rows, self._value_bags = rows_of_blocks(PAGE), move(before[::most] * PAGE)
        self._places, self._queries = move(places), move(places // most)

    def mask(self, window: int | None = None) -> Tensor:
        hidden = self.distances < 0
        if window is not None:
            hidden |= self.distances >= window
        return torch.where(hidden, -torch.inf, 0.0)

    def __call__(self, queries: Tensor, cache: LayerCache, bias: Tensor) -> Tensor:
        """Scaled `queries` and the result are [chains, heads, dim]; `bias` includes the mask."""
        chains, heads, dim = queries.shape
        weights = queries.reshape(-1, dim).float().index_select(0, self._queries)
        scores = _weighted_sums(cache.keys.view(-1, PAGE), self._key_rows, self._key_bags, weights)
        shares = (scores.view(chains, heads, -1) + bias).softmax(-1).to(cache.values.dtype)
        weights = shares.view(-1, PAGE).index_select(0, self._places)
        values = cache.values.view(-1, dim)
        return _weighted_sums(values, self._value_rows, self._value_bags, weights).view(
            chains, heads, dim
        )


def _weighted_sums(table: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    return torch.nn.functional.embedding_bag(
        rows, table, bags, mode="sum", per_sample_weights=weights.view(-1)
    )


class PagedPass:
    """The inputs and the attention of one forward pass, whose lone tokens come first."""

    def __init__(self, spans: list[Span], caches: dict[int, LayerCache], device: Any) -> None:
        self.ids = torch.tensor([token for span in spans for token in span.tokens], device=device)
        places = [place for span in spans for place in range(span.start, span.end)]
        self.positions = torch.tensor(places, device=device)
        self._caches = caches
        self._lone = [span for span in spans if len(span.tokens) == 1]
        self._prompts = [
            (span, Cells(span.chain.cells[: span.start], device) if span.start else None)
            for span in spans[len(self._lone) :]
        ]
        self._cells = Cells(
            [cell for s in spans for cell in s.chain.cells[s.start : s.end]], device
        )
        self._paged: PagedAttention | None = None
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(self, layer: int, scale: float, window: int | None, *parts: Tensor) -> Tensor:
        """Queries, keys and values are [1, heads, tokens, dim]; out is [1, tokens, heads, dim]."""
        queries, keys, values = (part[0].transpose(0, 1) for part in parts)
        cache = self._caches[layer]
        cache.write(self._cells, keys, values)
        outputs = []
        if at := len(self._lone):
            if self._paged is None:
                chains = [span.chain.first(span.end) for span in self._lone]
                self._paged = PagedAttention(chains, queries.shape[1], cache)
            if (0, window) not in self._masks:
                self._masks[0, window] = self._paged.mask(window)
            outputs.append(self._paged(queries[:at].float() * scale, cache, self._masks[0, window]))
        for span, earlier in self._prompts:
            q, k, v = (
                part[at : at + len(span.tokens)].contiguous() for part in (queries, keys, values)
            )
            if earlier:
                k, v = map(torch.cat, zip(cache.read(earlier), (k, v), strict=True))
            if (at, window) not in self._masks:
                self._masks[at, window] = _causal_mask(span, window, q)
            q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
            output = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, self._masks[at, window], scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
            at += len(span.tokens)
        return (torch.cat(outputs) if self._prompts else outputs[0])[None]


def _causal_mask(span: Span, window: int | None, like: Tensor) -> Tensor:
    visible = like.new_ones(len(span.tokens), span.end, dtype=torch.bool).tril(span.start)
    if window is not None:
        visible = visible.triu(span.start - window + 1)
    return torch.where(visible, 0.0, -torch.inf).to(like.dtype)
