"""What a check asks of a worker that holds a model, besides scores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgewise_core.generation.sequence import Request
from edgewise_core.generation.steps import complete
from edgewise_core.workers import host

if TYPE_CHECKING:
    from edgewise_core.check.samples import Encoded, Sample


def write(prompts: list[list[int]], budget: int) -> list[list[int]]:
    """The likeliest tokens after each prompt, with the stop token if one came."""
    model, cursor = host.borrow()
    stops = model.tokenizer.stop_ids
    if together := getattr(model.engine, "write_together", None):
        return list(together(prompts, budget, stops))
    requests = (Request(prompt, budget, stop_ids=stops) for prompt in prompts)
    return [list(complete(cursor, request, model.tokenizer).tokens) for request in requests]


def decode(tokens: list[int]) -> str:
    return host.borrow()[0].tokenizer.decode(tokens, special=True)


def encode_samples(samples: Sequence["Sample"]) -> list["Encoded"]:
    from edgewise_core.check.samples import encode

    return [encode(sample, host.borrow()[0].tokenizer) for sample in samples]
