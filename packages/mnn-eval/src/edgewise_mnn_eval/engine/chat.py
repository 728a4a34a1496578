"""The prompt that MNN's `response()` makes, as a template that core can render."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from edgewise_core.chat import ChatTemplate, Message
from edgewise_core.errors import ModelError
from edgewise_mnn_eval.files.folder import ModelFolder

Render = Callable[[Sequence[Message]], str]
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Why is it cold?"}
ANSWER = {"role": "assistant", "content": "It is winter."}
REPLY = {"role": "user", "content": "Since when?"}
CHATS = [[USER], [SYSTEM, USER], [USER, ANSWER, REPLY], [SYSTEM, USER, ANSWER, REPLY]]
# MNN leaves `tools` undefined, where transformers sets it to none.
_NO_TOOLS = "{% if tools is none %}{% set tools = nothing_given %}{% endif %}"


def app_template(llm: Any, folder: ModelFolder) -> tuple[ChatTemplate | None, str | None]:
    """The template, and what the user should know of it."""
    config = folder.config
    jinja = config.get("jinja", {})
    if "chat_template" not in jinja:
        old = any(key.endswith("prompt_template") for key in config)
        return None, (
            "This folder has only a prompt_template, which MNN 3.6 ignores: an app would send the "
            "user's bare text. Export the model again."
        ) if old else None
    names = {f"{name}_token": jinja[name] for name in ("bos", "eos") if jinja.get(name)}
    variables = names | jinja.get("context", {})
    system = config.get("system_prompt") if config.get("use_template", True) else None
    for source in (jinja["chat_template"], _NO_TOOLS + jinja["chat_template"]):
        found = difference(ChatTemplate(source, variables).render, llm.apply_chat_template)
        if not found:
            return ChatTemplate(source, variables, system=system, bos="always"), None
    fault = (
        f"MNN misreads this model's chat template: an app would send {found}. Export the model "
        "with mnn-export, or simplify jinja.chat_template in llm_config.json"
    )
    refusal = f"{{{{ raise_exception({json.dumps(fault, ensure_ascii=False)}) }}}}"
    return ChatTemplate(refusal, bos="always"), f"{fault}."


def difference(meant: Render, sent: Render) -> str | None:
    """The first prompt that differs, among the chats that `meant` takes."""
    for chat in CHATS:
        try:
            right = meant(chat)
        except ModelError:
            continue
        if (text := sent(chat)) != right:
            return f"{_brief(text)} in place of {_brief(right)}"
    return None


def _brief(text: str) -> str:
    return repr(text if len(text) < 120 else f"{text[:55]} ... {text[-55:]}")
