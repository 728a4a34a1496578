"""Loading a tokenizer from its files, with the ids that transformers gives and without it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.system.hub import TEXT_FILES, model_folder
from edgewise_core.tokenizer_files import formats
from edgewise_core.tokenizer_files.config import CONFIG_FILES, MOST_MB, TokenizerConfig

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "spiece.model")


@dataclass(frozen=True, kw_only=True)
class FileTokenizer:
    vocabulary: formats.Vocabulary
    bos_id: int | None
    eos_id: int | None
    stop_ids: frozenset[int]
    chat: ChatTemplate | None
    repetition_penalty: float = 1.0
    """What the model's makers ask for when it generates."""

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        ids = self.vocabulary.encode(text)
        return [*self.vocabulary.before, *ids, *self.vocabulary.after] if special else ids

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        # A model's vocabulary may be padded past the tokenizer's; those ids have no text.
        hidden = () if special else self.vocabulary.special_ids
        size = self.vocabulary.size
        return self.vocabulary.decode([int(id_) for id_ in ids if id_ < size and id_ not in hidden])


def find_vocabulary(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARY_FILES if (folder / name).is_file()), None)


def tokenizer_files(source: str | Path) -> list[Path]:
    """The files that `load_tokenizer` reads, the vocabulary first. A Hub id is downloaded."""
    path = Path(source).absolute()
    if not path.is_file():
        if not path.is_dir() and path.suffix in (".json", ".model", ".tiktoken", ".bin"):
            raise ModelError(f"There is no tokenizer file {source}. Check the path.")
        found = find_vocabulary(model_folder(source, TEXT_FILES))
        if found is None:
            raise ModelError(
                f"{source} has no tokenizer ({', '.join(VOCABULARY_FILES)}). Name the file "
                "itself, or the folder or Hub id of the model that it belongs to."
            )
        path = found
    return [path, *(file for name in CONFIG_FILES if (file := path.parent / name).is_file())]


def load_tokenizer(source: str | Path, *, as_written: bool = False) -> FileTokenizer:
    """From a Hub id, a folder, a tokenizer.json, a SentencePiece file or a tiktoken file.

    `as_written` keeps the file's own splitting rules where transformers would put others.
    """
    path = tokenizer_files(source)[0]
    if path.stat().st_size > MOST_MB * 2**20:
        raise ModelError(f"{path} is over {MOST_MB} MB, so it is no tokenizer. Check the path.")
    with path.open("rb") as file:
        head = file.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    if head.startswith(b"{") or path.suffix.lower() == ".json":
        kind, read = "tokenizer.json", formats.read_tokenizer_json
    elif re.match(rb"[\w+/=]+ \d+\r?\n", head):
        kind, read = "tiktoken", formats.read_tiktoken
    else:
        kind, read = "SentencePiece", formats.read_sentencepiece
    try:
        config = TokenizerConfig.read(path.parent)
        if as_written:
            config.settings.pop("tokenizer_class", None)
        return _configure(read(path, config), config)
    except (EdgewiseError, ImportError):
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(
            f"{path} and the settings beside it cannot be read as a {kind} tokenizer ({error}). "
            "Give a whole tokenizer.json, SentencePiece or tiktoken file, or the model's Hub id."
        ) from error


def _configure(vocabulary: formats.Vocabulary, config: TokenizerConfig) -> FileTokenizer:
    def special_id(name: str, own: Sequence[int]) -> int | None:
        if name in config.settings:  # null too: Qwen has no BOS, though its config.json names one
            text = config.named_tokens.get(name)
            return None if text is None else vocabulary.token_id(text)
        return next(iter([*config.model_ids(f"{name}_id"), *own]), None)

    eos_id = special_id("eos_token", vocabulary.stop_ids)
    stop_ids = config.model_ids("eos_token_id") or vocabulary.stop_ids
    return FileTokenizer(
        vocabulary=vocabulary,
        bos_id=special_id("bos_token", [] if vocabulary.bos_id is None else [vocabulary.bos_id]),
        eos_id=eos_id,
        stop_ids=frozenset(id_ for id_ in (*stop_ids, eos_id) if id_ is not None),
        chat=config.chat(),
        repetition_penalty=config.repetition_penalty,
    )
