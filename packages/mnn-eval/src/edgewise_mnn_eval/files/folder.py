"""Finding the files of an exported model, as MNN finds them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.source.record import RECORD, Record
from edgewise_core.system.files import read_json_object
from edgewise_mnn_eval.files import config as configs
from edgewise_mnn_eval.files.config import FILE_NAMES, Layout
from edgewise_mnn_eval.files.settings import resolve
from edgewise_mnn_eval.files.upstream import EXPORT_ARGS, recorded_source


@dataclass(frozen=True)
class ModelFolder:
    base: Path
    config: Mapping[str, Any]
    """config.json, llm_config.json and the user's settings, merged in that order."""
    settings: Mapping[str, Any]
    record: Record
    """What mnn-export knows and MNN's own files do not say."""
    export_args: Mapping[str, Any]
    config_files: tuple[Path, Path]

    @classmethod
    def open(cls, path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Self:
        """`path` is a config file, the folder that holds config.json, or a .mnn graph in it."""
        path, graph = _config_and_graph(Path(path).absolute())
        config = configs.read(path)
        base = Path(config.get("base_dir", path.parent)).absolute()
        if graph and graph != config.get("llm_model", FILE_NAMES["llm_model"]):
            config["llm_model"] = graph
            # A split LoRA has no weight file: it shares the base model's.
            if (base / f"{graph}.weight").exists():
                config["llm_weight"] = f"{graph}.weight"
        description = base / config.get("llm_config", FILE_NAMES["llm_config"])
        if not description.is_file() and "architectures" in config:
            raise UsageError(f"{base} holds a Hugging Face model. Convert it with mnn-export.")
        config = configs.merge(config, configs.read(_existing(description)))
        if "hidden_size" not in config:
            raise ModelError(f"{description} lacks hidden_size. Export the model again.")
        if (context := base / config.get("context_file", FILE_NAMES["context_file"])).is_file():
            config = configs.merge(config, {"jinja": {"context": configs.read(context, {})}})
        configs.check(overrides, lambda _: "--set")
        settings = resolve(config, overrides, lambda key: configs.place(key, path, description))
        config = configs.merge(config, settings)
        record = Record.read(base)
        configs.check(
            record.fields, lambda key: configs.place(key, base / RECORD), configs.RECORD_TYPES
        )
        args = read_json_object(base / EXPORT_ARGS) if (base / EXPORT_ARGS).is_file() else {}
        folder = cls(base, config, settings, record, args, (path, description))
        folder.files()
        return folder

    def file(self, key: str) -> Path:
        name: str = self.config.get(key, FILE_NAMES[key])
        return self.base / name

    @property
    def context_length(self) -> int | None:
        recorded: int | None = self.record.fields.get("context_length")
        return recorded or self.config.get("max_position_embeddings")

    @property
    def adapters(self) -> list[Path]:
        """Split LoRAs: graphs beside the base model's that have no weights of their own."""
        graphs = {*self.base.glob("*[Ll][Oo][Rr][Aa]*.mnn"), self.file("llm_model")}
        return sorted(
            graph
            for graph in graphs
            if graph.name != FILE_NAMES["llm_model"]
            and not Path(f"{graph}.weight").exists()
            and self.file("llm_weight").with_suffix("").is_file()
        )

    @property
    def source(self) -> str | None:
        """None under a LoRA, since what was recorded is its base."""
        if self.file("llm_model") in self.adapters:
            return None
        return self.record.source or recorded_source(self.export_args, self.base)

    @property
    def tied(self) -> Layout | None:
        return configs.layout(self.config.get("tie_embeddings"))

    @property
    def embeddings(self) -> Path:
        in_weights = self.tied and self.tied.weight_offset
        return self.file("llm_weight" if in_weights else "embedding_file")

    def files(self) -> list[Path]:
        described = filter(
            Path.is_file, [*self.config_files, self.base / RECORD, self.base / EXPORT_ARGS]
        )
        needed = [*map(self.file, ("llm_model", "llm_weight", "tokenizer_file")), self.embeddings]
        # Vision and audio encoders, per-layer embeddings and the like.
        named = [v for k, v in self.config.items() if k.endswith(("_model", "_file"))]
        names = [*named, "visual.mnn", "audio.mnn", FILE_NAMES["context_file"]]
        others = [self.base / f"{name}{end}" for name in names for end in ("", ".weight")]
        found = [*described, *map(_existing, needed), *filter(Path.is_file, others)]
        return list(dict.fromkeys(found))


def is_mnn(path: Path) -> bool:
    """Whether `path` is meant as an MNN model, sound or not."""
    if path.suffix.lower() == ".json" and path.is_file():
        if re.search(b'"(llm_model|base_dir)"', path.read_bytes()):
            return True
        path = path.parent
    if path.is_dir():
        return (path / FILE_NAMES["llm_config"]).exists() or any(path.glob("*.mnn"))
    return path.suffix.lower() == ".mnn"


def _config_and_graph(path: Path) -> tuple[Path, str | None]:
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a model's config.json or its folder.")
    graph = None
    if path.is_dir():
        path = path / "config.json"
    elif path.suffix.lower() == ".mnn":
        path, graph = path.with_name("config.json"), path.name
    elif path.suffix.lower() != ".json":
        raise UsageError(f"{path} is no MNN model. Name its config.json, llm.mnn or folder.")
    if not path.is_file():
        raise ModelError(f"{path} is missing. Export the model again, or name its config file.")
    return path, graph


def _existing(path: Path) -> Path:
    if not path.is_file() or not path.stat().st_size:
        raise ModelError(f"{path} is missing or empty. Copy or export the model again.")
    return path
