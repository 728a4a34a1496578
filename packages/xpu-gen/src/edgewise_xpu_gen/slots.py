"""Models that hold many sequences at once, and core's BatchEngine on top of them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from edgewise_core.engine import Facts, Logits, Segment, check_tokens
from edgewise_core.errors import UsageError
from edgewise_xpu_gen.model.config import Config
from edgewise_xpu_gen.weights.layout import Floats

# Enough to keep the arithmetic busy, and few enough for the values to stay in the caches.
MAX_TOKENS = 256


class Runner(Protocol):
    def run(self, segments: Sequence[Segment]) -> Logits:
        """One pass over segments of different slots, of at most MAX_TOKENS tokens together.

        Returns the logits of each segment's last `rows` tokens, valid until the next call.
        """
        ...


def rotation(frequencies: Floats, positions: Sequence[int]) -> tuple[Floats, Floats]:
    """RoPE's cosines and sines, [len(positions), len(frequencies)]."""
    angles = np.array(positions, np.float32)[:, None] * frequencies
    return np.cos(angles), np.sin(angles)


class SlotEngine:
    """Checks all input, so that a runner need not."""

    def __init__(self, runner: Runner, config: Config) -> None:
        self.runner = runner
        self.facts = Facts(
            vocab_size=config.vocab_size,
            context_length=config.context_length,
            max_call=MAX_TOKENS,
            rewind=True,
            batches=True,
        )
        self._held: dict[int, int] = {}

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        return self.forward_many([Segment(0, tokens, start, rows)])

    def forward_many(self, segments: Sequence[Segment]) -> Logits:
        for slot, tokens, start, rows in segments:
            held = self._held.get(slot, 0)
            if not (
                0 < len(tokens) <= MAX_TOKENS and 0 <= start <= held and 0 <= rows <= len(tokens)
            ):
                raise UsageError(
                    f"Cannot run {len(tokens)} tokens from position {start} for {rows} rows: a "
                    f"call takes 1 to {MAX_TOKENS} tokens, and {held} are held. Use core's Cursor."
                )
            check_tokens(self.facts, tokens, start)
            self._held[slot] = start
        logits = self.runner.run(segments)
        for slot, tokens, start, _ in segments:
            self._held[slot] = start + len(tokens)
        return logits
