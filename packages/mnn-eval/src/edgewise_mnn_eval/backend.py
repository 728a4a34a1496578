"""An MNN model, as the evaluation sees it."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgewise_core.backend import Model, Opening
from edgewise_core.bench.loop import Bare
from edgewise_core.errors import UsageError
from edgewise_mnn_eval.files.folder import ModelFolder, is_mnn

if TYPE_CHECKING:
    from edgewise_core.check.inside import Inside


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
        weights = self.folder.file("llm_weight").stat().st_size
        tied = self.folder.tied
        bits = self.folder.record.fields.get("bits", tied.quant_bit if tied else 4)
        expanded = self.folder.settings["memory"] != "low" or bits == 16
        one_copy = weights * (32 / bits if expanded else 1.3)
        return int(one_copy * (2 if self._tree else 1)) + 400 * 2**20

    def inside(self) -> "Inside":
        from edgewise_mnn_eval.inside import MnnInside

        return MnnInside(self.folder)

    def load(self, threads: int) -> Model:
        from edgewise_mnn_eval.engine.loading import load

        return load(self.folder, threads, share=self._share, tree=self._tree)

    def bare(self) -> Bare:
        from edgewise_mnn_eval.engine.bare import MnnLoop

        return functools.partial(MnnLoop, self.folder)


def open_model(name: str, opening: Opening) -> MnnBackend | None:
    """The entry point `mnn` of `edgewise.runtimes`."""
    if not is_mnn(Path(name)):
        return None
    return MnnBackend(name, settings=opening.settings, share=opening.share, scoring=opening.scoring)
