"""What an exporter says about its runtime's files."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgewise_quant.grid import Grid

TABLE = "model.embed_tokens"
HEAD = "lm_head"
BRIDGE = "bridge"
"""The matrix between the final norm and the head, that lets a rotated table stay tied."""


class Matrix(NamedTuple):
    name: str
    """Of transformers' module, such as model.layers.3.self_attn.q_proj."""
    rows: int
    columns: int
    role: str
    """The last part of the name."""
    layer: int | None


@dataclass(frozen=True, kw_only=True)
class Target:
    grids: Callable[[Matrix], Sequence[Grid]]
    """A matrix's choices, smallest first. With none, it is left to the exporter."""
    usual: Callable[[Matrix], Grid] | None = None
    """Without --max-mb, the matrices take no more bytes than on these grids, or on the smallest."""
    activations: int | None = None
    """A matrix's input is rounded to 8 bits in groups of so many columns; 0 is a whole token."""
    tied: Literal["keep", "bridge", "untie"] = "keep"
    """A table that is also the head is stored once, as HEAD, unless it is untied. Keeping it rules
    out rotation, unless the exporter can add a BRIDGE."""
    together: Callable[[Matrix], Hashable] = lambda matrix: matrix.name
    """Matrices with equal keys get the same choice."""
    other_bytes: int = 0
    """At most how large the rest of the file is."""
    streams: bool = False
    """The exporter rounds well enough by itself for `quick`, which then needs no torch."""
