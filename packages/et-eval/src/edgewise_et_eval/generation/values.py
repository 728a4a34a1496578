"""What goes to the workers and comes back. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from edgewise_core.engine import Logits
from edgewise_core.errors import QualityError
from edgewise_core.generation.answer import Answer
from edgewise_core.generation.speaker import KeptRows
from edgewise_core.vision.gallery import Embeddings

if TYPE_CHECKING:
    from PIL.Image import Image

Stage = Literal["preprocessing", "image encoder", "embedding", "decoder"]
FLOAT_ATOL = 3e-2
KEPT_ROWS = KeptRows(prompt=64, answer=256)


@dataclass(frozen=True, kw_only=True)
class Seen:
    """What became of one picture."""

    image: "Image"
    """For the source's processor."""
    pixels: np.ndarray | None
    """[tiles, 3, height, width]; None where the encoder normalises them itself."""
    features: Embeddings


@dataclass(frozen=True, kw_only=True)
class Trace:
    """What each stage of the shipped model gave."""

    text: str
    chat: bool
    template_args: Mapping[str, Any]
    prompt: list[int]
    """The rows of pictures are negative."""
    answer: list[int]
    seen: Sequence[Seen]
    embeddings: Embeddings | None
    """Of the prompt and all but the last of the answer; None where the decoder takes ids."""
    logits: Logits
    """The last `prefill_rows` rows of the prompt, and then one for each later step."""
    prefill_rows: int
    quantised: bool


@dataclass(frozen=True, kw_only=True)
class Parting:
    """The first greedy token that differs."""

    index: int
    token: int
    text: str
    source_token: int
    source_text: str


@dataclass(frozen=True, kw_only=True)
class Check:
    answer: Answer
    prefill_max_diff: float
    """The largest difference in the logits of the prompt's last tokens."""
    decode_max_diff: float
    kl: float
    """The mean of KL(source || model) over those tokens and the answer's, in nats."""
    first_difference: Parting | None
    stages: dict[Stage, float]
    """How far each stage's output is from the source's, relative to its size."""
    atol: float | None
    max_kl: float | None
    failures: list[str]
    diverges_at: Stage | None
    """The first stage that is enough to break a bound, when the source does all after it."""


class CheckError(QualityError):
    def __init__(self, check: Check) -> None:
        stage = f" The first stage that diverges: {check.diverges_at}." if check.diverges_at else ""
        super().__init__(f"The model fails the check: {'; '.join(check.failures)}.{stage}")
        self.check = check
