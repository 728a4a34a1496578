"""A request, its state while it runs, and its result."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from edgewise_core.errors import UsageError
from edgewise_core.generation.sampling import Sampler, Sampling
from edgewise_core.generation.sequence import Decoding, FinishReason
from edgewise_core.logits import check_row
from edgewise_core.tokenizer import Tokenizer


@dataclass(slots=True)
class Request:
    prompt: Any
    """Usually token ids. The scheduler hands it to the step function unread."""
    max_new_tokens: int
    _: KW_ONLY
    stop_ids: Collection[int] | None = None
    """None means the model's own in `hf`, and none elsewhere."""
    stop_strings: Sequence[str] = ()
    sampler: Sampling | Sampler | None = None
    """None is greedy. A `Sampling` draws from its seed and the request's place in the input."""


@dataclass(slots=True)
class Result:
    index: int
    """The request's place in the input."""
    tokens: list[int]
    """The new tokens, with the stop id if one ended them."""
    finish_reason: FinishReason
    text: str = ""
    """Empty without a tokenizer. It ends before the stop id or stop string."""


class Job(Decoding):
    """A request that holds a slot. Step functions read `slot`, `prompt`, `tokens` and `budget`."""

    __slots__ = ("index", "prompt", "slot")

    def __init__(self, request: Request, index: int, slot: int, tokenizer: Tokenizer | None):
        sampler = request.sampler
        if isinstance(sampler, Sampling):
            sampler = sampler.sampler(index)
        try:
            super().__init__(
                request.max_new_tokens,
                stop_ids=() if request.stop_ids is None else request.stop_ids,
                stop_strings=request.stop_strings,
                tokenizer=tokenizer,
                sampler=sampler or check_row,
            )
        except UsageError as error:
            raise UsageError(f"Request {index}: {error}") from None
        self.index = index
        self.prompt = request.prompt
        self.slot = slot

    @property
    def greedy(self) -> bool:
        return self.sampler is check_row

    def result(self) -> Result:
        assert self.finish_reason is not None
        return Result(self.index, self.tokens, self.finish_reason, self.text)
