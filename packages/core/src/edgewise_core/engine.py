"""The one seam between Edgewise and a runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgewise_core.errors import ModelError

Logits = NDArray[np.float32]

# Runtimes copy their output two or three times, so the peak is a small multiple of this.
LOGITS_BYTES = 48 * 2**20
# The most that the KV caches of the sequences that run together are planned to take.
BATCH_BYTES = 768 * 2**20
# More rows make a token hardly any cheaper.
MOST_SLOTS = 32


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What an engine can do. Plans depend on these and on nothing else about it."""

    vocab_size: int
    context_length: int | None = None
    """None when the model's files do not say."""
    max_call: int | None = None
    """The most tokens in one call; None when only the context limits it."""
    all_rows: bool = True
    """False when a call gives logits for its last token only."""
    cached: bool = True
    """False when nothing is kept between calls, so that every call starts at position 0."""
    rewind: bool = False
    """True once it is proven that a call may start at any position that was run before."""
    max_tree: int = 0
    """The most tokens in a `forward_tree` call; 0 for an engine without one."""
    batches: bool = False
    """True for a `BatchEngine`."""
    token_bytes: int = 0
    """What one token takes in a `BatchEngine`'s cache."""
    page_tokens: int = 32
    """A slot's cache grows by this many tokens at a time."""
    pictures: bool = False
    """True when negative ids stand for the rows of pictures, as `vision` describes."""

    @property
    def max_rows(self) -> int:
        """The most rows of logits to ask for in one call."""
        return max(1, LOGITS_BYTES // (4 * self.vocab_size)) if self.all_rows else 1


class Engine(Protocol):
    """A loaded model that runs one sequence."""

    @property
    def facts(self) -> Facts: ...

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        """Run `tokens` at positions `start`, `start + 1`, ... after the `start` tokens held.

        Returns [rows, vocab] logits for the last `rows` tokens; `rows` may be 0. They are valid
        until the next call. `start` is 0, which forgets everything, or the number of tokens held,
        or, with `facts.rewind`, anything between.
        """
        ...


class TreeEngine(Engine, Protocol):
    def forward_tree(
        self, tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]
    ) -> Logits:
        """Run a forest in which each token sees its ancestors only, leaving the cache alone.

        `parents[i]` is less than `i`, and -1 for a root. Returns [len(rows), vocab] logits for the
        tokens at the ascending indices `rows`, valid until the next call.
        """
        ...


class Segment(NamedTuple):
    """Tokens that follow the first `start` of a slot's sequence, and how many rows to return."""

    slot: int
    tokens: Sequence[int]
    start: int
    rows: int


class BatchEngine(Engine, Protocol):
    def forward_many(self, segments: Sequence[Segment]) -> Logits:
        """One pass over segments of different slots, of at most `max_call` tokens together.

        Returns the rows of each segment in turn, valid until the next call. A segment may start
        anywhere in what its slot holds. `forward` may use slot 0, or a cache of its own.
        """
        ...

    def share_prefix(self, slot: int, source: int, length: int) -> None:
        """Make `slot` hold just the first `length` tokens of `source`, which may be itself.

        Neither changes when the other is written to. A length of 0 frees the slot's memory.
        """
        ...


def tree_layout(parents: Sequence[int]) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """A forest's additive [tokens, tokens] attention mask, and each token's position."""
    mask = np.full((len(parents), len(parents)), np.finfo(np.float32).min, np.float32)
    depths = np.zeros(len(parents), np.int32)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] = mask[parent]
            depths[node] = depths[parent] + 1
        mask[node, node] = 0
    return mask, depths


def check_answer(facts: Facts, logits: Logits, rows: int) -> Logits:
    """With too few rows, tokens would go unscored and the rest would still look plausible."""
    if np.shape(logits) != (rows, facts.vocab_size):
        raise ModelError(
            f"The model gave logits of shape {list(np.shape(logits))} where "
            f"{[rows, facts.vocab_size]} were asked for. Its graph is of a form that is not "
            "supported: export it again with a current exporter."
        )
    return logits


def check_tokens(facts: Facts, tokens: Sequence[int], start: int = 0) -> None:
    """Refuse what runtimes answer with garbage or a crash."""
    low, high = 0 if facts.pictures else min(tokens), max(tokens)
    if low < 0 or high >= facts.vocab_size:
        raise ModelError(
            f"Token id {low if low < 0 else high} is outside the model's vocabulary of "
            f"{facts.vocab_size}. Use the tokenizer that the model was exported with."
        )
    if facts.context_length is not None and start + len(tokens) > facts.context_length:
        raise ModelError(
            f"{start + len(tokens)} tokens do not fit the model's context of "
            f"{facts.context_length}. Shorten the input, or export with a longer context."
        )
