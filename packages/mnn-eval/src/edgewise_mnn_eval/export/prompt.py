"""Making the app's prompt the source's: MNN has its own Jinja, and always adds its own BOS."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from edgewise_core.chat import ChatTemplate, Message
from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_mnn_eval.engine.chat import ANSWER, REPLY, SYSTEM, USER, Render, difference


def drop_prefix(tokenizer: Path) -> None:
    """The ids that MNN puts before every text come last on the file's third line."""
    kind, counts, ids, body = tokenizer.read_bytes().split(b"\n", 3)
    special, stop, _ = map(int, counts.split())
    kept = b" ".join(ids.split()[: special + stop])
    tokenizer.write_bytes(b"\n".join([kind, b"%d %d 0" % (special, stop), kept, body]))


def fit_template(llm: Any, source: ChatTemplate, bos: str) -> tuple[dict[str, Any], str | None]:
    """llm_config.json's `jinja` keys with which `llm` sends the source's prompts, and a notice.

    `bos` is the text of what MNN puts before every prompt.
    """

    def meant(chat: Sequence[Message]) -> str:
        return source.render(chat).removeprefix(bos)

    for template, context, notice in _candidates(source.source, meant, bos):
        jinja = {"chat_template": template, **({"context": context} if context else {})}
        llm.set_config(json.dumps({"jinja": jinja}))
        if not (found := difference(meant, llm.apply_chat_template)):
            return jinja, notice
    raise EdgewiseError(
        f"MNN cannot render this model's chat template: an app would send {found}. Put a simpler "
        "one in the source's folder, as chat_template.jinja."
    )


def _candidates(
    template: str, meant: Render, bos: str
) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """The least changed first."""
    edits = [template, re.sub(r"\bbos_token\b", "''", template), template.replace(bos, "", 1)]
    # MNN's dictionaries have no `get`, so LFM2's template loses the user's text.
    edits += [re.sub(r"""\.get\((["']\w+["'])\)""", r"[\1]", edit) for edit in edits]
    for context in ({}, {"tools": None}):
        yield from ((edit, context, None) for edit in dict.fromkeys(edits))
    if plain := _plain(meant):
        notice = (
            "MNN misreads this model's chat template, so the folder has a plain one that makes the "
            "same prompts. It takes no tools and no template variables."
        )
        yield plain, {}, notice


def _plain(meant: Render) -> str | None:
    """A template made of the texts that `meant` puts around and between messages."""

    def around(*chat: Message) -> list[str]:
        try:
            texts = re.split("|".join(re.escape(m["content"]) for m in chat), meant(chat))
        except ModelError:
            return []
        literals = [f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" for text in texts]
        return literals if len(texts) == len(chat) + 1 else []

    if not (turns := around(USER, ANSWER, REPLY)):
        return None
    start, to_assistant, to_user, ask = turns
    to_system, from_system, _ = around(SYSTEM, USER) or [start, "{{ '\\n\\n' }}", ask]
    return (
        "{% for message in messages %}"
        f"{{% if message.role == 'system' %}}{to_system}"
        f"{{% elif loop.first %}}{start}"
        f"{{% elif message.role == 'assistant' %}}{to_assistant}"
        f"{{% elif messages[loop.index0 - 1].role == 'system' %}}{from_system}"
        f"{{% else %}}{to_user}{{% endif %}}"
        "{{ message.content }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{ask}{{% endif %}}"
    )
