"""Length-sorted `generate` batches, for models that the packed path is not proven on."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from edgewise_batcher.hf._settings import GREEDY, RULES, Settings
from edgewise_batcher.hf._support import rope_follows_length
from edgewise_core.generation.inputs import as_array
from edgewise_core.generation.sequence import Job, Request, Result
from edgewise_core.tokenizer import Tokenizer

_SORTED_BATCHES = 16
_MASK_SUFFICES = ("bloom", "mamba", "mpt")


def stream(
    settings: Settings, requests: Iterable[Request], slots: int, tokenizer: Tokenizer | None
) -> Iterator[Result]:
    jobs = (Job(request, index, 0, tokenizer) for index, request in enumerate(requests))
    while True:
        window: list[Job] = []
        try:
            window.extend(islice(jobs, slots * _SORTED_BATCHES))
        except Exception:
            yield from _run_window(settings, window, slots)
            raise
        if not window:
            return
        yield from _run_window(settings, window, slots)


def _run_window(settings: Settings, jobs: list[Job], slots: int) -> Iterator[Result]:
    yield from (job.result() for job in jobs if not job.budget)
    for batch in _batches(settings, [job for job in jobs if job.budget], slots):
        try:
            _generate(settings.model, batch)
        except BaseException:
            yield from (job.result() for job in batch if job.finish_reason)
            raise
        yield from (job.result() for job in batch)


def _batches(settings: Settings, jobs: list[Job], slots: int) -> Iterator[list[Job]]:
    """Group jobs so that none is changed by its neighbours."""
    model = settings.model
    # A model that is given no positions counts padding among them, or feeds it to its state.
    # RWKV (transformers 5.27) mixes up the rows of a batch even without padding.
    if rope_follows_length(model.config) or not (
        model.config.is_encoder_decoder
        or model.config.model_type in _MASK_SUFFICES
        or "position_ids" in inspect.signature(model.forward).parameters
    ):
        yield from ([job] for job in jobs)
        return
    batch: list[Job] = []
    for job in sorted(jobs, key=lambda job: (-len(job.prompt), job.budget)):
        if batch:
            width = len(batch[0].prompt)
            # Padding may at most double a prompt. Finished rows run on, and need positions too.
            overruns = settings.context is not None and job.budget > settings.room(width)
            if len(batch) == slots or overruns or 2 * len(job.prompt) < width:
                yield batch
                batch = []
        batch.append(job)
    if batch:
        yield batch


def _generate(model: Any, jobs: list[Job]) -> None:
    """`generate` only runs the model: the jobs choose each token and say when to stop."""
    width = len(jobs[0].prompt)
    ids = torch.zeros(len(jobs), width, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for row, job in enumerate(jobs):
        size = len(job.prompt)
        span = slice(size) if model.config.is_encoder_decoder else slice(width - size, width)
        ids[row, span], mask[row, span] = torch.tensor(job.prompt), 1

    def choose(_: Any, scores: Any) -> Any:
        for job, logits in zip(jobs, as_array(scores), strict=True):
            if not job.finish_reason:
                job.push(job.sampler(logits))
        chosen = torch.tensor([job.tokens[-1:] for job in jobs], device=scores.device)
        return torch.zeros_like(scores).scatter_(1, chosen, 1)

    def finished(so_far: Any, *_: Any, **__: Any) -> Any:
        return torch.tensor([bool(job.finish_reason) for job in jobs], device=so_far.device)

    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=max(job.budget for job in jobs),
            eos_token_id=None,
            pad_token_id=0,
            logits_processor=[choose],
            stopping_criteria=[finished],
            **GREEDY,
            **dict.fromkeys(RULES),
        )
    finally:
        for module in training:
            module.training = True
