"""The source model as a backend: transformers, in float32."""

from pathlib import Path

from edgewise_core.backend import Backend, Model
from edgewise_core.errors import ModelError, UsageError, require
from edgewise_core.system.files import read_json_object
from edgewise_core.system.hub import model_files, model_folder
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.vision.gallery import Gallery


class SourceBackend:
    source = None

    def __init__(self, name: str) -> None:
        require("torch", "transformers", "tiktoken", package="core", extra="reference")
        self.name, self.path = name, model_folder(name)
        config = read_json_object(self.path / "config.json")
        self.vocab_size: int | None = config.get("text_config", config).get("vocab_size")
        if not any(self.path.glob("*.safetensors")):
            raise ModelError(
                f"{name} has no .safetensors weights. Give --reference the Hugging Face model "
                "that was exported; pickled weights are not loaded."
            )

    def files(self) -> list[Path]:
        return [path for path in model_files(self.path) if not path.name.startswith("results")]

    def memory(self) -> int:
        # 16-bit weights double, and are mapped beside their copy while they load.
        return 3 * sum(path.stat().st_size for path in self.files()) + 600 * 2**20

    def load(self, threads: int) -> Model:
        import torch
        import transformers

        from edgewise_core.source.engine import TransformersEngine
        from edgewise_core.source.model import SourceModel

        source = SourceModel(self.path, threads)
        gallery = Gallery(source.embed_picture) if source.sees else None
        return Model(
            engine=TransformersEngine(source.model, gallery),
            tokenizer=load_tokenizer(self.path),
            runtime="transformers",
            version=f"{transformers.__version__} (torch {torch.__version__})",
            device=source.device,
            settings={"dtype": "float32"},
            gallery=gallery,
        )


def source_of(backend: Backend, name: str | None) -> SourceBackend:
    """The model `name`, or else the one that `backend` was exported from."""
    if not (name := name or backend.source):
        raise UsageError(
            f"{backend.path} does not record its source model. Name it: --reference MODEL."
        )
    return SourceBackend(name)
