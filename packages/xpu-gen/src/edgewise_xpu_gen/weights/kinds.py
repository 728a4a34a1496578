"""What kind of model the user named."""

import os
from pathlib import Path
from typing import Literal

from edgewise_core.source.checkpoint import Checkpoint, refuse_adapter
from edgewise_core.source.record import RECORD
from edgewise_core.system.files import read_json_object
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.weights.folder import MANIFEST, WEIGHTS, place

EXPORT = "openvino_model.xml"
# A vision-language export has these two in its place.
LANGUAGE, EMBEDDINGS = "openvino_language_model.xml", "openvino_text_embeddings_model.xml"
LOW_BIT_KEY = "bigdl_transformers_low_bit"

Kind = Literal["checkpoint", "xpu-convert", "optimum-intel", "save_low_bit"]

_GRAPHS = (EXPORT, LANGUAGE, EMBEDDINGS)
_FILES = {
    "xpu-convert": (MANIFEST, WEIGHTS),
    "optimum-intel": (*_GRAPHS, *(name.replace(".xml", ".bin") for name in _GRAPHS)),
    "save_low_bit": ("pytorch_model*.bin*", "model*.safetensors*", "load_keys.json"),
}


def kind_of(folder: Path) -> Kind:
    """Whatever bears no mark of a converter counts as a checkpoint."""
    if (folder / MANIFEST).exists():
        return "xpu-convert"
    if (folder / EXPORT).exists() or (folder / LANGUAGE).exists():
        return "optimum-intel"
    config = folder / "config.json"
    low_bit = config.is_file() and read_json_object(config).get(LOW_BIT_KEY)
    return "save_low_bit" if low_bit else "checkpoint"


def find_model(name: str | os.PathLike[str]) -> tuple[Checkpoint, Kind]:
    """Of a Hub model only the small files are fetched, so that it can be refused early."""
    model = Checkpoint.find(name)
    refuse_adapter(model.name, model.folder)
    # With config.json, since the Hub's client warns when nothing matches.
    return model, kind_of(model.fetch("config.json", MANIFEST, RECORD, EXPORT, LANGUAGE))


def engine_files(model: Checkpoint, kind: Kind, *, code: bool = False) -> list[Path]:
    """What its engine reads, fetched now."""
    patterns = [*_FILES.get(kind, ()), *["*.py"] * code]
    folder = model.fetch(*patterns) if patterns else model.folder
    found = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
    return [*(model.files() if kind == "checkpoint" else [folder / "config.json"]), *found]


def converted_size(model: Checkpoint, bits: int) -> int:
    """It refuses a config that cannot be converted."""
    return place(Inventory(parse_config(model.config, strict=True)), bits)[1]
