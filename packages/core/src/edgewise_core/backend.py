"""How a runtime's package hands a model to the evaluation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from edgewise_core.decoding import Decoding
from edgewise_core.engine import Engine
from edgewise_core.pictures import Size
from edgewise_core.sampling import Sampling
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.vision import Gallery


@dataclass(kw_only=True)
class Model:
    """A loaded model. It lives in a worker process."""

    engine: Engine
    tokenizer: Tokenizer
    runtime: str
    version: str
    device: str = "cpu"
    settings: Mapping[str, Any]
    """Every setting that really ran and can change a score, as JSON values."""
    notices: Sequence[str] = ()
    """What the user should be told once, such as why a slower path was taken. A list may grow
    while the model runs."""
    generate: Callable[[Sequence[int], Decoding, Sampling], tuple[str, int]] | None = None
    """The runtime's own loop, to use instead of the engine: from a prompt's ids and the rules in
    an unused state, to the text before the first stop and the number of tokens that it ran."""
    gallery: Gallery | None = None
    """Where an engine with `facts.pictures` finds their rows."""
    spell_picture: Callable[[Size], str] | None = None
    """The text of the `Slot` for a picture of this size."""


class Backend(Protocol):
    """Says where a model is and how to run it. It is pickled to each worker, so it holds paths
    (as absolute `Path`s) and settings only, and its module imports no runtime."""

    @property
    def path(self) -> Path:
        """What the user named."""
        ...

    @property
    def source(self) -> str | None:
        """The Hub id or folder that the model was exported from, if that was recorded."""
        ...

    def files(self) -> Sequence[Path]:
        """Every file that `load` reads: their content identifies the model."""
        ...

    def memory(self) -> int:
        """About how many bytes one loaded copy takes."""
        ...

    def load(self, threads: int) -> Model:
        """Load and check the model. This runs in a worker, whose output is kept off the screen."""
        ...
