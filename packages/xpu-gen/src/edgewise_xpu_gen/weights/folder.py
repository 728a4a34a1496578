"""A converted folder: xpu-gen.json, weights.bin and the tokenizer's files."""

import functools
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgewise_core.errors import ModelError
from edgewise_core.system.files import read_json_object
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.model.operations import Weight
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, Bytes, Floats, block_shape, pieces

FORMAT = 2
"""In format 1, matrices have the usual bits. In format 2, each may have 4 or 8."""
MANIFEST = "xpu-gen.json"
WEIGHTS = "weights.bin"
_ALIGNMENT = 64


def usual_bits(weight: Weight, bits: int) -> int:
    return max(bits, weight.min_bits)


def stored_bytes(weight: Weight, bits: int) -> int:
    if weight.columns is None:
        return pieces(4 * weight.rows, _ALIGNMENT) * _ALIGNMENT
    return math.prod(block_shape(weight.rows, weight.columns, bits))


def place(
    inventory: Inventory, bits: int, chosen: Mapping[str, int] = {}
) -> tuple[dict[str, list[Any]], int]:
    """Each weight's [offset, bits, rows, columns] in weights.bin, and the size of that file."""
    index, size = {}, 0
    for name, weight in inventory.weights.items():
        own = chosen.get(name, usual_bits(weight, bits))
        index[name] = [size, own, weight.rows, weight.columns]
        size += stored_bytes(weight, own)
    return index, size


class ConvertedFolder:
    """An open folder, checked so that every weight of its architecture lies inside the map."""

    def __init__(self, path: Path) -> None:
        manifest = read_json_object(path / MANIFEST)
        if manifest.get("format") not in (1, FORMAT):
            raise ModelError(
                f"{path} has format {manifest.get('format')!r}, and this xpu-gen reads formats "
                f"1 to {FORMAT}. Upgrade xpu-gen, or convert the model again."
            )
        damaged = ModelError(
            f"{path} is damaged: {MANIFEST} and {WEIGHTS} do not fit each other. "
            "Delete the folder, and copy or convert the model again."
        )
        bits, config = manifest.get("bits"), manifest.get("config")
        if not isinstance(bits, int) or bits not in BLOCK_BYTES or not isinstance(config, dict):
            raise damaged
        self.path = path
        self.bits = bits
        self.config = parse_config(config)
        self.inventory = Inventory(self.config)
        stored, routed = manifest.get("weights"), self.inventory.routed
        if not isinstance(stored, dict):
            raise damaged
        chosen = {
            name: int(entry[1])
            for name, weight in self.inventory.weights.items()
            if usual_bits(weight, bits) < 32 and name not in routed
            if isinstance(entry := stored.get(name), list) and entry[1:2] in ([bits], [8])
        }
        self._index, self.size = place(self.inventory, bits, chosen)
        file = path / WEIGHTS
        whole = file.is_file() and file.stat().st_size == self.size
        if not whole or stored != self._index:
            raise damaged

    @functools.cached_property
    def _map(self) -> Bytes:
        with (self.path / WEIGHTS).open("rb") as file:
            return np.frombuffer(
                mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ), np.uint8
            )

    def read_ahead(self) -> None:
        """Touch every page, so that no token waits for the disk when it meets a new expert."""
        self._map[:: mmap.PAGESIZE].max()

    def _bytes(self, weight: Weight) -> Bytes:
        offset, bits, _, _ = self._index[weight.name]
        return self._map[offset : offset + stored_bytes(weight, bits)]

    def vector(self, weight: Weight) -> Floats:
        return self._bytes(weight).view(np.float32)[: weight.rows]

    def blocks(self, weight: Weight) -> tuple[Bytes, int]:
        """A matrix's [tiles, groups, bytes] blocks, and their bits."""
        assert weight.columns is not None
        bits = self._index[weight.name][1]
        return self._bytes(weight).reshape(block_shape(weight.rows, weight.columns, bits)), bits
