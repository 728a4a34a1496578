"""Continuous batching for unmodified transformers models."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from itertools import repeat
from typing import Any

from edgewise_batcher.hf._settings import Settings
from edgewise_batcher.hf._slots import FEWEST, default_slots
from edgewise_batcher.hf._support import fallback_reason
from edgewise_core.errors import UsageError, require
from edgewise_core.generation import scheduler
from edgewise_core.generation.inputs import as_array, whole_number
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.sequence import Request, Result
from edgewise_core.tokenizer import Tokenizer

__all__ = ["fallback_reason", "generate", "stream"]


def generate(
    model: Any,
    prompts: Iterable[Any],
    max_new_tokens: int | Sequence[int] = 128,
    slots: int | None = None,
    *,
    stop_ids: int | Iterable[int] | None = None,
    stop_strings: Sequence[str] = (),
    sampling: Sampling | None = None,
    tokenizer: Tokenizer | None = None,
    plain: bool = False,
) -> list[Result]:
    """Continue each list of ids, and return the results in input order.

    Without `sampling` the tokens are those of `model.generate(do_sample=False)`. `stop_ids`
    replaces the model's EOS ids. `plain` ignores the penalties and other rules in the model's
    generation_config. `slots` is 64 by default, or more if memory holds a list's longest requests.
    An exception in the run carries the results so far as `error.finished`.
    """
    given = as_array(max_new_tokens).tolist()
    if isinstance(given, list):
        prompts = list(prompts)
        if len(given) != len(prompts):
            raise UsageError(
                f"max_new_tokens has {len(given)} numbers for {len(prompts)} prompts. "
                "Give one number, or one for each prompt."
            )
    budgets = given if isinstance(given, list) else repeat(whole_number("max_new_tokens", given, 0))
    base = Request(None, 0, stop_strings=stop_strings, sampler=sampling)
    settings = Settings(model, plain, stop_ids)
    requests = settings.check(
        replace(base, prompt=prompt, max_new_tokens=budget)
        for prompt, budget in zip(prompts, budgets, strict=False)
    )

    def results() -> Iterator[Result]:
        # In a list, a mistake in the last prompt is reported before the model runs.
        checked = list(requests) if isinstance(prompts, Sized) else requests
        yield from _results(settings, checked, slots, tokenizer)

    return scheduler.collect(results())


def stream(
    model: Any,
    requests: Iterable[Request],
    *,
    slots: int = FEWEST,
    tokenizer: Tokenizer | None = None,
    ordered: bool = False,
    plain: bool = False,
) -> Iterator[Result]:
    """Yield results as they finish, or with `ordered` in input order. Requests are read lazily."""
    settings = Settings(model, plain, None)
    results = _results(settings, settings.check(requests), slots, tokenizer)
    return scheduler.in_order(results) if ordered else results


def _results(
    settings: Settings, requests: Iterable[Request], slots: int | None, tokenizer: Tokenizer | None
) -> Iterator[Result]:
    require("torch", "transformers", package="batcher", extra="hf")
    from edgewise_batcher.hf import _causal, _fallback, _t5, _twin

    model, packed = settings.model, not fallback_reason(settings.model)
    if slots is None:
        slots = default_slots(model, requests) if packed and isinstance(requests, list) else FEWEST
    slots, requests = whole_number("slots", slots, 1), settings.with_rules(requests)
    if not packed:
        return _fallback.stream(settings, requests, slots, tokenizer)
    step: scheduler.Step
    if model.config.is_encoder_decoder:
        step = _t5.T5Step(model, settings.start_id)
    elif _twin.is_accelerator(model.device):
        step = _causal.AcceleratedStep(model)
    else:
        step = _causal.CausalStep(model)
    return scheduler.stream(step, requests, slots=slots, tokenizer=tokenizer)
