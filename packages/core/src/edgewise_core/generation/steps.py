"""Any engine as the scheduler's step function."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from edgewise_core.cursor import Cursor
from edgewise_core.engine import (
    BATCH_BYTES,
    MOST_SLOTS,
    BatchEngine,
    Facts,
    Logits,
    Segment,
    check_answer,
    check_tokens,
)
from edgewise_core.generation.scheduler import run
from edgewise_core.generation.sequence import Job, Request, Result
from edgewise_core.scoring.plan import Ids, common_length
from edgewise_core.tokenizer import Tokenizer

# Waiting for another prompt to run a prefix costs a pass, which a shorter one does not repay.
_WORTH_A_PASS = 16


class Steps:
    """Feeds each job what the engine lacks of its prompt and its answer so far.

    With several slots, what a prompt has in common with another one is run once.
    """

    def __init__(self, cursor: Cursor, slots: int = 1, *, start: int = 0) -> None:
        """With one slot, the cursor holds the first `start` tokens of the first prompt."""
        self._cursor, self._engine = cursor, cast(BatchEngine, cursor.engine)
        self.slots = slots if cursor.engine.facts.batches else 1
        self._held: dict[Job, int] = {}
        self._prompts: dict[int, Ids] = {}
        """What each slot holds of its last prompt."""
        self._start = start

    def forget(self) -> None:
        """Another call has used the engine, so the running jobs are fed again from their start."""
        self._held, self._prompts, self._start = {}, {}, 0

    def release(self) -> None:
        """Free the memory of the slots."""
        if self._shares:
            for slot in range(self.slots):
                self._engine.share_prefix(slot, slot, 0)
        self.forget()

    def cursor_at(self, job: Job) -> Cursor:
        """One that holds the prompt of a job which has just ended. Its tokens count as ours."""
        if self.slots == 1:
            return self._cursor
        facts = dataclasses.replace(self._engine.facts, rewind=True)
        cursor = Cursor(_Slot(facts, job.slot, self._forward))
        cursor.held += job.prompt
        return cursor

    @property
    def _shares(self) -> bool:
        return self.slots > 1 and bool(self._engine.facts.token_bytes)

    def __call__(self, jobs: list[Job], new: list[Job]) -> Logits:
        rows: dict[Job, Logits] = {}
        while waiting := [job for job in jobs if job not in rows]:
            starts = self._starts(waiting)
            logits = self.run([_segment(job, start) for job, start in starts.items()])
            for job in starts:
                if self._shares and job not in self._held:
                    self._prompts[job.slot] = np.asarray(job.prompt, np.int32)
            if len(starts) == len(jobs):
                break
            rows.update(zip(starts, logits.copy(), strict=True))
        self._held = {job: len(job.prompt) + len(job.tokens) for job in jobs}
        return np.stack([rows[job] for job in jobs]) if rows else logits

    def _starts(self, jobs: list[Job]) -> dict[Job, int]:
        """Where each job goes on. One is left out if another is about to run much of its prompt."""
        starts: dict[Job, int] = {}
        coming: list[Ids] = []
        for job in jobs:
            if job in self._held or not self._shares:
                starts[job], self._start = self._held.get(job, self._start), 0
                continue
            # The last token is always run, for its logits.
            prompt = np.asarray(job.prompt[:-1], np.int32)
            held = ((common_length(prompt, ids), slot) for slot, ids in self._prompts.items())
            length, source = max(held, default=(0, job.slot))
            if all(common_length(prompt, ids) < length + _WORTH_A_PASS for ids in coming):
                self._engine.share_prefix(job.slot, source, length)
                starts[job], self._prompts[job.slot] = length, prompt[:length]
                coming.append(prompt)
        return starts

    def run(self, segments: Sequence[Segment]) -> Logits:
        if self.slots == 1:
            ((_, tokens, start, _),) = segments
            return self._cursor.last_row(tokens, start)[None]
        first, *more = _passes(segments, self._engine.facts.max_call)
        if not more:
            return self._forward(first)
        return np.concatenate([self._forward(some).copy() for some in (first, *more)])

    def _forward(self, segments: list[Segment]) -> Logits:
        self._cursor.held.clear()
        for one in segments:
            check_tokens(self._engine.facts, one.tokens, one.start)
            self._cursor.tokens_run += len(one.tokens)
        logits = self._engine.forward_many(segments)
        return check_answer(self._engine.facts, logits, sum(one.rows for one in segments))


@dataclasses.dataclass
class _Slot:
    """One slot of a `BatchEngine`, as an engine."""

    facts: Facts
    slot: int
    forward_many: Callable[[list[Segment]], Logits]

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        return self.forward_many([Segment(self.slot, tokens, start, rows)])


def _segment(job: Job, start: int) -> Segment:
    answered = start - len(job.prompt)
    tokens = job.tokens[answered:] if answered >= 0 else [*job.prompt[start:], *job.tokens]
    return Segment(job.slot, tokens, start, 1)


def slots_that_fit(facts: Facts, longest: int, shared: int = 0, room: int = BATCH_BYTES) -> int:
    """How many sequences of `longest` tokens, the first `shared` alike, `room` bytes hold."""
    page = facts.page_tokens
    spare = room // (page * facts.token_bytes or 1) - shared // page
    each = max(1, math.ceil(longest / page) - shared // page)
    return max(1, min(spare // each, facts.max_rows)) if facts.batches else 1


def _passes(segments: Sequence[Segment], most: int | None) -> list[list[Segment]]:
    """Calls of at most `most` tokens. New prompts share them with the running jobs."""
    if most is None:
        return [list(segments)]
    passes: list[list[Segment]] = []
    room = 0
    for slot, tokens, start, _ in segments:
        done = 0
        while done < len(tokens):
            if not room:
                passes.append([])
                room = most
            piece = tokens[done : done + room]
            passes[-1].append(Segment(slot, piece, start + done, int(done + room >= len(tokens))))
            done, room = done + len(piece), room - len(piece)
    return passes


def complete(cursor: Cursor, request: Request, tokenizer: Tokenizer, start: int = 0) -> Result:
    """One sequence, as a batch of one. The cursor holds the first `start` tokens of its prompt."""
    (result,) = run(Steps(cursor, start=start), [request], slots=1, tokenizer=tokenizer)
    return result


def complete_many(
    cursor: Cursor, requests: Sequence[Request], tokenizer: Tokenizer | None = None
) -> list[Result]:
    """In input order, and as many at once as the engine and the memory for its cache allow."""
    longest = max((len(one.prompt) + one.max_new_tokens for one in requests), default=1)
    steps = Steps(cursor, min(MOST_SLOTS, slots_that_fit(cursor.engine.facts, longest)))
    try:
        return run(steps, requests, slots=steps.slots, tokenizer=tokenizer)
    finally:
        steps.release()
