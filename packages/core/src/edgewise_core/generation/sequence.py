"""One sequence to generate: the request, its state while it runs, and its result."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from edgewise_core.errors import UsageError
from edgewise_core.generation.sampling import Sampler, Sampling
from edgewise_core.logits import check_row
from edgewise_core.tokenizer import TextStream, Tokenizer

FinishReason = Literal["eos", "stop", "length"]
"""A stop id, a stop string, or the end of the budget."""


class Decoding:
    """Takes tokens until a stop rule holds.

    `tokens` keeps the stop id that ended it. `text` needs a tokenizer, and ends before that id
    or before the first stop string.
    """

    __slots__ = (
        "_shown",
        "_stream",
        "_text",
        "budget",
        "finish_reason",
        "sampler",
        "stop_ids",
        "stop_strings",
        "tokens",
    )

    def __init__(
        self,
        budget: int,
        *,
        stop_ids: Collection[int] = (),
        stop_strings: Sequence[str] = (),
        tokenizer: Tokenizer | None = None,
        sampler: Sampler = check_row,
    ) -> None:
        if not hasattr(budget, "__index__") or budget < 0:
            raise UsageError(
                f"The budget of new tokens is {budget!r}; it must be a whole number, 0 or more."
            )
        if isinstance(stop_strings, str):
            stop_strings = [stop_strings]  # not one stop for each letter
        if stop_strings and tokenizer is None:
            raise UsageError("Stop strings need a tokenizer.")
        self.budget = budget
        self.stop_ids = stop_ids
        self.stop_strings = [stop for stop in stop_strings if stop] if stop_strings else []
        self.sampler = sampler
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None if budget else "length"
        self._stream = None if tokenizer is None else TextStream(tokenizer)
        self._text = ""
        self._shown = 0

    @property
    def text(self) -> str:
        return self._text

    def push(self, token: int) -> FinishReason | None:
        """Add a token, and say why the sequence is over if it is."""
        self.tokens.append(token)
        if token in self.stop_ids:
            self.finish_reason = "eos"
        elif len(self.tokens) >= self.budget:
            self.finish_reason = "length"
        if self._stream is not None:
            piece = "" if self.finish_reason == "eos" else self._stream.push(token)
            self._add_text(piece + self._stream.flush() if self.finish_reason else piece)
        return self.finish_reason

    def new_text(self) -> str:
        """The text since the last call, less an end that may yet become a stop string."""
        end = len(self._text)
        if self.finish_reason is None:
            end -= max(
                (
                    size
                    for stop in self.stop_strings
                    for size in range(1, len(stop))
                    if self._text.endswith(stop[:size])
                ),
                default=0,
            )
        piece, self._shown = self._text[self._shown : end], max(self._shown, end)
        return piece

    def _add_text(self, piece: str) -> None:
        old = len(self._text)
        self._text += piece
        found = [self._text.find(stop, max(0, old - len(stop) + 1)) for stop in self.stop_strings]
        if cuts := [index for index in found if index >= 0]:
            self._text = self._text[: min(cuts)]
            self.finish_reason = "stop"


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
