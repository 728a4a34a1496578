"""What `edgewise check` asks about xpu-gen's models: their matrices, and how to better them."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise_core.check.inside import UNROUNDED, Change, Making, Question, Twin, UnreadableError
from edgewise_core.source.record import Record
from edgewise_quant.matching import Stored
from edgewise_xpu_gen.model.operations import Weight
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from edgewise_xpu_gen.weights.layout import GROUP, TILE, Floats, values

if TYPE_CHECKING:
    from edgewise_xpu_gen.backend import XpuBackend

_BY_GROUP = Change("Run it with activations in groups of 32.", {"activation_group": GROUP})
_WHOLE_CACHE = Change("Run it with a 16-bit cache.", {"cache_precision": "f16"})


@dataclass(frozen=True)
class XpuInside:
    backend: "XpuBackend"

    @property
    def _ours(self) -> bool:
        return self.backend.kind in ("xpu-convert", "checkpoint") and (
            self.backend.engine != "ipex-llm"
        )

    @property
    def _recipe(self) -> Any:
        return Record.read(self.backend.model.folder).fields.get("quantisation")

    def making(self, context: int | None) -> Making:
        backend = self.backend
        # Plain `quick` needs no calibration, and so it leaves no recipe.
        effort = (self._recipe or {}).get("effort", "quick") if self._ours else "none"
        return Making(
            exporter="xpu-convert",
            options={4: [], 8: ["--bits", "8"], UNROUNDED: ["--bits", "32"]},
            bits=backend.bits and min(backend.bits, UNROUNDED),
            effort=effort,
            max_mb=(self._recipe or {}).get("max_mb"),
            activations=_BY_GROUP if (backend.activation_group or 0) > GROUP else None,
            cache=_WHOLE_CACHE if backend.cache_precision == "u8" else None,
        )

    def twin(self, question: Question) -> Twin:
        if not self._ours:
            raise UnreadableError("Only the weights of xpu-convert's folders can be blamed.")
        from edgewise_quant.twin import twin

        folder = ConvertedFolder(self.backend.model.folder)
        inventory = folder.inventory
        table, *matrices = [
            matrix
            for weight in inventory.weights.values()
            if weight.columns and weight.name not in inventory.routed
            for matrix in _parts(folder, weight)
        ]
        group = GROUP if self.backend.activation_group is None else self.backend.activation_group
        return twin(
            question,
            [*matrices, *[table] * folder.config.tied],
            [table],
            record=self._recipe,
            activations=None if folder.bits == 32 else group or None,
            symmetric=True,
        )


def _parts(folder: ConvertedFolder, weight: Weight) -> list[Stored]:
    """The checkpoint's matrices that were stacked in it, with their rows in its order."""
    places = np.arange(weight.rows) if weight.order is None else np.argsort(weight.order)
    own = np.split(places, np.cumsum(list(weight.parts.values()))[:-1])
    return [
        Stored(len(rows), weight.columns or 0, functools.partial(_rows, folder, weight, rows))
        for rows in own
    ]


def _rows(folder: ConvertedFolder, weight: Weight, places: np.ndarray, wanted: Any) -> Floats:
    blocks, bits = folder.blocks(weight)
    tiles, within = np.divmod(places[wanted], TILE)
    needed, index = np.unique(tiles, return_inverse=True)
    found: Floats = values(blocks[needed], bits)[index * TILE + within, : weight.columns]
    return found
