"""A Hugging Face model's folder, read without torch or transformers."""

import functools
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgewise_core.errors import EdgewiseError, ModelError, reason
from edgewise_core.source.record import SourceName
from edgewise_core.system.files import file_digest, joined_hash, read_json_object
from edgewise_core.system.hub import model_folder
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer_files import VOCABULARY_FILES
from edgewise_core.tokenizer_files.config import CONFIG_FILES, TokenizerConfig

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# By name, since people keep results and keys beside their models. Records hold a hash of these.
_TEXT_FILES = (
    *VOCABULARY_FILES,
    *CONFIG_FILES,
    "merges.txt",
    "qwen.tiktoken",
    "sentencepiece.bpe.model",
    "tekken.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class Checkpoint:
    """Of a Hub model only the small files are fetched at first, so that it can be refused early."""

    name: str
    """The Hub id, or the folder's absolute path."""
    folder: Path
    revision: str | None
    """The Hub commit that all of its files come from. None for a folder."""
    config: dict[str, Any]

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        name = os.fspath(model)
        if Path(name).is_file():
            raise ModelError(f"{name} is a file. Give the model's folder.")
        if Path(name).is_dir() and not revision:
            folder = Path(name).resolve()
            name = str(folder)
        elif Path(name).is_absolute() or name.startswith("."):
            raise ModelError(f"There is no folder {name}. Check the path.")
        else:
            folder = model_folder(name, (*_TEXT_FILES, _INDEX, _ADAPTER[0]), revision)
            revision = folder.name
        if not (folder / "config.json").is_file():
            refuse_adapter(name, folder)
            raise ModelError(f"{name} has no config.json. Give the folder of a whole model.")
        return cls(name, folder, revision, read_json_object(folder / "config.json"))

    @classmethod
    def recorded(cls, source: str) -> "Checkpoint":
        """The very model that an export record names. A plain string pins no version."""
        if not isinstance(source, SourceName):
            return cls.find(source)
        cure = "Name the source to compare with: --reference MODEL."
        try:
            checkpoint = cls.find(source, source.revision)
        except EdgewiseError as error:
            raise ModelError(f"The recorded source cannot be opened. {error} {cure}") from error
        if source.hash and checkpoint.content_hash != source.hash:
            raise ModelError(f"{source} has changed since the model was exported from it. {cure}")
        return checkpoint

    def fetch(self, *patterns: str) -> Path:
        """The folder, now with these files too, if the model has them."""
        return model_folder(self.name, patterns, self.revision) if self.revision else self.folder

    @property
    def model_type(self) -> str | None:
        return self.config.get("model_type")

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config."""
        inner = self.config.get("text_config")
        return inner if isinstance(inner, dict) else self.config

    @property
    def context_length(self) -> int | None:
        return self._size("max_position_embeddings", "n_positions")

    @property
    def vocab_size(self) -> int | None:
        return self._size("vocab_size")

    def _size(self, *keys: str) -> int | None:
        sizes = (self.text_config.get(key) for key in keys)
        return next((size for size in sizes if type(size) is int and size > 0), None)

    @property
    def legacy_rope(self) -> dict[str, Any]:
        """Options for transformers 4's from_pretrained, which passes over the `rope_parameters`
        that version 5 saves, and would rotate by its defaults."""
        if not (rope := dict(self.config.get("rope_parameters") or {})):
            return {}
        if "rope_theta" not in rope:
            raise ModelError(f"The RoPE of {self.name} needs transformers 5. Upgrade it.")
        options = {k: rope.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in rope}
        if options.get("partial_rotary_factor") == 1:
            del options["partial_rotary_factor"]
        if (kind := rope.get("rope_type", "default")) != "default":
            options["rope_scaling"] = rope | {"type": kind}
        return options

    @property
    def stop_ids(self) -> list[int]:
        """Those that the configs declare. A tokenizer's `stop_ids` add its own end token."""
        return TokenizerConfig.read(self.folder).model_ids("eos_token_id")

    @functools.cached_property
    def shards(self) -> list[Path]:
        """The files that transformers would load, fetched now. Many models hold a second copy of
        their weights, such as consolidated.safetensors, which is left out."""
        refuse_adapter(self.name, self.folder)
        if (single := self.fetch(_SINGLE) / _SINGLE).is_file():
            return [single]
        if (index := self.folder / _INDEX).is_file():
            names = _shard_names(index)
            self.fetch(*names)
            if missing := [name for name in names if not (self.folder / name).is_file()]:
                raise ModelError(f"{self.name} lacks {missing[0]}. Download or copy it again.")
            return [self.folder / name for name in names]
        if shards := sorted(self.fetch("*.safetensors").glob("*.safetensors")):
            return shards
        raise ModelError(
            f"{self.name} has no .safetensors weights. Pickled weights (.bin, .pt) can run code, "
            "and are never opened: if you trust them, load the model in transformers and call "
            "save_pretrained."
        )

    def text_files(self) -> list[Path]:
        """Its own configs, tokenizer and template: all that an export may copy."""
        return [path for name in sorted(_TEXT_FILES) if (path := self.folder / name).is_file()]

    def files(self) -> list[Path]:
        """Its own files, with the weights and their index."""
        index = self.folder / _INDEX
        indexed = self.shards != [self.folder / _SINGLE] and index.is_file()
        return [*self.text_files(), *[index] * indexed, *self.shards]

    @functools.cached_property
    def content_hash(self) -> str:
        with ThreadPoolExecutor(cores()) as pool:
            return joined_hash(pool.map(file_digest, self.files()))

    @property
    def source(self) -> SourceName:
        """What to record. For a folder this reads all the weights: ask before the export does."""
        return SourceName(self.name, self.revision, None if self.revision else self.content_hash)


def stored_values(shards: Sequence[Path]) -> Counter[str]:
    """How many weights are stored in each floating type, such as "BF16". It needs safetensors."""
    import safetensors

    counts: Counter[str] = Counter()
    for shard in shards:
        try:
            with safetensors.safe_open(shard, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    part = file.get_slice(name)
                    if "F" in part.get_dtype() and not name.endswith(".inv_freq"):
                        counts[part.get_dtype()] += math.prod(part.get_shape())
        except (safetensors.SafetensorError, OSError) as error:
            raise ModelError(
                f"Cannot read {shard} ({reason(error)}). Download or copy it again."
            ) from error
    return counts


def narrow_type(values: Mapping[str, int]) -> str | None:
    """The one 16-bit type of a checkpoint with these `stored_values`, beside any float32."""
    kinds = values.keys() - {"F32"}
    return kinds.pop() if kinds in ({"BF16"}, {"F16"}) else None


def _shard_names(index: Path) -> list[str]:
    names = read_json_object(index).get("weight_map")
    if (
        not names
        or not isinstance(names, dict)
        or not all(isinstance(name, str) and Path(name).name == name for name in names.values())
    ):
        raise ModelError(f"{index} must have a weight_map that names files beside it.")
    return sorted(set(names.values()))


def refuse_adapter(name: str, folder: Path) -> None:
    """transformers applies an adapter only if peft is installed, and no exporter does."""
    for file in _ADAPTER:
        if (folder / file).exists():
            raise ModelError(
                f"{name} holds an adapter ({file}), which would be left out. Merge it with PEFT's "
                "merge_and_unload() and save the model to a new folder. For the base model alone, "
                "move the adapter's files away."
            )
