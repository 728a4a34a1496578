"""What the Hugging Face files beside a vocabulary say about it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import ModelError
from edgewise_core.system.files import read_json_object
from edgewise_core.system.text import read_text

MOST_MB = 256
MOST_TOKENS = 2**22
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
    "chat_template.json",
    *PROCESSOR_FILES,
)


@dataclass(frozen=True)
class TokenizerConfig:
    settings: dict[str, Any]
    """tokenizer_config.json; empty for a vocabulary that came alone."""
    added: dict[int, dict[str, Any]]
    """Each added token's `content` and flags, by id."""
    model: dict[str, Any]
    """config.json, under generation_config.json."""
    has_processor: bool

    @classmethod
    def read(cls, folder: Path) -> "TokenizerConfig":
        def optional(name: str) -> dict[str, Any]:
            return read_json_object(folder / name) if (folder / name).is_file() else {}

        settings = optional("tokenizer_config.json")
        if "added_tokens_decoder" in settings:
            added = {int(id_): token for id_, token in settings["added_tokens_decoder"].items()}
        else:
            settings |= optional("special_tokens_map.json")
            added = {id_: {"content": text} for text, id_ in optional("added_tokens.json").items()}
        for id_ in added:
            _check_id(id_, "An added token's id", "tokenizer_config.json or added_tokens.json")
        settings |= optional("chat_template.json")  # a processor's, from before the .jinja files
        if (template := folder / "chat_template.jinja").is_file():
            settings["chat_template"] = read_text(template, 1, "Restore the model's own.")
        model = optional("config.json")
        # A vision-language model may name its special ids only in its text config.
        for key, value in (model.get("text_config") or {}).items():
            if key.endswith("_token_id") and model.get(key) is None:
                model[key] = value
        model |= optional("generation_config.json")
        return cls(settings, added, model, any((folder / n).is_file() for n in PROCESSOR_FILES))

    @property
    def named_tokens(self) -> dict[str, str]:
        """Such as {"bos_token": "<s>"}."""
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self.settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @property
    def rebuilt_as(self) -> str | None:
        """The class whose own splitting rules transformers 5 puts in place of the file's."""
        if self.model.get("model_type", "llama") != "llama":
            return None
        return str(self.settings.get("tokenizer_class")).removesuffix("Fast")

    @property
    def llama_space(self) -> str:
        """Before which stretches of text LlamaTokenizer puts a space, if they have none."""
        if self.settings.get("add_prefix_space") is False:
            return "never"
        return "always" if self.settings.get("legacy") else "first"

    @property
    def repetition_penalty(self) -> float:
        penalty = self.model.get("repetition_penalty")
        if penalty is not None and not (type(penalty) in (int, float) and 0 < penalty < math.inf):
            raise ModelError(
                f"repetition_penalty is {penalty!r}, and must be a number above 0. Mend "
                "generation_config.json."
            )
        return float(penalty or 1)

    def model_ids(self, name: str) -> list[int]:
        given = self.model.get(name)
        ids = given if isinstance(given, list) else [] if given is None else [given]
        # Some models write -1 for a token that they do not have.
        files = "generation_config.json or config.json"
        return [_check_id(id_, name, files) for id_ in ids if id_ != -1]

    def chat(self) -> ChatTemplate | None:
        given = self.settings.get("chat_template")
        named = given if isinstance(given, dict) else {"default": given}
        if isinstance(given, list):
            named = {entry["name"]: entry["template"] for entry in given}
        if not (source := named.get("default")):
            return None
        if not all(isinstance(text, str | None) for text in named.values()):
            raise ModelError("chat_template is not text. Mend tokenizer_config.json.")
        parts = self.has_processor and any(word in source for word in ("'image'", '"image"'))
        return ChatTemplate(
            source,
            self.named_tokens,
            parts,
            bos="if missing" if parts else "never",
            tool_use=named.get("tool_use"),
        )


def _check_id(id_: Any, name: str, files: str) -> int:
    if type(id_) is not int or not 0 <= id_ < MOST_TOKENS:
        raise ModelError(
            f"{name} is {id_!r:.80}, and must be a whole number from 0 to {MOST_TOKENS - 1:,}, "
            f"without quotes. Mend {files}."
        )
    return id_
