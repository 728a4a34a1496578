"""The source model as a backend: transformers, in float32."""

import threading
from pathlib import Path

from edgewise_core.backend import Backend, Model
from edgewise_core.engine import LOGITS_BYTES
from edgewise_core.errors import UsageError, require
from edgewise_core.source.cache_size import cache_values
from edgewise_core.source.checkpoint import Checkpoint, narrow_type, stored_values
from edgewise_core.system.memory import Footprint
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.vision.gallery import MODEL_TYPES, Gallery

_TORCH_BYTES = 320 * 2**20


class SourceBackend:
    source = None
    shares: tuple[Path, int] | None = None
    """If it runs beside another model: a file that exists while that one is idle, and the threads
    that it has at other times."""

    def __init__(self, model: str | Checkpoint) -> None:
        require("torch", "transformers", "tiktoken", "numba", package="core", extra="reference")
        self.checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.find(model)
        self.name = model.name if isinstance(model, Checkpoint) else model
        self.path, self.vocab_size = self.checkpoint.folder, self.checkpoint.vocab_size
        self._files = self.checkpoint.files()

    def files(self) -> list[Path]:
        return self._files

    def memory(self) -> int:
        return self.footprint().one

    def footprint(self) -> Footprint:
        values, config = stored_values(self.checkpoint.shards), self.checkpoint.text_config
        sees = self.checkpoint.model_type in MODEL_TYPES
        stored = sum(count * (4 if kind == "F32" else 2) for kind, count in values.items())
        stays = not sees and (narrow_type(values) or not stored - 4 * values["F32"])
        width = config.get("hidden_size")
        return Footprint(
            shared=_TORCH_BYTES + (0 if stays else 4 * sum(values.values())),
            mapped=stored,
            # The logits, and a layer's activations for the longest call.
            own=3 * LOGITS_BYTES + 1024 * 4 * 24 * (width if type(width) is int else 0),
            # transformers copies a layer's cache to add to it, and the allocator keeps the gaps.
            per_token=6 * cache_values(config),
            forks=True,
        )

    def load(self, threads: int) -> Model:
        import torch
        import transformers
        from tqdm import tqdm

        from edgewise_core.source.engine import TransformersEngine
        from edgewise_core.source.model import SourceModel

        # Its bar would leave a thread and a shared semaphore behind, and so rule out a fork.
        tqdm.monitor_interval = 0
        tqdm.set_lock(threading.RLock())
        source = SourceModel(self.path, self.shares[1] if self.shares else threads, mapped="all")
        if self.shares:
            source.take_idle_cores(*self.shares, threads)
        gallery = Gallery(source.embed_picture) if source.sees else None
        with source.without_mlps():
            engine = TransformersEngine(source.model, gallery)
        return Model(
            engine=engine,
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
