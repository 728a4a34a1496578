"""Chat templates, rendered as transformers renders them, without transformers."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from edgewise_core.errors import ModelError

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]
IMAGE_MARK = "<image>"
"""Where a picture goes in a text, for lm-eval and for the models alike."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """The template's variables, such as `bos_token`."""
    parts: bool = False
    """The template takes a message as a list of texts and pictures. Some drop a plain string."""

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open for the model to go on."""
        if add_generation_prompt:
            return self._render(messages, True)
        # The space shows whether the template trims messages.
        mark = "EDGEWISE_END_OF_MESSAGE "
        last = {**messages[-1], "content": messages[-1]["content"] + mark}
        text, found, rest = self._render([*messages[:-1], last], False).rpartition(mark.strip())
        if not found:
            raise ModelError("The chat template drops the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        import jinja2

        try:
            return _compile(self.source).render(
                messages=[*map(in_parts, messages)] if self.parts else messages,
                tools=None,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                **self.special_tokens,
            )
        except jinja2.TemplateError as error:
            raise ModelError(f"The model's chat template failed: {error}") from error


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
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)
