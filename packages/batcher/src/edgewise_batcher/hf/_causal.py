"""A step of a decoder-only model: every job's tokens packed into one row, without padding."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from edgewise_batcher.hf import _padded, _replay
from edgewise_batcher.hf._cache import LayerCache, PagedPass
from edgewise_batcher.hf._pages import Chain, PageTable, Span
from edgewise_batcher.hf._twin import answer, pass_tokens, twin
from edgewise_core.errors import ModelError
from edgewise_core.generation.sequence import Job

_ATTENTION = "edgewise_packed"
_KEYS_AHEAD = 256
"""A recorded step's keys are padded to a multiple of this, so that its shape lasts."""


class CausalStep:
    """For the CPU, where attention reads the cache in place."""

    def __init__(self, model: Any) -> None:
        AttentionInterface.register(_ATTENTION, _attention)
        self._model = twin(model)
        self._model.config._attn_implementation = _ATTENTION
        self._device = model.device
        self._table = PageTable()
        # No lambda over self: a cycle would keep the cache's memory after the run.
        self._caches: dict[int, LayerCache] = defaultdict(partial(LayerCache, self._table))

    def __call__(self, jobs: list[Job], new: list[Job]) -> Any:
        chosen: dict[Chain, Any] = {}
        greedy = all(job.greedy for job in jobs)
        with torch.inference_mode():
            for spans in self._passes(jobs, new):
                spans.sort(key=_padded.order)
                ends = accumulate(len(span.tokens) for span in spans)
                ready = {
                    span.chain: end - 1
                    for span, end in zip(spans, ends, strict=True)
                    if span.end == len(span.chain.cells)
                }
                logits = self._logits(spans, list(ready.values()))
                if ready:
                    chosen.update(zip(ready, answer(logits, greedy), strict=True))
        return [chosen[self._table.chains[job.slot]] for job in jobs]

    def _passes(self, jobs: list[Job], new: list[Job]) -> Iterator[list[Span]]:
        table, spans = self._table, []
        for job in jobs:
            if job.tokens:
                chain = table.chains[job.slot]
                spans.append(Span(chain, len(chain.cells), job.tokens[-1:]))
                table.extend(chain, 1)
        prompts = []
        for job in new:
            chain = table.open(job.slot, job.prompt)
            prompts.append((chain, len(chain.cells)))
            table.extend(chain, len(job.prompt) - len(chain.cells))
        # In this order, a shared prefix is written no later than the pass that first reads it.
        room = limit = pass_tokens(self._device)
        for chain, start in prompts:
            while start < len(chain.prompt):
                if not room:
                    yield spans
                    spans, room = [], limit
                spans.append(Span(chain, start, chain.prompt[start : start + room]))
                start, room = spans[-1].end, room - len(spans[-1].tokens)
        yield spans

    def _logits(self, spans: list[Span], rows: list[int]) -> Tensor:
        """Run one pass, and return the logits of the tokens at `rows`."""
        return self._forward(PagedPass(spans, self._caches, self._device), rows)

    def _forward(self, packed: PagedPass | _padded.PaddedPass, rows: list[int]) -> Tensor:
        layers = []

        def attend(layer: int, *arguments: Any) -> Tensor:
            layers.append(layer)
            return packed.attend(layer, *arguments)

        logits = self._model(
            input_ids=packed.ids[None],
            position_ids=packed.positions[None],
            use_cache=False,
            logits_to_keep=0 if len(rows) == len(packed.ids) else packed.ids.new_tensor(rows),
            output_attentions=False,
            output_hidden_states=False,
            return_dict=True,
            edgewise_attend=attend,
        ).logits
        if len(layers) != self._model.config.num_hidden_layers:
            raise ModelError(
                f"{len(layers)} of the model's {self._model.config.num_hidden_layers} layers went "
                "through transformers' attention interface, so its tokens would be wrong. "
                "Use the model's own generate method."
            )
        return logits[0]


class AcceleratedStep(CausalStep):
    """For other devices, where the number of kernels counts for more than the bytes moved."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._store = _padded.Store(self._table)
        self._replay = _replay.Replay(self._device) if _replay.can_record(model) else None
        self._rows = 0

    def _logits(self, spans: list[Span], rows: list[int]) -> Tensor:
        count, cells = len(spans), self._store.reserve()
        replay = self._replay if len(rows) == count and len(spans[-1].tokens) == 1 else None
        if replay:
            # Copies of the last sequence stand in for those that ended, until few are left.
            self._rows = self._rows if count <= self._rows < 4 * count + 16 else count
            spans = spans + spans[-1:] * (self._rows - count)
        shapes, numbers = _padded.plan(spans, _KEYS_AHEAD) if replay else _padded.plan(spans)

        def run(numbers: Tensor) -> Tensor:
            packed = _padded.PaddedPass(shapes, numbers, self._store)
            with _padded.ready_kernels():
                return self._forward(packed, list(range(len(spans))) if replay else rows)

        if replay:
            return replay((shapes, cells), run, torch.from_numpy(numbers))[:count]
        return run(torch.from_numpy(numbers).to(self._device))


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *_: Any,
    edgewise_attend: Callable[..., Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    return edgewise_attend(module.layer_idx, scale, sliding_window, queries, keys, values), None
