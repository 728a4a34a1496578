"""Prompts: what they may be, reading a file of them, and their token ids."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from edgewise_core.chat import ChatTemplate, Message
from edgewise_core.errors import UsageError
from edgewise_core.system.text import decode, json_values
from edgewise_core.tokenizer import Tokenizer

_ROLES = ("system", "user", "assistant", "tool")
_STARTS_AS_JSON = re.compile(r'\s*\{.*"(prompt|messages)"\s*:', re.IGNORECASE)
MOONLIGHT_SYSTEM = "You are a helpful assistant provided by Moonshot-AI."
_MOONLIGHT_CHAT = ChatTemplate(
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>"
    "{% endfor %}<|im_assistant|>assistant<|im_middle|>"
)


@dataclass(frozen=True)
class Prompt:
    """One text or one conversation. `system` and `n_predict` override those of the whole run."""

    prompt: str | None = None
    messages: Sequence[Message] | None = None
    system: str | None = None
    n_predict: int | None = None
    id: Any = None
    """Copied to the output."""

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


def read_prompts(path: Path) -> dict[str, Prompt]:
    """The prompts of a text or JSON Lines file, by their place in it. `-` is standard input."""
    piped = str(path) == "-"
    name = "Standard input" if piped else path
    text = decode(sys.stdin.buffer.read() if piped else path.read_bytes(), name)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _STARTS_AS_JSON.match(text):
        values = json_values(text, name)
    else:
        lines = enumerate((line.lstrip("\ufeff").strip() for line in text.split("\n")), 1)
        values = ((f"{name}, line {number}", line) for number, line in lines if line)
    prompts = {}
    for place, value in values:
        try:
            if place in prompts:
                raise UsageError("This line has two prompts. Give each a line of its own.")
            prompts[place] = _parse(value)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from None
    if not prompts:
        raise UsageError(f"{name} has no prompts. Write one on each line.")
    return prompts


def _parse(value: Any) -> Prompt:
    if isinstance(value, str):
        return Prompt(value)
    if not isinstance(value, dict):
        raise UsageError('Each line must be one JSON object, such as {"prompt": "What is AI?"}.')
    keys = [field.name for field in fields(Prompt)]
    if unknown := [key for key in value if key not in keys]:
        raise UsageError(f"The key {unknown[0]!r} is not one of {', '.join(keys)}.")
    return Prompt(**value)


def encode(
    prompt: Prompt, tokenizer: Tokenizer, family: str, *, system: str | None, raw: bool
) -> list[int]:
    system = system if prompt.system is None else prompt.system
    if raw:
        if prompt.prompt is None or system is not None:
            raise UsageError("--raw uses no chat template, so it takes no system text or messages.")
        return tokenizer.encode(prompt.prompt)
    template = tokenizer.chat
    if family == "deepseek_v3" and len(tokenizer.encode("<|im_middle|>", special=False)) == 1:
        template = template or _MOONLIGHT_CHAT
        system = MOONLIGHT_SYSTEM if system is None else system
    if template is None:
        raise UsageError("The model has no chat template. Use --raw to continue the text as it is.")
    messages = list(prompt.messages or [{"role": "user", "content": prompt.prompt}])
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return tokenizer.encode(template.render(messages), special=False)
