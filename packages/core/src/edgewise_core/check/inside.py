"""What a runtime can tell a check about its files. All of it is optional.

A backend that has a method `inside()` returns an `Inside`. Without one, a check grades the model
and compares its tokenizer, but has no command to advise and no weights to blame.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from edgewise_core.check.samples import Encoded
from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.source.checkpoint import Checkpoint

ACTIVATIONS = "activations"
"""The name under which the rounding of all matrices' inputs is blamed."""
UNROUNDED = 16


class UnreadableError(EdgewiseError):
    """The file's weights are in a form that cannot be set against the source's."""


class Change(NamedTuple):
    """A cure that needs no new export."""

    text: str
    settings: Mapping[str, object]
    """For --set, to try it."""


@dataclass(frozen=True, kw_only=True)
class Making:
    """How a file was made, and how to make a better one."""

    exporter: str
    options: Mapping[int, Sequence[str]]
    """The exporter's, for 4 bits, for 8 and for UNROUNDED."""
    bits: int | None
    """Of most of its weights: a key of `options`, or None if the file does not say."""
    effort: str = "none"
    """The --effort that it is as good as."""
    max_mb: float | None = None
    """The budget that it was made for."""
    file_name: str = ""
    """For an exporter that writes a file, and not a folder."""
    activations: Change | None = None
    """If a setting would round the matrices' inputs more finely."""
    cache: Change | None = None
    """If a setting rounds the keys and values that attention keeps."""

    def __post_init__(self) -> None:
        known = self.effort in ("none", "quick", "full")
        if not (known and isinstance(self.max_mb, int | float | None)):
            raise ModelError(
                f"The export's record gives the effort {self.effort!r} and the size "
                f"{self.max_mb!r}, which {self.exporter} does not write. Export the model again."
            )


class Peak(NamedTuple):
    """The largest value inside a model that a phone would run in float16."""

    value: float
    place: str
    cure: Change


class Question(NamedTuple):
    source: Checkpoint
    texts: Sequence[Encoded]
    sources: Sequence[np.ndarray]
    """The source's `SKETCH` at each text's scored tokens."""
    files: Sequence[np.ndarray]
    """The file's."""
    blame: bool
    threads: int


@dataclass(frozen=True, kw_only=True)
class Twin:
    """The source with the file's weights in place of its own. Each KL is a mean over the tokens."""

    weights: float
    """Its KL from the source."""
    activations: float
    """The KL that is added by rounding its matrices' inputs, as the runtime rounds them."""
    both: float
    """The KL from the source then, which should be the file's."""
    residue: float
    """The KL between it and the file, which for a sound graph is about `activations`."""
    likeness: float
    """The median cosine between a matrix of the file and the source's."""
    unread: Sequence[str] = ()
    """Matrices that were not found in the file, and are the source's."""
    shares: Mapping[str, float] = field(default_factory=dict)


class Inside(Protocol):
    """It is pickled to workers, as its backend is."""

    def making(self, context: int | None) -> Making:
        """Another export should keep the `context`."""
        ...

    def twin(self, question: Question) -> Twin:
        """Runs in a worker. Raises `UnreadableError`."""
        ...

    # It may also have `peak(texts, threads) -> Peak | None`. That runs in a worker of its own,
    # on a few short lists of ids.
