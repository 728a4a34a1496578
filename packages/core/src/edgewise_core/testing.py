"""The contract that every engine must meet, and a small exact engine that enforces its own."""

import zlib
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from edgewise_core.cursor import Cursor
from edgewise_core.engine import BatchEngine, Engine, Facts, Logits, Segment, TreeEngine
from edgewise_core.probes import probe_tokens


class FakeEngine:
    """Its logits are a hash of the whole prefix. It asserts that each call keeps to its facts."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._slots: dict[int, list[int]] = {}

    def row(self, prefix: Sequence[int]) -> Logits:
        seed = zlib.crc32(np.array(prefix, dtype=np.int32).tobytes())
        return 3 * np.random.default_rng(seed).standard_normal(self.facts.vocab_size, np.float32)

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        return self._forward(Segment(0, tokens, start, rows), self.facts.rewind)

    def forward_many(self, segments: Sequence[Segment]) -> Logits:
        assert self.facts.batches
        assert len({one.slot for one in segments}) == len(segments)
        total = sum(len(one.tokens) for one in segments)
        assert total <= (self.facts.max_call or total)
        return np.concatenate([self._forward(one, rewind=True) for one in segments])

    def share_prefix(self, slot: int, source: int, length: int) -> None:
        held = self._slots.get(source, [])
        assert 0 <= length <= len(held)
        self._slots[slot] = held[:length]

    def _forward(self, segment: Segment, rewind: bool) -> Logits:
        slot, tokens, start, rows = segment
        facts, held = self.facts, self._slots.setdefault(slot, [])
        assert 0 < len(tokens) <= (facts.max_call or len(tokens))
        assert 0 <= rows <= (len(tokens) if facts.all_rows else 1)
        assert start == 0 or facts.cached
        assert start in (0, len(held)) or (rewind and 0 < start < len(held))
        held[start:] = tokens
        assert len(held) <= (facts.context_length or len(held))
        return self._rows([held[: end + 1] for end in range(len(held) - rows, len(held))])

    def forward_tree(
        self, tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]
    ) -> Logits:
        assert 0 < len(tokens) <= self.facts.max_tree
        assert len(rows) <= self.facts.max_rows
        assert list(rows) == sorted(set(rows))
        paths: list[list[int]] = []
        for token, parent in zip(tokens, parents, strict=True):
            paths.append([*(paths[parent] if parent >= 0 else []), token])
        return self._rows([paths[row] for row in rows])

    def _rows(self, prefixes: list[list[int]]) -> Logits:
        rows = np.array([self.row(prefix) for prefix in prefixes], dtype=np.float32)
        return rows.reshape(len(prefixes), self.facts.vocab_size)


def all_logits(engine: Engine, tokens: Sequence[int]) -> Logits:
    """[len(tokens), vocab] logits of a fresh sequence, on any kind of engine."""
    return np.concatenate([block.copy() for block in Cursor(engine).feed(tokens, 0, len(tokens))])


def check_engine(
    engine: Engine, reference: Callable[[list[int]], Logits] | None = None, *, atol: float = 1e-4
) -> None:
    """Assert that an engine does all that its facts claim. It needs a context of 24 tokens.

    `reference` gives the right [len(tokens), vocab] logits; without one, the engine is compared
    with its own fresh passes.
    """
    facts = engine.facts
    expect = reference or (lambda tokens: all_logits(engine, tokens))
    first = probe_tokens(facts, 24, seed=0)
    second = first[:9] + probe_tokens(facts, 7, seed=1)
    want_first, want_second = expect(first), expect(second)

    def same(got: Logits, want: Logits, what: str) -> None:
        assert got.dtype == np.float32, what
        np.testing.assert_allclose(got, want, rtol=0, atol=atol, err_msg=what, equal_nan=False)
        assert got.shape == want.shape, what

    same(all_logits(engine, first), want_first, "a fresh sequence")
    same(all_logits(engine, second), want_second, "a sequence after another")
    assert engine.forward(first[:1], 0, 0).shape == (0, facts.vocab_size)

    cursor = Cursor(engine)

    def feed(tokens: list[int], start: int, rows: int) -> Logits:
        return np.concatenate([block.copy() for block in cursor.feed(tokens, start, rows)])

    same(feed(first[:12], 0, 3), want_first[9:12], "the last rows of a call")
    for position in range(12, 15):
        same(cursor.last_row([first[position]], position), want_first[position], "a single step")
    same(feed(first[15:], 15, 9), want_first[15:], "several tokens after single steps")
    same(feed(second[9:], 9, 7), want_second[9:], "going back")
    same(feed(first[9:10], 9, 1), want_first[9:10], "going back again, for one token")

    if facts.max_tree:
        tokens = first[:12] + second[9:12] + first[:2]
        parents = [*range(-1, 11), 8, 12, 13, -1, 15]
        got = cast(TreeEngine, engine).forward_tree(tokens, parents, [3, 11, 12, 14, 16])
        want = [want_first[3], want_first[11], want_second[9], want_second[11], want_first[1]]
        same(got, np.stack(want), "a tree")
        same(feed(first[10:13], 10, 3), want_first[10:13], "the cache after a tree")

    if facts.token_bytes and (facts.max_call or 24) >= 24:
        batch = cast(BatchEngine, engine)

        def many(*segments: tuple[int, list[int], int, int]) -> Logits:
            return batch.forward_many([Segment(*one) for one in segments])

        got = many((1, first[:20], 0, 2), (0, second[:3], 0, 1))
        same(got, np.concatenate([want_first[18:20], want_second[2:3]]), "two sequences")
        batch.share_prefix(2, 1, 18)
        batch.share_prefix(3, 2, 9)
        got = many((1, second[9:], 9, 7), (2, first[18:19], 18, 1), (3, first[9:10], 9, 1))
        want = [*want_second[9:], want_first[18], want_first[9]]
        same(got, np.stack(want), "shared prefixes, whose first holder goes back")
        got = many((0, second[3:4], 3, 1), (2, first[19:20], 19, 1), (3, first[10:11], 10, 1))
        same(got, np.stack([want_second[3], want_first[19], want_first[10]]), "steps together")
        for slot in range(4):
            batch.share_prefix(slot, slot, 0)
