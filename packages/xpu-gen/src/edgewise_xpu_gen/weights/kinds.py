"""What kind of model the user named."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from edgewise_core.errors import ModelError
from edgewise_core.system.files import read_json_object
from edgewise_core.system.hub import MODEL_FILES, TEXT_FILES, model_folder
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.weights.folder import MANIFEST, WEIGHTS, place

EXPORT = "openvino_model.xml"
EXPORT_WEIGHTS = "openvino_model.bin"
LOW_BIT_KEY = "bigdl_transformers_low_bit"

Kind = Literal["checkpoint", "xpu-convert", "optimum-intel", "save_low_bit"]

_WEIGHT_FILES = {
    "checkpoint": ("*.safetensors", "model.safetensors.index.json"),
    "xpu-convert": (MANIFEST, WEIGHTS),
    "optimum-intel": (EXPORT, EXPORT_WEIGHTS),
    "save_low_bit": ("pytorch_model*.bin*", "*.safetensors*", "load_keys.json"),
}


def kind_of(folder: Path) -> Kind:
    """Whatever bears no mark of a converter counts as a checkpoint."""
    if (folder / MANIFEST).exists():
        return "xpu-convert"
    if (folder / EXPORT).exists():
        return "optimum-intel"
    config = folder / "config.json"
    low_bit = config.is_file() and read_json_object(config).get(LOW_BIT_KEY)
    return "save_low_bit" if low_bit else "checkpoint"


@dataclass(frozen=True)
class NamedModel:
    """Of a Hub model only the small files are fetched at first, so that it can be refused early."""

    name: str
    folder: Path
    kind: Kind
    config: dict[str, Any]

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "NamedModel":
        name = os.fspath(model)
        if Path(name).is_file():
            raise ModelError(f"{name} is a file. Give the model's folder.")
        if not Path(name).is_dir() and (Path(name).is_absolute() or name.startswith(".")):
            raise ModelError(f"There is no folder {name}. Check the path.")
        folder = model_folder(name, (*TEXT_FILES, EXPORT))
        if not (folder / "config.json").is_file():
            raise ModelError(f"{name} has no config.json. Give the folder of a whole model.")
        return cls(name, folder, kind_of(folder), read_json_object(folder / "config.json"))

    def files(self, *, code: bool = False) -> list[Path]:
        """What its engine reads, once fetched; the tokenizer aside."""
        patterns = ["config.json", *_WEIGHT_FILES[self.kind], *["*.py"] * code]
        return [file for pattern in patterns for file in sorted(self.folder.glob(pattern))]

    def fetch(self, *more: str) -> Path:
        """The folder, with its weights."""
        return model_folder(self.name, (*MODEL_FILES, EXPORT, EXPORT_WEIGHTS, WEIGHTS, *more))

    def converted_size(self, bits: int) -> int:
        return place(Inventory(parse_config(self.config)), bits)[1]

    @property
    def vocab_size(self) -> int | None:
        size = self.config.get("vocab_size")
        return size if isinstance(size, int) else None

    @property
    def context_length(self) -> int | None:
        sizes = (self.config.get(key) for key in ("max_position_embeddings", "n_positions"))
        return next((size for size in sizes if isinstance(size, int) and size > 0), None)
