"""What `edgewise check` asks about an MNN model: its matrices, its peaks, and how to better it."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise_core.check.inside import (
    UNROUNDED,
    Change,
    Making,
    Peak,
    Question,
    Twin,
    UnreadableError,
)
from edgewise_mnn_eval.files.embeddings import Embeddings
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.graph import Product, products

_BY_BLOCK = Change(
    'Ship it with "dynamic_option": 2 in config.json, which rounds activations block by block.',
    {"dynamic_option": 2},
)
_WHOLE_CACHE = Change(
    'Ship it with "attention_mode": 8 in config.json, which leaves the cache unrounded.',
    {"attention_mode": 8},
)
_FLOAT32 = Change('Ship it with "precision": "high" in config.json.', {"precision": "high"})


@dataclass(frozen=True)
class MnnInside:
    folder: ModelFolder

    @functools.cached_property
    def _products(self) -> list[Product]:
        return products(self.folder.file("llm_model"))

    @property
    def _bits(self) -> int | None:
        counts = collections.Counter[int]()
        for one in self._products:
            counts[4 if one.bits < 8 else min(one.bits, UNROUNDED)] += one.rows * one.columns
        bits: int | None = self.folder.record.fields.get("bits")
        return bits or max(counts, key=counts.__getitem__, default=None)

    @property
    def _activations(self) -> int | None:
        """How many share a scale, 0 for a whole row; or None if they are not rounded."""
        settings = self.folder.settings
        low = (settings["backend_type"], settings["memory"]) == ("cpu", "low")
        if not low or self._bits == UNROUNDED:
            return None
        blocks = [one.columns * one.rows // one.blocks for one in self._products if one.blocks]
        return min(blocks, default=0) if settings["dynamic_option"] % 8 == 2 else 0

    def making(self, context: int | None) -> Making:
        recipe = self.folder.record.fields.get("quantisation") or {}
        by_row = self._activations == 0 and self.folder.settings["dynamic_option"] % 8 != 2
        return Making(
            exporter="mnn-export",
            options={4: [], 8: ["--bits", "8"], UNROUNDED: ["--bits", "16"]},
            bits=self._bits,
            effort=recipe.get("effort", "none"),
            max_mb=recipe.get("max_mb"),
            activations=_BY_BLOCK if by_row else None,
            cache=_WHOLE_CACHE if self.folder.settings["attention_mode"] % 8 else None,
        )

    def twin(self, question: Question) -> Twin:
        from edgewise_quant.matching import Stored
        from edgewise_quant.twin import twin

        data = np.memmap(self.folder.file("llm_weight"), np.uint8, "r").view(np.ndarray)
        if odd := {one.bits for one in self._products} - {4, 8, 16}:
            raise UnreadableError(f"Weights of {min(odd)} bits cannot be read, or blamed.")
        matrices = [
            Stored(one.rows, one.columns, functools.partial(_values, data, one))
            for one in self._products
        ]
        tables = []
        if matrices:
            size, width = matrices[-1].rows, self.folder.config["hidden_size"]
            look_up, ids = Embeddings(self.folder, size), np.arange(size)
            tables = [Stored(size, width, lambda rows: look_up(ids[rows]))]
        return twin(
            question,
            matrices,
            tables,
            record=self.folder.record.fields.get("quantisation"),
            activations=self._activations,
            symmetric=self.folder.settings["dynamic_option"] % 8 == 0,
        )

    def peak(self, texts: Sequence[Sequence[int]], threads: int) -> Peak | None:
        """`precision: low` is float32 on x86, and float16 on a phone."""
        from edgewise_mnn_eval.engine.overflow import peaks, place

        if self.folder.settings["precision"] != "low" or not self._products:
            return None
        embeddings = Embeddings(self.folder, self._products[-1].rows)
        if not (found := peaks(self.folder, embeddings, texts, threads)):
            return None
        name = max(found, key=found.__getitem__)
        return Peak(found[name], place(name), _FLOAT32)


def _values(data: NDArray[np.uint8], product: Product, rows: Any) -> NDArray[np.float32]:
    """The codes end where the scales begin. Before them is a header that lists the levels."""
    end = product.offset + product.weight_bytes
    stored = data[end - product.rows * product.columns * product.bits // 8 : end]
    codes = stored.reshape(product.rows, -1)[rows]
    if product.bits == 16:
        return np.ascontiguousarray(codes).view(np.float16).astype(np.float32)
    if product.bits == 4:
        codes = np.stack([codes >> 4, codes & 15], axis=-1)
    scales = data[end : end + product.scale_bytes].view(product.scale_type)
    factors = scales.reshape(product.rows, -1, 2 if product.zeros else 1)[rows].astype(np.float32)
    values: NDArray[np.float32] = codes.reshape(*factors.shape[:2], -1).astype(np.float32)
    values -= 2 ** (product.bits - 1) + product.least
    values *= factors[..., -1:]
    if product.zeros:
        values += factors[..., :1]
    return values.reshape(-1, product.columns)
