"""Finding the files of an exported model, as MNN finds them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.files import read_json_object
from edgewise_mnn_eval.settings import resolve

RECORD = "edgewise.json"
"""What mnn-export knows and MNN's own files do not say."""
RECORD_FORMAT = 1

_DEFAULT_NAMES = {
    "llm_config": "llm_config.json",
    "llm_model": "llm.mnn",
    "llm_weight": "llm.mnn.weight",
    "tokenizer_file": "tokenizer.txt",
    "embedding_file": "embeddings_bf16.bin",
}


@dataclass(frozen=True)
class ModelFolder:
    base: Path
    config: Mapping[str, Any]
    """config.json, llm_config.json and the user's settings, merged in that order."""
    settings: Mapping[str, Any]
    record: Mapping[str, Any]
    described_by: tuple[Path, ...]

    @classmethod
    def open(cls, path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Self:
        """`path` is a config file, the folder that holds config.json, or a .mnn graph in it."""
        path = Path(path).absolute()
        if not path.exists():
            raise UsageError(f"{path} does not exist. Name a model's config.json or its folder.")
        graph = path if path.suffix.lower() == ".mnn" else None
        if path.is_dir() or graph:
            path = (graph.parent if graph else path) / "config.json"
        elif path.suffix.lower() != ".json":
            raise UsageError(f"{path} is no MNN model. Name its config.json, llm.mnn or folder.")
        if not path.is_file():
            raise ModelError(f"{path} is missing. Export the model again, or name its config file.")
        config = read_json_object(path)
        if graph and graph.name != config.get("llm_model", _DEFAULT_NAMES["llm_model"]):
            config.update(llm_model=graph.name, llm_weight=f"{graph.name}.weight")
        for key in ("base_dir", *_DEFAULT_NAMES):
            if not isinstance(config.get(key, ""), str):
                raise ModelError(f"{key} in {path} must be a file name, in quotes.")
        base = Path(config.get("base_dir", path.parent)).absolute()
        description = base / config.get("llm_config", _DEFAULT_NAMES["llm_config"])
        if not description.is_file() and "architectures" in config:
            raise UsageError(f"{base} holds a Hugging Face model. Convert it with mnn-export.")
        config = _merge(config, read_json_object(_existing(description)))
        records = [base / RECORD] if (base / RECORD).exists() else []
        record = read_json_object(records[0]) if records else {}
        if record.get("format", RECORD_FORMAT) != RECORD_FORMAT:
            raise ModelError(f"{records[0]} comes from a later mnn-export. Upgrade mnn-eval.")
        settings = resolve(config, overrides)
        folder = cls(
            base, _merge(config, settings), settings, record, (path, description, *records)
        )
        folder.files()
        return folder

    def file(self, key: str) -> Path:
        name: str = self.config.get(key, _DEFAULT_NAMES[key])
        return self.base / name

    @property
    def tied(self) -> dict[str, Any] | None:
        """Where quantised or shared embeddings lie; None for a plain bfloat16 table."""
        layout = self.config.get("tie_embeddings")
        if isinstance(layout, list) and len(layout) >= 5:
            keys = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block")
            half = len(layout) > 5 and layout[5]
            return dict(zip(keys, layout, strict=False), alpha_dtype="fp16" if half else "fp32")
        return layout if isinstance(layout, dict) and layout else None

    @property
    def embeddings(self) -> Path:
        in_weights = self.tied and self.tied["weight_offset"]
        return self.file("llm_weight" if in_weights else "embedding_file")

    def files(self) -> list[Path]:
        needed = [*map(self.file, ("llm_model", "llm_weight", "tokenizer_file")), self.embeddings]
        # Vision and audio encoders, per-layer embeddings and the like.
        named = [v for k, v in self.config.items() if k.endswith(("_model", "_file"))]
        names = [*named, "visual.mnn", "audio.mnn", "context.json"]
        others = [self.base / f"{name}{end}" for name in names for end in ("", ".weight")]
        found = [*self.described_by, *map(_existing, needed), *filter(Path.is_file, others)]
        return list(dict.fromkeys(found))


def _existing(path: Path) -> Path:
    if not path.is_file() or not path.stat().st_size:
        raise ModelError(f"{path} is missing or empty. Copy or export the model again.")
    return path


def _merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both else value
    return merged
