"""The tokens to calibrate on: the model's own samples, and the user's."""

import dataclasses
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from edgewise_core.check.samples import Sample, encode
from edgewise_core.errors import ModelError
from edgewise_core.source.cache_size import cache_values
from edgewise_core.tokenizer import Tokenizer

# A model wrote these. They start differently, since a model's largest activations are those of the
# first token, and depend on which it is.
_OPENINGS = (
    "The history of|import|When I was|Scientists have|1.|Il était une fois|#|A new study|"
    "Question:|function|Once upon a time|El gobierno|Born in|If you want to|Theorem|<div|"
    "During the war,|We propose|Die Stadt|class|Ingredients:|He said|(a) Solve|According to|今天|"
    "It is well known|#include|On Monday,|Chapter|Why do|{|Our company|Москва|The album was|"
    "Patients with|Yesterday|Let x be|public static|At the end of the season,|This article|"
    "'Well,'|Water|2019 was|Under the law,|Located in|Hi everyone,|Many species|$"
)
_REQUESTS = (
    "Explain how vaccines work.|Write a Python function that reverses a string.|"
    "What is 17 times 24? Show your steps.|Tell me a short story about a fox.|"
    "Who was Napoleon?|Give me three tips for a job interview.|"
    "Translate into French: I am tired.|Why is the sky blue?|"
    "Write an email that asks for a day off.|Plan a weekend in Rome.|"
    "Summarise the plot of Hamlet.|What does a database index do?|Hello! How are you?|"
    "Write a poem about rain.|Factor x^2 - 9x.|Describe a car as JSON.|How do I cook rice?|"
    "Compare cats and dogs as pets.|What causes inflation?|¿Qué es la fotosíntesis?|"
    "I cannot sleep. Any advice?|Explain recursion in JavaScript.|List the planets in order.|"
    "Correct this: He go to school every days."
)
_SYSTEMS = ("You are a helpful assistant.", "Be brief.", "You are a patient teacher.")
_CHARACTERS = 8000
_CACHE_BYTES = 2**30


def starts(
    tokenizer: Tokenizer, samples: Sequence[Sample], rows: int, length: int
) -> list[list[int]]:
    """How each row begins. Up to three in four are the user's."""
    own = _own_starts(tokenizer, length)
    users = iter(_windows(tokenizer, samples, rows - rows // 4, length))
    return [(row % 4 != 3 and next(users, None)) or next(own) for row in range(rows)]


def _own_starts(tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    openings, requests = (itertools.cycle(text.split("|")) for text in (_OPENINGS, _REQUESTS))
    for row in itertools.count():
        ids = None
        if tokenizer.chat and row % 8 in (1, 4, 6):
            user = [{"role": "user", "content": next(requests)}]
            # A template's own system prompt can be long, and is the same in every row.
            system = [{"role": "system", "content": _SYSTEMS[row % 3]}] * (row % 8 != 1)
            ids = _chat(tokenizer, system + user) or _chat(tokenizer, user)
        yield (ids or tokenizer.encode(next(openings)))[:length]


def _chat(tokenizer: Tokenizer, messages: list[dict[str, str]]) -> list[int] | None:
    try:
        return encode(Sample(place="", kind="chat", messages=messages), tokenizer).ids
    except ModelError:  # some templates refuse a system message
        return None


def _windows(
    tokenizer: Tokenizer, samples: Sequence[Sample], count: int, length: int
) -> list[list[int]]:
    """Pieces from all over the user's samples. Those from the middle of one keep its BOS."""
    draw, windows = random.Random(0), set()
    # A long text is cut first, so that little of a large file is ever tokenised.
    parts = [
        dataclasses.replace(sample, text=sample.text[at : at + _CHARACTERS])
        for sample in samples
        for at in range(0, len(sample.text) or 1, _CHARACTERS)
    ]
    for sample in draw.sample(parts, min(len(parts), 4 * count)):
        ids = encode(sample, tokenizer).ids
        bos = ids[:1] if ids[:1] == [tokenizer.bos_id] else []
        step = length - len(bos)
        windows |= {(*bos, *ids[at : at + step]) for at in range(len(bos), len(ids), step)}
    return [list(ids) for ids in draw.sample(sorted(windows), min(len(windows), count))]


def continued(
    model: Any, starts: Sequence[Sequence[int]], length: int, tell: Callable[[int], None]
) -> Tensor:
    """[rows, length] tokens: each start, and then what the model says at temperature 1."""
    tokens = torch.tensor([[*start, *[-1] * (length - len(start))] for start in starts])
    row_bytes = 4 * length * cache_values(model.config.get_text_config().to_dict())
    (short,) = (tokens[:, -1] < 0).nonzero(as_tuple=True)
    tell((len(tokens) - len(short)) * length)
    draws = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0))
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for rows in short.chunk(-(-len(short) * row_bytes // _CACHE_BYTES) or 1):
        batch, cache, done = tokens[rows], None, 0
        for place in range(max(1, int((batch >= 0).sum(1).min())), length):
            ids = batch[:, done:place].to(model.device)
            output = model(ids, use_cache=True, **{key: cache})
            # A model that keeps its state elsewhere reads the whole row again.
            cache = output.get("cache", output.get("past_key_values"))
            done = 0 if cache is None else place
            drawn = draw(output.logits[:, -1], draws[rows, place]).cpu()
            batch[:, place] = torch.where(batch[:, place] < 0, drawn, batch[:, place])
            tell(len(rows))
        tokens[rows] = batch
    return tokens


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """A token for each row of logits, chosen by a number from 0 to 1."""
    bounds = logits.softmax(-1).cumsum(-1)
    if not bounds[..., -1].isfinite().all():
        raise ModelError("The model gives NaN or infinite logits. Download it again.")
    wanted = uniform.to(bounds.device)[..., None] * bounds[..., -1:]
    return torch.searchsorted(bounds, wanted)[..., 0]
