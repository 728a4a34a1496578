"""A model whose device and engine are settled, and how a worker loads it."""

import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgewise_core.backend import Model
from edgewise_core.engine import LOGITS_BYTES, Engine
from edgewise_core.errors import EdgewiseError
from edgewise_core.source.cache_size import cache_values
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.memory import Footprint
from edgewise_core.tokenizer_files import (
    tokenizer_files,
)
from edgewise_xpu_gen import ipex
from edgewise_xpu_gen.model.architectures import decoder
from edgewise_xpu_gen.native.processor import vector_path
from edgewise_xpu_gen.slots import SlotEngine
from edgewise_xpu_gen.weights.conversion import check_settings
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from edgewise_xpu_gen.weights.kinds import (
    Kind,
    engine_files,
)
from edgewise_xpu_gen.words import tokenizer_of

if TYPE_CHECKING:
    from edgewise_core.check.inside import Inside

CACHE_BYTES = {"f32": 4, "f16": 2, "u8": 1}
_PROCESS_BYTES = 400 * 2**20


@dataclass(frozen=True, kw_only=True)
class XpuBackend:
    """Made by `open_model`, which has checked that these fit together."""

    path: Path
    source: str | None
    model: Checkpoint
    """What runs: for a checkpoint on our own graphs, its conversion in the cache."""
    kind: Kind
    vocabulary: Path
    engine: str
    device: str
    bits: int | None
    cache_precision: str | None
    activation_group: int | None
    trust_remote_code: bool
    scoring: bool

    @property
    def most_workers(self) -> int | None:
        return 1 if self.device == "xpu" else None

    @property
    def libraries(self) -> list[str]:
        engine = {"native": "numba"}.get(self.engine, self.engine)
        return [engine, "ml-dtypes", "safetensors", "tokenizers", "jinja2"]

    def files(self) -> list[Path]:
        own = engine_files(self.model, self.kind, code=self.trust_remote_code)
        return list(dict.fromkeys([*own, *tokenizer_files(self.vocabulary)]))

    def memory(self) -> int:
        return self.footprint().one

    def footprint(self) -> Footprint:
        size = sum(file.stat().st_size for file in engine_files(self.model, self.kind))
        if self.device != "cpu":  # the card's memory is checked when the model is opened
            return Footprint(own=_PROCESS_BYTES, mapped=size)
        mapped = 0 if self.engine == "ipex-llm" else size
        return Footprint(
            shared=copies(self.engine, self.device) * size - mapped,
            mapped=mapped,
            own=_PROCESS_BYTES + LOGITS_BYTES,
            per_token=self._token_bytes(),
        )

    def _token_bytes(self) -> int:
        if self.kind != "xpu-convert":
            # OpenVINO's cache is float32 wherever it cannot fuse attention, as is ipex-llm's.
            return 4 * cache_values(self.model.text_config)
        folder = ConvertedFolder(self.model.folder)
        if self.engine == "native" and folder.bits < 32:
            return 2 * folder.inventory.compact_values
        return CACHE_BYTES[self._cache_precision()] * folder.inventory.cached_values

    def _cache_precision(self) -> str:
        """What OpenVINO is asked for. Its own default of 8 bits changes which tokens come out."""
        # On ARM, paged attention has no cache of float16.
        arm = self.device == "cpu" and platform.machine().lower() in ("aarch64", "arm64")
        wide = self.bits == 32 or (arm and self.kind == "xpu-convert")
        return self.cache_precision or ("f32" if wide else "f16")

    def inside(self) -> "Inside":
        from edgewise_xpu_gen.inside import XpuInside

        return XpuInside(self)

    def load(self, threads: int) -> Model:
        check_settings(None, threads)
        tokenizer = tokenizer_of(self.model, self.vocabulary)
        engine, rounding = self._engine(threads)
        library = self.libraries[0]
        return Model(
            engine=engine,
            tokenizer=tokenizer,
            runtime="xpu-gen",
            version=f"{version()} ({library} {metadata.version(library)})",
            device=self.device,
            repetition_penalty=tokenizer.repetition_penalty,
            settings={"engine": self.engine, "bits": self.bits, **rounding},
        )

    def _engine(self, threads: int) -> tuple[Engine, dict[str, Any]]:
        """The engine, and how it really rounds its cache and its activations."""
        if self.engine == "ipex-llm":
            patched = ipex.IpexEngine(
                self.model,
                saved=self.kind == "save_low_bit",
                bits=self.bits or 4,
                device=self.device,
                threads=threads,
                trust_remote_code=self.trust_remote_code,
            )
            return patched, {"cache_precision": patched.cache_precision}
        if self.engine == "native":
            if vector_path() is None:  # chosen on another machine
                raise EdgewiseError("This worker has no AVX2. Use --set engine=openvino.")
            from edgewise_xpu_gen.native.runner import NativeRunner

            folder = ConvertedFolder(self.model.folder)
            folder.read_ahead()
            native = NativeRunner(folder, lambda ops: decoder(ops, folder.config), threads)
            rounding = {"cache_precision": "f32" if folder.bits == 32 else "f16"}
            return SlotEngine(native, folder.config), rounding
        from edgewise_xpu_gen.ov import runtime
        from edgewise_xpu_gen.ov.exported import ExportedEngine
        from edgewise_xpu_gen.ov.paged import PagedRunner

        setup = runtime.Setup(
            _openvino_device(self.device),
            threads,
            self._cache_precision(),
            32 if self.activation_group is None else self.activation_group,
        )
        if self.kind == "optimum-intel":
            exported = ExportedEngine(self.model, setup, scoring=self.scoring)
            return exported, runtime.arithmetic(exported.compiled)
        folder = ConvertedFolder(self.model.folder)
        paged = PagedRunner(folder, setup)
        rounding = runtime.arithmetic(paged.compiled)
        if folder.config.mixture:
            rounding["router_precision"] = runtime.router_precision(paged.compiled)
        return SlotEngine(paged, folder.config), rounding


def version() -> str:
    return metadata.version("edgewise-xpu-gen")


def copies(engine: str, device: str) -> int:
    """OpenVINO's CPU plugin keeps a second, reordered copy of the weights."""
    return 2 if (engine, device) == ("openvino", "cpu") else 1


def _openvino_device(device: str) -> str:
    from edgewise_xpu_gen.ov import runtime

    if device == "cpu":
        return "CPU"
    if name := runtime.intel_gpu():
        return name
    raise EdgewiseError("This worker has no Intel GPU. Use --set device=cpu.")
