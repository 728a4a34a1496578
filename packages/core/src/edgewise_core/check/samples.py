"""A text or a conversation, and which of its tokens are the model's to predict."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from edgewise_core.chat import ChatTemplate, Message, adds_bos
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.evaluation.requests import CHAT_DATE
from edgewise_core.tokenizer import Tokenizer, spelled_bos

LONGEST = 4096
"""No more of one text's tokens are scored."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """It has either `text` or `messages`."""

    place: str
    """Where it came from, for messages."""
    kind: str
    text: str = ""
    messages: Sequence[Message] = ()
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""

    @property
    def waits(self) -> bool:
        """Whether it is a conversation in which the assistant is next to speak."""
        return bool(self.messages) and self.messages[-1]["role"] != "assistant"

    def given(self, variables: Mapping[str, Any], system: str | None) -> Self:
        """`system` is for a conversation that has no system prompt of its own."""
        messages = self.messages
        if system and messages and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return dataclasses.replace(self, messages=messages, variables=variables)

    def prompt(self) -> Self:
        """What an app sends to get the last of the assistant's turns."""
        asking = [n for n, message in enumerate(self.messages, 1) if message["role"] != "assistant"]
        return dataclasses.replace(self, messages=self.messages[: max(asking, default=0)])

    def render(self, chat: ChatTemplate, count: int | None = None) -> str:
        """Its first `count` messages, and the prompt for a reply if the assistant is next."""
        tools = {"tools": self.tools} if self.tools else {}
        messages = self.messages[:count]
        try:
            # `render` would leave the last message open, without its tool calls and its end.
            return chat.given({**self.variables, **tools}, CHAT_DATE).render_whole(
                messages, messages[-1]["role"] != "assistant"
            )
        except ModelError as error:
            raise ModelError(f"{self.place}: {error}") from error


class Encoded(NamedTuple):
    ids: list[int]
    scored: list[int]
    """The ascending places in `ids` of a text's tokens, or of the assistant's. Never 0."""

    def within(self, window: int) -> "Encoded":
        return Encoded(self.ids[:window], [place for place in self.scored if place < window])


def encode(sample: Sample, tokenizer: Tokenizer) -> Encoded:
    """A conversation that awaits a reply ends with the template's prompt for one."""
    if not sample.messages:
        ids = tokenizer.encode(sample.text)
        return Encoded(ids, list(range(1, len(ids))))
    if tokenizer.chat is None:
        raise UsageError(
            f"{sample.place} is a conversation, and the model has no chat template. "
            "Give plain text."
        )
    chat = tokenizer.chat
    bos = spelled_bos(tokenizer)
    sample = sample.given(sample.variables, chat.system)
    messages = sample.messages

    def up_to(count: int) -> list[int]:
        text = sample.render(chat, count)
        return tokenizer.encode(text, special=adds_bos(text, bos, chat))

    ids = up_to(len(messages))
    turns = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    starts: list[int] = []
    for turn in turns:  # each costs as much as the text before it
        starts.append(max(1, len(os.path.commonprefix([ids, up_to(turn)]))))
        if starts[-1] >= LONGEST:
            break
    scored: list[int] = []
    for turn, start, limit in zip(turns, starts, [*starts[1:], len(ids)], strict=False):
        # A template may write a turn differently once it is no longer the last, as Qwen3's does.
        ends = (place + 1 for place in range(start, limit) if ids[place] in tokenizer.stop_ids)
        stop = next(ends, None) or len(os.path.commonprefix([ids, up_to(turn + 1)]))
        scored += range(start, min(stop, limit))
    return Encoded(ids, scored)
