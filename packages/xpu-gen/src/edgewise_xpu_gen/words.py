"""Finding a model's tokenizer, and Moonlight's chat format."""

import dataclasses
import os
from pathlib import Path

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import ModelError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.tokenizer_files import (
    FileTokenizer,
    find_vocabulary,
    load_tokenizer,
    tokenizer_files,
)
from edgewise_xpu_gen.weights.kinds import (
    Kind,
)

MOONLIGHT_SYSTEM = "You are a helpful assistant provided by Moonshot-AI."
_MOONLIGHT_CHAT = ChatTemplate(
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)


def vocabulary_of(
    model: Checkpoint, kind: Kind, given: str | os.PathLike[str] | None, reference: str | None
) -> Path:
    if given is not None:
        return tokenizer_files(os.fspath(given))[0]
    if find_vocabulary(model.folder) is None:
        original = Path(str(model.config.get("_name_or_path")))
        if kind == "save_low_bit" and original.is_absolute() and find_vocabulary(original):
            return tokenizer_files(original)[0]
        if reference and kind != "checkpoint":
            return tokenizer_files(reference)[0]
        if kind == "save_low_bit":
            raise ModelError(
                f"{model.name} has no tokenizer, as save_low_bit saves none. "
                "Name the original model with --tokenizer."
            )
    return tokenizer_files(model.folder)[0]


def tokenizer_of(model: Checkpoint, vocabulary: Path) -> FileTokenizer:
    words = load_tokenizer(vocabulary)
    if model.model_type == "deepseek_v3" and len(words.encode("<|im_middle|>", special=False)) == 1:
        chat = dataclasses.replace(words.chat or _MOONLIGHT_CHAT, system=MOONLIGHT_SYSTEM)
        return dataclasses.replace(words, chat=chat)
    return words
