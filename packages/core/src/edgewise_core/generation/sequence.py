"""The state of one sequence being generated, and the loop that runs it alone."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from edgewise_core.cursor import Cursor
from edgewise_core.errors import UsageError
from edgewise_core.generation.sampling import Sampler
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


def generate(
    cursor: Cursor, prompt: Sequence[int], state: Decoding, start: int = 0
) -> Iterator[int]:
    """Yield each new token, after `state` has taken it. `prompt` follows `start` held tokens."""
    tokens = prompt
    while state.finish_reason is None:
        token = state.sampler(cursor.last_row(tokens, start))
        start += len(tokens)
        tokens = [token]
        state.push(token)
        yield token
