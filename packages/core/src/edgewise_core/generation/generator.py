"""A loaded model, as Python callers use it."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from edgewise_core.chat import Message
from edgewise_core.errors import Notify, UsageError
from edgewise_core.generation.answer import Answer, Options
from edgewise_core.generation.inputs import whole_number
from edgewise_core.generation.prompts import Prompt
from edgewise_core.generation.speaker import Event, KeptRows, Notice, Speaker

OnText = Callable[[str], object]
Speak = Callable[..., Iterator[Event]]
"""Calls a method of `Speaker`, given first, on the model's speaker, wherever that lives."""


class Generator:
    """Threads may share it: their calls take turns."""

    def __init__(self, speak: Speak, notify: Notify) -> None:
        self._speak, self._notify = speak, notify
        self._turn = threading.RLock()

    def generate(
        self,
        prompt: str | Prompt,
        options: Options | None = None,
        *,
        on_text: OnText | None = None,
        keep: bool = False,
        trace: KeptRows | None = None,
    ) -> Answer:
        """`on_text` gets the text piece by piece, as it comes. For `keep`, see `chat`."""
        with self._turn:
            events = self._speak(Speaker.one, _prompt(prompt), options or Options(), keep, trace)
            (answer,) = self._answers(events, on_text)
        return answer

    def generate_many(
        self,
        prompts: Iterable[str | Prompt] | Mapping[str, str | Prompt],
        options: Options | None = None,
        *,
        batch_size: int = 16,
    ) -> Iterator[Answer]:
        """Answers in input order. Every prompt is checked before the first one runs.

        The keys of a mapping name its prompts in messages.
        """
        if isinstance(prompts, str):
            raise UsageError("prompts is one string. Give a list, or call generate.")
        if not isinstance(prompts, Mapping):
            prompts = {f"Prompt {number}": prompt for number, prompt in enumerate(prompts, 1)}
        named = {name: _prompt(prompt) for name, prompt in prompts.items()}
        slots = whole_number("batch_size", batch_size, 1)
        with self._turn:
            events = self._speak(Speaker.many, named, options or Options(), slots)
            next(events)
        answers = self._answers(events, None)

        def take() -> Answer | None:
            with self._turn:
                return next(answers, None)

        return iter(take, None)

    def chat(self, options: Options | None = None) -> "Chat":
        """A conversation, which keeps its KV cache from turn to turn."""
        return Chat(self, options or Options())

    def _answers(self, events: Iterator[Event], on_text: OnText | None) -> Iterator[Answer]:
        for event in events:
            if isinstance(event, Answer):
                yield event
            elif isinstance(event, Notice):
                self._notify(event.message)
            elif event and on_text:
                on_text(event)


@dataclasses.dataclass
class Chat:
    generator: Generator
    options: Options
    messages: list[Message] = dataclasses.field(default_factory=list)
    images: list[Any] = dataclasses.field(default_factory=list)

    def say(
        self, text: str, images: Sequence[Any] = (), *, on_text: OnText | None = None
    ) -> Answer:
        """A turn that fails leaves the conversation as it was."""
        turn = Prompt(text, images=images)
        messages, pictures = [*self.messages, *turn.conversation()], [*self.images, *turn.images]
        prompt = Prompt(messages=messages, images=pictures)
        answer = self.generator.generate(prompt, self.options, on_text=on_text, keep=True)
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        self.images = pictures
        return answer


def _prompt(prompt: str | Prompt) -> Prompt:
    return prompt if isinstance(prompt, Prompt) else Prompt(prompt)
