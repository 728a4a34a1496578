"""The source model as a backend: transformers, in float32."""

from pathlib import Path

from edgewise_core.backend import Backend, Model
from edgewise_core.errors import UsageError, require
from edgewise_core.source.checkpoint import Checkpoint, narrow_type, stored_values
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.vision.gallery import MODEL_TYPES, Gallery


class SourceBackend:
    source = None

    def __init__(self, model: str | Checkpoint) -> None:
        require("torch", "transformers", "tiktoken", package="core", extra="reference")
        self.checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.find(model)
        self.name = model.name if isinstance(model, Checkpoint) else model
        self.path, self.vocab_size = self.checkpoint.folder, self.checkpoint.vocab_size
        self._files = self.checkpoint.files()

    def files(self) -> list[Path]:
        return self._files

    def memory(self) -> int:
        values = stored_values(self.checkpoint.shards)
        mapped = narrow_type(values) and self.checkpoint.model_type not in MODEL_TYPES
        # Otherwise 16-bit weights are mapped beside their float32 copy while they load.
        narrow_bytes = 2 if mapped else 6
        sizes = (count * (4 if kind == "F32" else narrow_bytes) for kind, count in values.items())
        return sum(sizes) + 600 * 2**20

    def load(self, threads: int) -> Model:
        import torch
        import transformers

        from edgewise_core.source.engine import TransformersEngine
        from edgewise_core.source.model import SourceModel

        source = SourceModel(self.path, threads, mapped="all")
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
    """The model `name`, or else the very one that `backend` was exported from."""
    if name:
        return SourceBackend(name)
    if not (recorded := backend.source):
        raise UsageError(
            f"{backend.path} does not record its source model. Name it: --reference MODEL."
        )
    return SourceBackend(Checkpoint.recorded(recorded))
