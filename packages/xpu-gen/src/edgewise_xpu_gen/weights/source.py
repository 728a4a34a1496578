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


@dataclass(frozen=True)
class Source:
    """Of a Hub model only the small files are fetched at first, so that it can be refused early."""

    name: str
    folder: Path
    kind: Kind
    config: dict[str, Any]

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "Source":
        name = os.fspath(model)
        if Path(name).is_file():
            raise ModelError(f"{name} is a file. Give the model's folder.")
        if not Path(name).is_dir() and (Path(name).is_absolute() or name.startswith(".")):
            raise ModelError(f"There is no folder {name}. Check the path.")
        folder = model_folder(name, (*TEXT_FILES, EXPORT))
        if not (folder / "config.json").is_file():
            raise ModelError(f"{name} has no config.json. Give the folder of a whole model.")
        config = read_json_object(folder / "config.json")
        kind: Kind = "checkpoint"
        if (folder / MANIFEST).exists():
            kind = "xpu-convert"
        elif (folder / EXPORT).exists():
            kind = "optimum-intel"
        elif config.get(LOW_BIT_KEY):
            kind = "save_low_bit"
        return cls(name, folder, kind, config)

    def fetch(self, *more: str) -> Path:
        """The folder, with its weights."""
        return model_folder(self.name, (*MODEL_FILES, EXPORT, EXPORT_WEIGHTS, WEIGHTS, *more))

    def converted_size(self, bits: int) -> int:
        return place(Inventory(parse_config(self.config)), bits)[1]

    @property
    def context_length(self) -> int | None:
        sizes = (self.config.get(key) for key in ("max_position_embeddings", "n_positions"))
        return next((size for size in sizes if isinstance(size, int) and size > 0), None)
