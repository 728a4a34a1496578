"""A step of T5. Its own stacks give every row one position, so this walks their layers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from edgewise_batcher.hf import _twin
from edgewise_batcher.hf._cache import Cells, LayerCache, PagedAttention
from edgewise_batcher.hf._padded import ready_kernels
from edgewise_batcher.hf._pages import PageTable
from edgewise_batcher.hf._twin import answer, pass_tokens, twin
from edgewise_core.generation.sequence import Job

_MOST_SCORES = 2**27
_Attend = Callable[..., Tensor]
"""From the encoder's queries, keys and values to its output, all [tokens, heads, dim]."""


class T5Step:
    def __init__(self, model: Any, start_id: int) -> None:
        self._model = twin(model)
        self._start_id, self._device = start_id, model.device
        self._padded = _twin.is_accelerator(model.device)
        self._heads, self._dim = model.config.num_heads, model.config.d_kv
        self._sources, self._targets = PageTable(), PageTable()
        self._layers: list[tuple[Any, Any, Any, LayerCache, LayerCache]] = [
            (own, cross, feed_forward, LayerCache(self._targets), LayerCache(self._sources))
            for own, cross, feed_forward in (block.layer for block in self._model.decoder.block)
        ]
        self._bias = torch.empty(0, 0)
        self._cross: tuple[PagedAttention, Tensor] | None = None

    def __call__(self, jobs: list[Job], new: list[Job]) -> Any:
        with torch.inference_mode():
            for group in self._groups(new):
                self._encode(group)
            if new or self._cross is None or len(self._cross[1]) != len(jobs):
                chains = [self._sources.chains[job.slot] for job in jobs]
                paged = PagedAttention(chains, self._heads, self._layers[0][-1])
                self._cross = paged, paged.mask()
            return answer(self._decode(jobs, *self._cross), all(job.greedy for job in jobs))

    def _groups(self, new: list[Job]) -> Iterator[list[Job]]:
        """Give each job its pages, and cut the jobs into encoder passes."""
        for job in new:
            self._targets.open(job.slot)
            self._sources.extend(self._sources.open(job.slot), len(job.prompt))
        group: list[Job] = []
        size = 0
        for job in sorted(new, key=lambda job: -len(job.prompt)) if self._padded else new:
            group.append(job)
            size += len(job.prompt)
            scores = (len(group) + 1) * self._heads * len(group[0].prompt) ** 2
            if size >= pass_tokens(self._device) or (self._padded and scores > _MOST_SCORES):
                yield group
                group, size = [], 0
        if group:
            yield group

    def _encode(self, jobs: list[Job]) -> None:
        encoder = self._model.encoder
        sizes = [len(job.prompt) for job in jobs]
        longest = encoder.block[0].layer[0].SelfAttention.compute_bias(max(sizes), max(sizes))
        attend = (_together if self._padded else _one_by_one)(sizes, longest)
        ids = [token for job in jobs for token in job.prompt]
        hidden = encoder.embed_tokens(torch.tensor(ids, device=self._device))
        for block in encoder.block:
            layer, feed_forward = block.layer
            attention, normed = layer.SelfAttention, layer.layer_norm(hidden)
            projections = attention.q, attention.k, attention.v
            mixed = attend(*(self._split(one(normed).contiguous()) for one in projections))
            hidden = feed_forward(hidden + attention.o(mixed.flatten(1)))
        hidden = encoder.final_layer_norm(hidden)
        chains = [self._sources.chains[job.slot] for job in jobs]
        cells = Cells([cell for chain in chains for cell in chain.cells], self._device)
        for _, layer, _, _, cache in self._layers:
            attention = layer.EncDecAttention
            cache.write(cells, self._split(attention.k(hidden)), self._split(attention.v(hidden)))

    def _decode(self, jobs: list[Job], cross: PagedAttention, cross_mask: Tensor) -> Tensor:
        model = self._model
        chains = [self._targets.chains[job.slot] for job in jobs]
        for chain in chains:
            self._targets.extend(chain, 1)
        cells = Cells([chain.cells[-1] for chain in chains], self._device)
        ids = [job.tokens[-1] if job.tokens else self._start_id for job in jobs]
        hidden = model.decoder.embed_tokens(torch.tensor(ids, device=self._device))
        paged = None
        for own_layer, cross_layer, feed_forward, own_cache, cross_cache in self._layers:
            attention, normed = own_layer.SelfAttention, own_layer.layer_norm(hidden)
            own_cache.write(
                cells, self._split(attention.k(normed)), self._split(attention.v(normed))
            )
            if paged is None:
                paged = PagedAttention(chains, self._heads, own_cache)
                bias = self._position_bias(paged.distances) + paged.mask()
            mixed = paged(self._split(attention.q(normed)), own_cache, bias)
            hidden = attention.o(mixed.flatten(1)) + hidden
            attention, normed = cross_layer.EncDecAttention, cross_layer.layer_norm(hidden)
            mixed = cross(self._split(attention.q(normed)), cross_cache, cross_mask)
            hidden = feed_forward(attention.o(mixed.flatten(1)) + hidden)
        hidden = model.decoder.final_layer_norm(hidden)
        if model.config.scale_decoder_outputs:
            hidden = hidden * model.model_dim**-0.5
        return model.lm_head(hidden)

    def _position_bias(self, distances: Tensor) -> Tensor:
        """[jobs, heads, cells] for `distances` [jobs, 1, cells]."""
        if len(self._bias) < distances.shape[-1]:
            size = 2 * distances.shape[-1]
            attention = self._layers[0][0].SelfAttention
            last_row = attention.compute_bias(1, size, past_seen_tokens=size - 1)[0, :, 0]
            self._bias = last_row.flip(1).T.contiguous()
        return self._bias[distances[:, 0]].transpose(1, 2).contiguous()

    def _split(self, states: Tensor) -> Tensor:
        return states.view(-1, self._heads, self._dim)


def _one_by_one(sizes: list[int], bias: Tensor) -> _Attend:
    biases = [bias[..., :size, :size].contiguous() for size in sizes]

    def attend(*parts: Tensor) -> Tensor:
        pieces = (part.transpose(0, 1)[None].split(sizes, 2) for part in parts)
        return torch.cat([_attention(*one)[0] for one in zip(*pieces, biases, strict=True)])

    return attend


def _together(sizes: list[int], bias: Tensor) -> _Attend:
    """One kernel for all prompts, padded to the longest."""
    lengths, places = torch.tensor(sizes)[:, None], torch.arange(max(sizes))
    real = places < lengths
    tokens = (lengths.cumsum(0) - lengths + places * real).to(bias.device)
    kept = real.flatten().nonzero()[:, 0].to(bias.device)
    bias = bias.contiguous().masked_fill(~real.to(bias.device)[:, None, None], -torch.inf)

    def attend(*parts: Tensor) -> Tensor:
        with ready_kernels():
            output = _attention(*(part[tokens].transpose(1, 2) for part in parts), bias)
        return output.flatten(0, 1)[kept]

    return attend


def _attention(*inputs: Tensor) -> Tensor:
    """Queries, keys, values and bias, by head, to [prompts, tokens, heads, dim]."""
    return torch.nn.functional.scaled_dot_product_attention(*inputs, scale=1.0).transpose(1, 2)
