"""What calibration hands to an exporter. It lies on disk, and is read a matrix at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgewise_quant.grid import Grid, Rounded


@dataclass(frozen=True)
class Quantised:
    folder: Path
    """The source after the exact transforms and before rounding, as a float32 Hugging Face model.
    If there is a BRIDGE, transformers' model lacks it."""
    grids: Mapping[str, Grid]
    record: Mapping[str, Any]
    """The recipe, the transform and each matrix's bits, as JSON values."""
    size: int = 0
    """The bytes of all codes, scales and zeros."""

    def matrix(self, name: str) -> Rounded:
        with np.load(_path(self.folder, name)) as arrays:
            return Rounded(self.grids[name], arrays["codes"], arrays["scales"], arrays.get("zeros"))


def store(folder: Path, name: str, matrix: Rounded) -> None:
    path = _path(folder, name)
    path.parent.mkdir(exist_ok=True)
    zeros: dict[str, Any] = {} if matrix.zeros is None else {"zeros": matrix.zeros}
    np.savez(path, codes=matrix.codes, scales=matrix.scales, **zeros)


def _path(folder: Path, name: str) -> Path:
    return folder.with_name("codes") / f"{name}.npz"
