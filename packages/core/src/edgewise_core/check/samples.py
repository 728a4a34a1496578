"""A text or a conversation, and which of its tokens are the model's to predict."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgewise_core.chat import Message, adds_bos
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.tokenizer import Tokenizer

# Some templates print the date, and the same sample must give the same tokens on any day.
_DATE = "2025-01-01"


@dataclass(frozen=True, kw_only=True)
class Sample:
    """It has either `text` or `messages`."""

    place: str
    """Where it came from, for messages."""
    kind: str
    text: str = ""
    messages: Sequence[Message] = ()
    tools: Sequence[Mapping[str, Any]] | None = None


class Encoded(NamedTuple):
    ids: list[int]
    scored: list[int]
    """The ascending places in `ids` of a text's tokens, or of the assistant's. Never 0."""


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
    chat = tokenizer.chat.given({"tools": sample.tools} if sample.tools else {}, _DATE)
    bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id], special=True)

    messages = list(sample.messages)
    if chat.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": chat.system})

    def up_to(count: int) -> list[int]:
        try:
            # `render` would leave the last message open, without its tool calls and its end.
            text = chat._render(messages[:count], messages[count - 1]["role"] != "assistant")
        except ModelError as error:
            raise ModelError(f"{sample.place}: {error}") from error
        return tokenizer.encode(text, special=adds_bos(text, bos, chat))

    ids = up_to(len(messages))
    turns = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    starts = [max(1, len(os.path.commonprefix([ids, up_to(turn)]))) for turn in turns]
    scored: list[int] = []
    for turn, start, limit in zip(turns, starts, [*starts[1:], len(ids)], strict=False):
        # A template may write a turn differently once it is no longer the last, as Qwen3's does.
        ends = (place + 1 for place in range(start, limit) if ids[place] in tokenizer.stop_ids)
        stop = next(ends, None) or len(os.path.commonprefix([ids, up_to(turn + 1)]))
        scored += range(start, min(stop, limit))
    return Encoded(ids, scored)
