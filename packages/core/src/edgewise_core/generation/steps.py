"""Any engine as the scheduler's step function."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from edgewise_core.cursor import Cursor
from edgewise_core.engine import BatchEngine, Logits, Segment, check_answer
from edgewise_core.generation.scheduler import run
from edgewise_core.generation.sequence import Job, Request, Result
from edgewise_core.tokenizer import Tokenizer


class Steps:
    """Feeds each job what the engine lacks of its prompt and its answer so far."""

    def __init__(self, cursor: Cursor, slots: int = 1, *, start: int = 0) -> None:
        """The cursor holds the first `start` tokens of the first prompt."""
        self._cursor = cursor
        self.slots = slots if cursor.engine.facts.batches else 1
        self._held: dict[Job, int] = {}
        self._start = start

    def forget(self) -> None:
        """Another call has used the engine, so the running jobs are fed again from their start."""
        self._held, self._start = {}, 0

    def __call__(self, jobs: list[Job], new: list[Job]) -> Logits:
        segments = []
        for job in jobs:
            start, self._start = self._held.get(job, self._start), 0
            answered = start - len(job.prompt)
            tokens = job.tokens[answered:] if answered >= 0 else [*job.prompt[start:], *job.tokens]
            segments.append(Segment(job.slot, tokens, start, 1))
        self._held = {job: len(job.prompt) + len(job.tokens) for job in jobs}
        return self.run(segments)

    def run(self, segments: Sequence[Segment]) -> Logits:
        if self.slots == 1:
            ((_, tokens, start, _),) = segments
            return self._cursor.last_row(tokens, start)[None]
        self._cursor.held.clear()
        engine = cast(BatchEngine, self._cursor.engine)

        def forward(some: list[Segment]) -> Logits:
            return check_answer(engine.facts, engine.forward_many(some), sum(s.rows for s in some))

        first, *more = _passes(segments, engine.facts.max_call)
        if not more:
            return forward(first)
        return np.concatenate([forward(some).copy() for some in (first, *more)])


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
