"""How to answer, and the answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgewise_core.engine import Logits
from edgewise_core.errors import UsageError
from edgewise_core.generation.prompts import Prompt
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.sequence import FinishReason


@dataclass(frozen=True, kw_only=True)
class Options:
    n_predict: int = 32
    system: str | None = None
    raw: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    repetition_penalty: float | None = None
    """None is the model's own."""
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Prompt("", system=self.system, n_predict=self.n_predict)
        if isinstance(self.stop, str) or not all(self.stop):
            raise UsageError("stop must be a list of strings, none of them empty.")
        if self.raw and (self.system is not None or self.chat_template_args):
            raise UsageError(
                "--raw uses no chat template, so it cannot take --system or --chat-template-args."
            )
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < math.inf:
            raise UsageError(
                f"repetition_penalty is {self.repetition_penalty}; it must be above 0."
            )


@dataclass(frozen=True, kw_only=True)
class Answer:
    """One of many prompts has no times of its own."""

    text: str
    tokens: list[int]
    """The new ids, with the end token."""
    finish_reason: FinishReason
    prompt_tokens: list[int]
    """The rows of pictures are negative."""
    cached_token_count: int = 0
    """How many of them a chat had kept from its last turn."""
    image_seconds: float = 0.0
    """To prepare and encode the pictures."""
    first_token_seconds: float | None = None
    """With `image_seconds`."""
    seconds: float | None = None
    load_seconds: float = 0.0
    peak_memory_mb: float = 0.0
    logits: Logits | None = field(default=None, repr=False, compare=False)
    """Those that a `KeptRows` asked for."""

    @property
    def prompt_token_count(self) -> int:
        return len(self.prompt_tokens)

    @property
    def image_token_count(self) -> int:
        return sum(token < 0 for token in self.prompt_tokens)

    @property
    def prefill_tokens_per_s(self) -> float | None:
        if self.first_token_seconds is None:
            return None
        run = self.prompt_token_count - self.cached_token_count
        return run / (self.first_token_seconds - self.image_seconds)

    @property
    def decode_tokens_per_s(self) -> float | None:
        """The first token belongs to the prefill."""
        if len(self.tokens) < 2 or self.seconds is None or self.first_token_seconds is None:
            return None
        return (len(self.tokens) - 1) / (self.seconds - self.first_token_seconds)
