"""A task's prompts under the source's template too, without loading the task again."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from edgewise_core.chat import ChatTemplate, Message


class TwoTemplates:
    """Give lm-eval `chat`, which renders as the model's does and notes what the source's would."""

    def __init__(self, ours: ChatTemplate, theirs: ChatTemplate) -> None:
        self._theirs: dict[str, set[str]] = {}
        noted = self._theirs

        class Noting(ChatTemplate):
            def render_task(
                self, messages: Sequence[Message], add_generation_prompt: bool = True
            ) -> str:
                text = ours.render_task(messages, add_generation_prompt)
                noted.setdefault(text, set()).add(
                    theirs.render_task(messages, add_generation_prompt)
                )
                return text

        self.chat: ChatTemplate = Noting(**vars(ours))

    def for_source(self, built: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]] | None:
        """None if a task changed a rendered prompt, or if the model's template made two alike."""
        tasks = {name: list(map(copy.copy, instances)) for name, instances in built.items()}
        for instance in (one for instances in tasks.values() for one in instances):
            context, *rest = instance.args
            # lm-eval renders no document, and no empty context of mutual information.
            plain = not context and context not in self._theirs
            if plain or instance.request_type == "loglikelihood_rolling":
                continue
            if len(texts := self._theirs.get(context, ())) != 1:
                return None
            instance.arguments = (*texts, *rest)
        return tasks
