"""How a runtime's package hands a model to core."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from edgewise_core.engine import Engine
from edgewise_core.errors import Notify, silent
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.sequence import Decoding
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.vision.gallery import Gallery
from edgewise_core.vision.pictures import Size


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
    repetition_penalty: float = 1.0
    """What the runtime's own loop applies by default when it answers. Evaluation applies none."""
    gallery: Gallery | None = None
    """Where an engine with `facts.pictures` finds their rows."""
    spell_picture: Callable[[Size], str] | None = None
    """The text of the `Slot` for a picture of this size."""
    extend: Callable[[], None] | None = None
    """Loads a further copy of the weights for trees or batches, and amends the engine's facts.
    It is called only for work that repays it, and where `Footprint.extension` fits."""


class Backend(Protocol):
    """Says where a model is and how to run it. It is pickled to each worker, so it holds paths
    (as absolute `Path`s) and settings only, and its module imports no runtime.

    One that runs on a GPU also has `most_workers = 1`. `libraries` may name the distributions that
    `load` needs on a board, and `bare` the runtime's own loop (see `bench.loop`). With a method
    `footprint` that returns a `system.memory.Footprint`, its workers can share their weights, and
    work that cannot fit is refused.
    """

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


@dataclass(frozen=True, kw_only=True)
class Opening:
    """What the user asked of whichever runtime opens the model."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """From --set. A runtime refuses the keys that it does not know."""
    scoring: bool = True
    """False when the model only generates, so that no shortcut for scoring need be proved."""
    share: bool = True
    max_length: int | None = None
    reference: str | None = None
    """The source that the user named. Its tokenizer serves a file that has none."""
    notify: Notify = silent


Opener = Callable[[str, Opening], Backend | None]
"""An entry point in the group `edgewise.runtimes`. It gets MODEL as the user typed it, and returns
None, quickly, for another runtime's model."""
