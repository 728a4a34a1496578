"""Attention for many sequences at once, for engines whose runtime caches only one.

It works on NumPy arrays or torch tensors. Sequences with a common prefix hold it once.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgewise_core.engine import Facts, Segment

Array = Any
_PAGE = Facts.page_tokens
# Queries at a time: their scores stay in the processor's cache, and few of them are masked.
_QUERIES = 64
# Fewer tokens are cheaper to copy than to read apart at every step.
_LEAST_SHARED = 16
_FEW_ROWS = 5


@dataclass(eq=False)
class _Block:
    """Each layer's keys and values, as [heads, room, width]."""

    keys: list[Array] = field(default_factory=list)
    values: list[Array] = field(default_factory=list)


@dataclass
class _Slot:
    shared: list[tuple[_Block, int]] = field(default_factory=list)
    """Blocks that nobody writes to, each with how many of its tokens this sequence has."""
    own: _Block = field(default_factory=_Block)
    length: int = 0

    @property
    def base(self) -> int:
        """The position of the first token in `own`."""
        return sum(count for _, count in self.shared)

    def cut(self, length: int) -> None:
        if not 0 <= length <= self.length:
            raise ValueError(f"A slot holds {self.length} tokens, not {length}.")
        if length <= self.base:
            self.own = _Block()
        while (surplus := self.base - length) > 0:
            block, count = self.shared.pop()
            if count > surplus:
                self.shared.append((block, count - surplus))
        self.length = length


class SlotCache:
    """`library` is numpy or torch, and `place` turns a NumPy array into one of its own."""

    def __init__(self, library: Any = np, place: Callable[[Array], Array] = np.asarray) -> None:
        self.library, self.place = library, place
        self._slots: dict[int, _Slot] = {}

    def token_bytes(self, slot: int) -> int:
        """Of a slot that has just been run."""
        own = self._slots[slot].own
        return sum(int(part[:, 0].nbytes) for part in own.keys + own.values)

    def share_prefix(self, slot: int, source: int, length: int) -> None:
        theirs = self._slots.setdefault(source, _Slot())
        if slot == source:
            theirs.cut(length)
            return
        count, own = length - theirs.base, _Block()
        if count >= _LEAST_SHARED:
            rest = self._copy(theirs.own, count, theirs.length - theirs.base)
            theirs.shared.append((self._copy(theirs.own, 0, count), count))
            theirs.own = rest
        elif count > 0:
            own = self._copy(theirs.own, 0, count)
        self._slots[slot] = _Slot(list(theirs.shared), own, theirs.length)
        self._slots[slot].cut(length)

    def begin(self, segments: Sequence[Segment]) -> "Pass":
        slots = [self._slots.setdefault(segment.slot, _Slot()) for segment in segments]
        for slot, segment in zip(slots, segments, strict=True):
            slot.cut(segment.start)
            slot.length += len(segment.tokens)
        return Pass(self, segments, slots)

    def empty(self, like: Array, *shape: int) -> Array:
        return np.empty(shape, like.dtype) if self.library is np else like.new_empty(shape)

    def product(self, rows: Array, matrices: Array) -> Array:
        """For each head. OpenBLAS repacks a matrix first, unless it is given one row at a time."""
        if self.library is np and rows.shape[1] <= _FEW_ROWS:
            return (rows[:, :, None] @ matrices[:, None])[:, :, 0]
        return rows @ matrices

    def resized(self, part: Array, count: int, room: int) -> Array:
        """A copy of the first `count` tokens, with room for more."""
        new = self.empty(part, len(part), room, part.shape[2])
        new[:, :count] = part[:, :count]
        return new

    def _copy(self, block: _Block, start: int, stop: int) -> _Block:
        count = stop - start
        keys, values = (
            [self.resized(part[:, start:], count, count) for part in parts]
            for parts in (block.keys, block.values)
        )
        return _Block(keys, values)


@dataclass(slots=True)
class _Read:
    """Some of a call's queries attend to a block's tokens, which stand at `start:stop`."""

    queries: Any
    block: _Block
    start: int
    stop: int


@dataclass(slots=True)
class _Call:
    """Queries whose scores are made together."""

    rows: Any
    positions: Any
    reads: list[_Read]
    masks: dict[int | None, tuple[int, Array]] = field(default_factory=dict)
    """By window: the first column that some query must not see, and the mask from there on."""


class Pass:
    """A forward pass over segments, whose tokens stand in one row. Call `attend` at each layer."""

    def __init__(self, cache: SlotCache, segments: Sequence[Segment], slots: list[_Slot]) -> None:
        self._cache, self._layer = cache, 0
        self.tokens = [token for segment in segments for token in segment.tokens]
        self.positions = [n for one in segments for n in range(one.start, one.start + len(one[1]))]
        ends = list(itertools.accumulate(len(segment.tokens) for segment in segments))
        self.rows = [
            n for one, end in zip(segments, ends, strict=True) for n in range(end - one.rows, end)
        ]
        """The tokens whose logits are wanted."""
        self._writes = []
        self._calls: list[_Call] = []
        steps = []
        for slot, segment, end in zip(slots, segments, ends, strict=True):
            first = end - len(segment.tokens)
            self._writes.append((slot.own, segment.start - slot.base, first, end))
            if len(segment.tokens) == 1:
                steps.append((first, slot))
                continue
            for row in range(first, end, _QUERIES):
                rows = slice(row, min(end, row + _QUERIES))
                positions = np.array(self.positions[rows])
                spans = _spans(slot, int(positions[-1]) + 1)
                self._calls.append(_Call(rows, positions, [_Read(slice(None), *s) for s in spans]))
        if steps:
            self._calls.append(self._single_steps(steps))

    def _single_steps(self, steps: list[tuple[int, _Slot]]) -> _Call:
        readers: dict[tuple[_Block, int, int], list[int]] = {}
        for index, (_, slot) in enumerate(steps):
            for span in _spans(slot, slot.length):
                readers.setdefault(span, []).append(index)
        rows = [row for row, _ in steps]
        reads = [_Read(self._index(queries), *span) for span, queries in readers.items()]
        return _Call(self._index(rows), np.array([self.positions[row] for row in rows]), reads)

    def _index(self, ascending: list[int]) -> Any:
        if ascending[-1] - ascending[0] < len(ascending):
            return slice(ascending[0], ascending[-1] + 1)
        return self._cache.place(np.array(ascending))

    def own(self, array: Array) -> Array:
        """The same memory, as the cache's library takes it."""
        return np.asarray(array) if self._cache.library is np else array

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        scale: float,
        window: int | None = None,
        cap: float | None = None,
    ) -> Array:
        """All are [tokens, heads, width], and so is the result. `cap` is a soft cap on scores."""
        self._store(keys.swapaxes(0, 1), values.swapaxes(0, 1))
        count, heads, width = len(queries), keys.shape[1], values.shape[2]
        queries = (queries * scale).reshape(count, heads, -1, queries.shape[2]).swapaxes(0, 1)
        output = self._cache.empty(values, count, heads, queries.shape[2], width)
        for call in self._calls:
            output[call.rows] = self._mix(call, queries[:, call.rows], window, cap).swapaxes(0, 1)
        self._layer += 1
        return output.reshape(count, -1, width)

    def _store(self, keys: Array, values: Array) -> None:
        cache, layer = self._cache, self._layer
        for block, at, first, end in self._writes:
            stop = at + end - first
            for parts, new in (block.keys, keys), (block.values, values):
                if len(parts) == layer:
                    parts.append(new[:, :0])
                if parts[layer].shape[1] < stop:
                    parts[layer] = cache.resized(parts[layer], at, stop + -stop % _PAGE)
                parts[layer][:, at:stop] = new[:, first:end]

    def _mix(self, call: _Call, queries: Array, window: int | None, cap: float | None) -> Array:
        """From and to [heads of keys, queries, heads that share them, width]."""
        cache, layer, library = self._cache, self._layer, self._cache.library
        heads, count, group, width = queries.shape
        length = max(read.stop for read in call.reads)
        scores = None
        for read in call.reads:
            keys = read.block.keys[layer][:, : read.stop - read.start]
            some = queries[:, read.queries].reshape(heads, -1, width)
            part = cache.product(some, keys.swapaxes(1, 2))
            part = part.reshape(heads, -1, group, read.stop - read.start)
            if len(call.reads) == 1:
                scores = part
                break
            if scores is None:
                scores = cache.empty(queries, heads, count, group, length)
                scores[..., int(call.positions.min()) :] = 0
            scores[:, read.queries, :, read.start : read.stop] = part
        assert scores is not None
        if cap:
            scores = cap * library.tanh(scores / cap)
        first, mask = self._mask(call, length, window)
        scores[..., first:] += mask
        scores -= library.amax(scores, axis=-1, keepdims=True)
        library.exp(scores, out=scores)
        mixed = None
        for read in call.reads:
            values = read.block.values[layer][:, : read.stop - read.start]
            weights = scores[:, read.queries, :, read.start : read.stop]
            part = cache.product(weights.reshape(heads, -1, read.stop - read.start), values)
            if mixed is None:
                mixed = cache.empty(part, heads, count, group, part.shape[2])
                mixed[...] = 0
            mixed[:, read.queries] += part.reshape(heads, -1, group, part.shape[2])
        return mixed / scores.sum(axis=-1, keepdims=True)

    def _mask(self, call: _Call, length: int, window: int | None) -> tuple[int, Array]:
        if window not in call.masks:
            reach = window or length
            first = 0 if reach < length else int(call.positions.min())
            behind = call.positions[:, None, None] - np.arange(first, length)
            mask = np.where((behind >= 0) & (behind < reach), 0, -np.inf).astype(np.float32)
            call.masks[window] = first, self._cache.place(mask)
        return call.masks[window]


def _spans(slot: _Slot, end: int) -> list[tuple[_Block, int, int]]:
    """Each block of a sequence's first `end` tokens, with the positions that it holds."""
    starts = [0, *itertools.accumulate(count for _, count in slot.shared)]
    blocks = [*(block for block, _ in slot.shared), slot.own]
    return list(zip(blocks, starts, [*starts[1:], end], strict=True))
