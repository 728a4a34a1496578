"""The built-in samples, from builtin.toml."""

import functools
import tomllib
from importlib import resources
from typing import Any

from edgewise_core.check.samples import Sample

LONG = "long"
"""The kind of the one long text."""


@functools.cache
def _written() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("builtin.toml").read_text("utf-8"))


def builtin_rounds(*, chats: bool = True) -> list[list[Sample]]:
    """Each has every kind but the long one. Leave out the `chats` for a model with no template."""
    rounds = [
        [
            Sample(place=f"{kind} {number}", kind=kind, text=text)
            for kind, text in zip(_written()["texts"], texts, strict=True)
        ]
        for number, texts in enumerate(zip(*_written()["texts"].values(), strict=True), 1)
    ]
    for index, (question, reply) in enumerate(_written()["chats"] if chats else []):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        chat = Sample(place=f"chat {index + 1}", kind="chat", messages=messages)
        rounds[index // 2].insert(index % 2, chat)
    return rounds


def builtin_samples(*, chats: bool = True) -> list[Sample]:
    return [sample for samples in builtin_rounds(chats=chats) for sample in samples]


def long_sample() -> Sample:
    return Sample(place="the long text", kind=LONG, text=_written()["long"])


def builtin_prompts(*, chats: bool = True) -> list[Sample]:
    """For the replies that are shown."""
    if not chats:
        return [Sample(place=text, kind="text", text=text) for text in _written()["openings"]]
    return [
        Sample(place=text, kind="chat", messages=[{"role": "user", "content": text}])
        for text in _written()["questions"]
    ]
