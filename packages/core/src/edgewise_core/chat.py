"""Chat templates, rendered as transformers renders them, without transformers."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from edgewise_core.errors import ModelError, reason

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]
IMAGE_MARK = "<image>"
"""Where a picture goes in a text, for lm-eval and for the models alike."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Such as `bos_token`, `enable_thinking` and `tools`."""
    parts: bool = False
    """The template takes a message as a list of texts and pictures. Some drop a plain string."""
    system: str | None = None
    """The system prompt that the app puts before a conversation that has none."""
    bos: Literal["never", "if missing", "always"] = "never"
    """When the app adds the tokenizer's BOS to the rendered text: transformers' tokenizers never
    do, its processors do if it is missing, and MNN always does."""
    date: str | None = None
    """What the template takes for today, as YYYY-MM-DD. None is the real date."""
    tool_use: str | None = None
    """The template that takes the place of `source` when there are `tools`."""

    def given(self, variables: Mapping[str, Any], date: str | None = None) -> "ChatTemplate":
        """With the user's --chat-template-args, and a fixed date."""
        return dataclasses.replace(self, variables={**self.variables, **variables}, date=date)

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open for the model to go on."""
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        if add_generation_prompt:
            return self.render_whole(messages, True)
        # The space shows whether the template trims messages.
        mark = "EDGEWISE_END_OF_MESSAGE "
        last = {**messages[-1], "content": messages[-1]["content"] + mark}
        text, found, rest = self.render_whole([*messages[:-1], last], False).rpartition(
            mark.strip()
        )
        if not found:
            raise ModelError("The chat template drops the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()

    def render_task(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """As lm-eval's hf backend: a template that fails is tried again with no system message."""
        try:
            return self.render(messages, add_generation_prompt=add_generation_prompt)
        except ModelError:
            rest = [message for message in messages if message["role"] != "system"]
            return self.render(rest, add_generation_prompt=add_generation_prompt)

    def render_whole(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        """Every message is closed, the last too."""
        import jinja2

        now = datetime.fromisoformat(self.date) if self.date else datetime.now()
        variables = {
            "tools": None,
            "documents": None,
            "strftime_now": lambda form: now.strftime(form),
            **self.variables,
            "messages": [*map(in_parts, messages)] if self.parts else messages,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            source = self.tool_use if variables["tools"] is not None else None
            return _compile(source or self.source).render(variables)
        except (jinja2.TemplateError, TypeError) as error:
            raise ModelError(f"The model's chat template failed: {reason(error)}.") from error


def adds_bos(text: str, bos_text: str, chat: ChatTemplate | None = None) -> bool:
    """Whether to encode a prompt with `special`. `chat` is the template that made it, if any."""
    if chat is not None and chat.bos != "if missing":
        return chat.bos == "always"
    return not (bos_text and text.startswith(bos_text))


def in_parts(message: Message) -> Message:
    pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
    parts = [{"type": "image"} if p == IMAGE_MARK else {"type": "text", "text": p} for p in pieces]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


@functools.cache
def _compile(source: str) -> "jinja2.Template":
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """{% generation %} marks the assistant's text for training, and prints its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # A template comes with a downloaded model, so it runs in the sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    return environment.from_string(source)
