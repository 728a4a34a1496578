"""An MNN model, as the evaluation sees it."""

import functools
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from edgewise_core.backend import Model, Opening
from edgewise_core.bench.loop import Bare
from edgewise_core.engine import LOGITS_BYTES
from edgewise_core.errors import UsageError
from edgewise_core.system.memory import Footprint
from edgewise_mnn_eval.files.folder import ModelFolder, is_mnn
from edgewise_mnn_eval.files.graph import cache_values

if TYPE_CHECKING:
    from edgewise_core.check.inside import Inside

SMALL_COPY = 768 * 2**20
_PROCESS_BYTES = 80 * 2**20
# The activations of the longest call, for each unit of the model's width.
_CALL_BYTES = 40_000
# MNN copies its cache to lengthen it, and frees no old layer before the call has ended.
_CACHE_COPIES = 2


class MnnBackend:
    libraries = ("MNN", "flatbuffers", "jinja2")

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        exact: bool = False,
        settings: Mapping[str, Any] | None = None,
        share: bool = True,
        scoring: bool = True,
    ) -> None:
        overrides = dict(settings or {})
        if exact and overrides.setdefault("memory", "normal") != "normal":
            raise UsageError("--exact means memory=normal. Leave out one of the two.")
        self.path = Path(path).absolute()
        self.folder = ModelFolder.open(path, overrides)
        self.source = self.folder.source
        self._share, self._tree = share, share and scoring

    def files(self) -> list[Path]:
        return self.folder.files()

    def memory(self) -> int:
        return self.footprint().one

    def footprint(self) -> Footprint:
        copy, width = self._copy_bytes(), self.folder.config["hidden_size"]
        cache = self._value_bytes() * cache_values(self.folder.file("llm_model"))
        # Each layer of the second copy keeps its outputs for the longest call.
        layers = self.folder.config.get("layer_nums")
        outputs = 256 * (8 * width * layers + cache) if type(layers) is int else 0
        return Footprint(
            shared=_PROCESS_BYTES + copy * (2 if self._second_copy == "now" else 1),
            extension=copy + outputs if self._second_copy == "later" else 0,
            own=2 * LOGITS_BYTES + _CALL_BYTES * width + outputs * (self._second_copy == "now"),
            per_token=_CACHE_COPIES * cache,
            forks=self.folder.settings["backend_type"] == "cpu",
        )

    def _copy_bytes(self) -> int:
        weights = self.folder.file("llm_weight").stat().st_size
        tied = self.folder.tied
        bits = self.folder.record.fields.get("bits", tied.quant_bit if tied else 4)
        if bits != 16 and self.folder.settings["memory"] == "low":
            return int(1.1 * weights)
        # A block's scale and zero add half a bit or a whole one to each stored weight.
        return int(weights * 8 * self._value_bytes() / min(bits + 0.75, 16))

    def _value_bytes(self) -> int:
        """Only the oldest ARM processors lack float16."""
        arm = platform.machine().lower() in ("aarch64", "arm64")
        return 2 if arm and self.folder.settings["precision"] == "low" else 4

    @property
    def _second_copy(self) -> Literal["now", "later", "never"]:
        """Trees and batches run on one. A small one loads while the tasks do."""
        if not self._share:
            return "never"
        return "now" if self._tree and self._copy_bytes() <= SMALL_COPY else "later"

    def inside(self) -> "Inside":
        from edgewise_mnn_eval.inside import MnnInside

        return MnnInside(self.folder)

    def load(self, threads: int) -> Model:
        from edgewise_mnn_eval.engine.loading import load

        later = self._second_copy == "later"
        return load(self.folder, threads, share=self._share, tree=self._tree, later=later)

    def bare(self) -> Bare:
        from edgewise_mnn_eval.engine.bare import MnnLoop

        return functools.partial(MnnLoop, self.folder)


def open_model(name: str, opening: Opening) -> MnnBackend | None:
    """The entry point `mnn` of `edgewise.runtimes`."""
    if not is_mnn(Path(name)):
        return None
    return MnnBackend(name, settings=opening.settings, share=opening.share, scoring=opening.scoring)
