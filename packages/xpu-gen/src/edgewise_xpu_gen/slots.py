"""Models that hold many sequences at once, and core's BatchEngine on top of them."""

from collections.abc import Container, Iterator, Sequence
from typing import Protocol

import numpy as np

from edgewise_core.engine import Facts, Logits, Segment, check_tokens
from edgewise_core.errors import UsageError
from edgewise_xpu_gen.model.config import Config
from edgewise_xpu_gen.pages import Pages

# Enough to keep the arithmetic busy, and few enough for the values to stay in the caches.
MAX_TOKENS = 256


class Runner(Protocol):
    pages: Pages
    token_bytes: int

    def run(self, segments: Sequence[Segment], far: Container[int] = ()) -> Logits:
        """One pass over segments of different slots, of at most MAX_TOKENS tokens together.

        The slots in `far` take longrope's frequencies for long sequences.
        Returns the logits of each segment's last `rows` tokens, valid until the next call.
        """
        ...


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
            token_bytes=runner.token_bytes,
            page_tokens=runner.pages.size,
        )
        self._switch = config.rope_switch
        self._held: dict[int, list[int]] = {}
        self._far: set[int] = set()

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        return self.forward_many([Segment(0, tokens, start, rows)])

    def forward_many(self, segments: Sequence[Segment]) -> Logits:
        for slot, tokens, start, rows in segments:
            held = len(self._held.setdefault(slot, []))
            if not (
                0 < len(tokens) <= MAX_TOKENS and 0 <= start <= held and 0 <= rows <= len(tokens)
            ):
                raise UsageError(
                    f"Cannot run {len(tokens)} tokens from position {start} for {rows} rows: a "
                    f"call takes 1 to {MAX_TOKENS} tokens, and {held} are held. Use core's Cursor."
                )
            check_tokens(self.facts, tokens, start)
        if self._switch and any(map(self._switches, segments)):
            return np.concatenate(
                [rows for s in segments for rows in self._across(s, self._switch)]
            )
        return self._run(segments)

    def share_prefix(self, slot: int, source: int, length: int) -> None:
        held = self._held.get(source, [])
        if not 0 <= length <= len(held):
            raise UsageError(f"Cannot share {length} tokens of a slot that holds {len(held)}.")
        self.runner.pages.share(slot, source, length)
        self._held[slot] = held[:length]
        self._far = self._far | {slot} if length and source in self._far else self._far - {slot}

    def _run(self, segments: Sequence[Segment]) -> Logits:
        for slot, _, start, _ in segments:
            del self._held[slot][start:]
        logits = self.runner.run(segments, self._far)
        for slot, tokens, _, _ in segments:
            self._held[slot] += tokens
        return logits

    def _switches(self, segment: Segment) -> bool:
        """Whether some of its positions need other frequencies than its slot's keys have."""
        slot, tokens, start, _ = segment
        assert self._switch
        return start < self._switch if slot in self._far else start + len(tokens) > self._switch

    def _across(self, segment: Segment, switch: int) -> Iterator[Logits]:
        """As transformers generates: at longrope's switch, the whole sequence is run again."""
        slot, tokens, start, rows = segment
        end = start + len(tokens)
        for first, stop in (start, min(end, switch)), (max(start, switch), end):
            if first >= stop:
                continue
            if (first >= switch) != (slot in self._far):
                kept, self._held[slot] = self._held[slot][:first], []
                self._far ^= {slot}
                for at in range(0, first, MAX_TOKENS):
                    self._run([Segment(slot, kept[at : at + MAX_TOKENS], at, 0)])
            wanted = max(0, stop - max(first, end - rows))
            piece = tokens[first - start : stop - start]
            yield self._run([Segment(slot, piece, first, wanted)]).copy()
