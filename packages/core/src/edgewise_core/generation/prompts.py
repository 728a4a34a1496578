"""Prompts: what they may be, their text, and reading a file of them."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from edgewise_core.chat import IMAGE_MARK, ChatTemplate, Message
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.system.rows import csv_rows, respelt
from edgewise_core.system.text import decode, json_values, read_stream, read_text
from edgewise_core.vision.pictures import Picture

_ROLES = ("system", "user", "assistant", "tool")
_COLUMNS = ("prompt", "id", "system", "n_predict", "images")
_STARTS_AS_CSV = re.compile(
    r'\s*+([\w "]{0,30}[,;\t])*[ "]*prompt[ "]*([,;\t][\w "]{0,30})*\n', re.IGNORECASE
)
_STARTS_AS_JSON = re.compile(r'\s*\{.*"(prompt|messages)"\s*:', re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    """One text or one conversation. `system` and `n_predict` override those of the whole run."""

    prompt: str | None = None
    messages: Sequence[Message] | None = None
    system: str | None = None
    n_predict: int | None = None
    id: Any = None
    """Copied to the output."""
    images: Sequence[Any] = ()
    """Paths, bytes or Pillow images. They go where the text says <image>, or else before it."""

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise UsageError('Give either "prompt" or "messages".')
        texts = [text for text in (self.prompt, self.system) if text is not None]
        if self.messages is not None:
            try:
                texts += [message[key] for message in self.messages for key in ("role", "content")]
                self.messages[0]
            except (TypeError, LookupError):
                raise UsageError('"messages" must list objects with role and content.') from None
        if not all(isinstance(text, str) for text in texts):
            raise UsageError('"prompt", "system", "role" and "content" must be strings.')
        for role in (message["role"] for message in self.messages or ()):
            # A chat template would copy it into the prompt as it is.
            if role != (meant := role.strip(" .").lower()) and meant in _ROLES:
                raise UsageError(f"The role {role!r} must be spelt {meant!r}.")
        if any(re.search("[\ud800-\udfff]", text) for text in texts):
            raise UsageError("The text is not valid Unicode. Encode it as UTF-8.")
        if self.n_predict is not None and (type(self.n_predict) is not int or self.n_predict < 0):
            raise UsageError(f"n_predict is {self.n_predict!r}; it must be a whole number from 0.")
        images = self.images if isinstance(self.images, list | tuple) else [self.images]
        marks = sum(message["content"].count(IMAGE_MARK) for message in self._messages())
        if images and marks not in (0, len(images)):
            raise UsageError(
                f"The prompt has {marks} {IMAGE_MARK} marks for {len(images)} pictures. Write one "
                "for each, or none to put the pictures first."
            )
        object.__setattr__(self, "images", tuple(map(Picture.of, images)))

    def conversation(self) -> list[Message]:
        """With a mark for each picture."""
        messages = self._messages()
        if self.images and not any(IMAGE_MARK in message["content"] for message in messages):
            at = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
            marked = IMAGE_MARK * len(self.images) + messages[at]["content"]
            messages[at] = {**messages[at], "content": marked}
        return messages

    def text(self, chat: ChatTemplate | None, system: str | None) -> str:
        """What the model continues. Without `chat`, that is the prompt as it is."""
        messages, system = self.conversation(), system if self.system is None else self.system
        if chat is None:
            if self.prompt is None or system is not None:
                raise UsageError(
                    "--raw uses no chat template, so it takes no system text or messages."
                )
            return str(messages[0]["content"])
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return chat.render(messages)

    def _messages(self) -> list[Message]:
        return list(self.messages or [{"role": "user", "content": self.prompt}])


def read_prompts(path: Path) -> dict[str, Prompt]:
    """The prompts of a text, JSON Lines or CSV file, by their place. `-` is standard input."""
    piped = str(path) == "-"
    name = "Standard input" if piped else path
    limit = 64, "Give the prompts in several runs."
    if piped:
        text = decode(read_stream(sys.stdin.buffer, name, *limit), name)
    else:
        text = read_text(path, *limit)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _STARTS_AS_JSON.match(text):
        values = json_values(text, name)
    elif path.suffix.lower() in (".csv", ".tsv") or _STARTS_AS_CSV.match(text):
        values = _sheet(text, name)
    else:
        lines = enumerate((line.lstrip("\ufeff").strip() for line in text.split("\n")), 1)
        values = ((f"{name}, line {number}", line) for number, line in lines if line)
    prompts = {}
    for place, value in values:
        try:
            if place in prompts:
                raise UsageError("This line has two prompts. Give each a line of its own.")
            prompts[place] = _parse(value)
        except EdgewiseError as error:
            raise type(error)(f"{place}: {error}") from None
    if not prompts:
        raise UsageError(f"{name} has no prompts. Write one on each line, below any header.")
    return prompts


def _sheet(text: str, name: object) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, row in csv_rows(text, name, ["prompt"]):
        row = dict(zip(respelt(row, _COLUMNS, place), row.values(), strict=True))
        if "prompt" not in row:
            raise UsageError(
                f"{name} has no column `prompt`, only {', '.join(map(repr, row)):.200}. Give it a "
                "header that names one, or save one prompt a line as a .txt file."
            )
        given = {key: value.strip() for key, value in row.items() if value is not None}
        # pandas writes 3.0 in a column that has empty cells.
        if (count := given.get("n_predict", "").removesuffix(".0")).isdecimal() and len(count) < 19:
            given["n_predict"] = int(count)
        yield place, given


def _parse(value: Any) -> Prompt:
    if isinstance(value, str):
        return Prompt(value)
    if not isinstance(value, dict):
        raise UsageError('Each line must be one JSON object, such as {"prompt": "What is AI?"}.')
    keys = [field.name for field in fields(Prompt)]
    if unknown := [key for key in value if key not in keys]:
        raise UsageError(f"The key {unknown[0]!r} is not one of {', '.join(keys)}.")
    if type(count := value.get("n_predict")) is float and count.is_integer():
        value = {**value, "n_predict": int(count)}  # as pandas writes it beside empty cells
    return Prompt(**value)
