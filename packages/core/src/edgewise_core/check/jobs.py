"""What a check asks of a worker that holds a model, besides scores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgewise_core.generation.sequence import Request
from edgewise_core.generation.steps import complete, complete_many
from edgewise_core.workers import host

if TYPE_CHECKING:
    from edgewise_core.check.samples import Encoded, Sample


def write(prompts: list[list[int]], budget: int) -> list[list[int]]:
    """The likeliest tokens after each prompt, with the stop token if one came. A lone prompt is
    answered as an app would have it, a row at a time."""
    model, cursor = host.borrow()
    requests = [Request(prompt, budget, stop_ids=model.tokenizer.stop_ids) for prompt in prompts]
    if len(requests) == 1:
        return [list(complete(cursor, requests[0], model.tokenizer).tokens)]
    return [list(result.tokens) for result in complete_many(cursor, requests, model.tokenizer)]


def decode(tokens: list[int]) -> str:
    return host.borrow()[0].tokenizer.decode(tokens, special=True)


def encode_samples(samples: Sequence["Sample"]) -> list["Encoded"]:
    from edgewise_core.check.samples import encode

    return [encode(sample, host.borrow()[0].tokenizer) for sample in samples]
