"""Calibrated rounding of a model's weights. It knows grids, and no runtime."""

from typing import TYPE_CHECKING

from edgewise_core.lazy import exports

if TYPE_CHECKING:
    from edgewise_quant.ending import Outcome, publish
    from edgewise_quant.grid import Grid, Rounded, stack
    from edgewise_quant.options import Effort
    from edgewise_quant.search import round_matrix
    from edgewise_quant.stored import Quantised
    from edgewise_quant.target import BRIDGE, HEAD, TABLE, Matrix, Target

__all__ = [
    "BRIDGE",
    "HEAD",
    "TABLE",
    "Effort",
    "Grid",
    "Matrix",
    "Outcome",
    "Quantised",
    "Rounded",
    "Target",
    "publish",
    "round_matrix",
    "stack",
]
__getattr__ = exports(
    __name__,
    {
        ".ending": ["Outcome", "publish"],
        ".grid": ["Grid", "Rounded", "stack"],
        ".options": ["Effort"],
        ".search": ["round_matrix"],
        ".stored": ["Quantised"],
        ".target": ["BRIDGE", "HEAD", "TABLE", "Matrix", "Target"],
    },
)
