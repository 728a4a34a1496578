"""A step of a decoder-only model: every job's tokens packed into one row, without padding."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from edgewise_batcher.hf._cache import Cells, LayerCache, PagedAttention
from edgewise_batcher.hf._pages import Chain, PageTable
from edgewise_batcher.hf._twin import answer, pass_tokens, twin
from edgewise_core.errors import ModelError
from edgewise_core.generation.sequence import Job

_ATTENTION = "edgewise_packed"


@dataclass(slots=True)
class _Span:
    """Tokens of one job, from position `start`."""

    job: Job
    chain: Chain
    start: int
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class CausalStep:
    def __init__(self, model: Any) -> None:
        AttentionInterface.register(_ATTENTION, _attention)
        self._model = twin(model)
        self._model.config._attn_implementation = _ATTENTION
        self._device = model.device
        self._table = PageTable()
        # No lambda over self: a cycle would keep the cache's memory after the run.
        self._caches: dict[int, LayerCache] = defaultdict(partial(LayerCache, self._table))

    def __call__(self, jobs: list[Job], new: list[Job]) -> Any:
        chosen: dict[Job, Any] = {}
        greedy = all(job.greedy for job in jobs)
        with torch.inference_mode():
            for spans in self._passes(jobs, new):
                ready, logits = self._forward(spans)
                if ready:
                    chosen.update(zip(ready, answer(logits, greedy), strict=True))
        return [chosen[job] for job in jobs]

    def _passes(self, jobs: list[Job], new: list[Job]) -> Iterator[list[_Span]]:
        table, spans = self._table, []
        for job in jobs:
            if job.tokens:
                chain = table.chains[job.slot]
                spans.append(_Span(job, chain, len(chain.cells), job.tokens[-1:]))
                table.extend(chain, 1)
        prompts = []
        for job in new:
            chain = table.open(job.slot, job.prompt)
            prompts.append((job, chain, len(chain.cells)))
            table.extend(chain, len(job.prompt) - len(chain.cells))
        # In this order, a shared prefix is written no later than the pass that first reads it.
        room = limit = pass_tokens(self._device)
        for job, chain, start in prompts:
            while start < len(job.prompt):
                if not room:
                    yield spans
                    spans, room = [], limit
                spans.append(_Span(job, chain, start, job.prompt[start : start + room]))
                start, room = spans[-1].end, room - len(spans[-1].tokens)
        yield spans

    def _forward(self, spans: list[_Span]) -> tuple[list[Job], Tensor]:
        """Run one pass. Returns the jobs whose last token was in it, and their logits."""
        tokens: list[int] = []
        positions: list[int] = []
        rows, jobs = [], []
        for span in spans:
            tokens += span.tokens
            positions += range(span.start, span.end)
            if span.end == len(span.chain.cells):
                rows.append(len(tokens) - 1)
                jobs.append(span.job)
        ids = torch.tensor([tokens, positions], device=self._device)
        packed = _Pass(spans, self._caches, self._device)
        logits = self._model(
            input_ids=ids[:1],
            position_ids=ids[1:],
            use_cache=False,
            logits_to_keep=0 if len(rows) == len(tokens) else ids.new_tensor(rows),
            output_attentions=False,
            output_hidden_states=False,
            return_dict=True,
            edgewise_pass=packed,
        ).logits
        if packed.calls != self._model.config.num_hidden_layers:
            raise ModelError(
                f"{packed.calls} of the model's {self._model.config.num_hidden_layers} layers went "
                "through transformers' attention interface, so its tokens would be wrong. "
                "Use the model's own generate method."
            )
        return jobs, logits[0]


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *_: Any,
    edgewise_pass: "_Pass",
    scaling: float | None = None,
    sliding_window: int | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    parts = (part[0].transpose(0, 1) for part in (queries, keys, values))
    return edgewise_pass.attend(module.layer_idx, scale, sliding_window, *parts)[None], None


class _Pass:
    """The attention of one forward pass: first a token of each running job, then prompts."""

    def __init__(self, spans: list[_Span], caches: dict[int, LayerCache], device: Any) -> None:
        self.calls = 0
        self._caches, self._device = caches, device
        self._running = [span.chain for span in spans if span.job.tokens]
        self._prompts = [
            (span, Cells(span.chain.cells[: span.start], device) if span.start else None)
            for span in spans[len(self._running) :]
        ]
        self._cells = Cells(
            [cell for s in spans for cell in s.chain.cells[s.start : s.end]], device
        )
        self._paged: PagedAttention | None = None
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(
        self,
        layer: int,
        scale: float,
        window: int | None,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        """Every tensor is [tokens, heads, dim]."""
        self.calls += 1
        cache = self._caches[layer]
        cache.write(self._cells, keys, values)
        outputs = []
        if at := len(self._running):
            self._paged = self._paged or PagedAttention(self._running, queries.shape[1], cache)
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
        return torch.cat(outputs) if self._prompts else outputs[0]


def _causal_mask(span: _Span, window: int | None, like: Tensor) -> Tensor:
    visible = like.new_ones(len(span.tokens), span.end, dtype=torch.bool).tril(span.start)
    if window is not None:
        visible = visible.triu(span.start - window + 1)
    return torch.where(visible, 0.0, -torch.inf).to(like.dtype)
