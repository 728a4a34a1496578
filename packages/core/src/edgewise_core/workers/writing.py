"""Writing a task's answers in a worker, one at a time or many at once."""

import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgewise_core.backend import Model
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Logits
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.scheduler import schedule
from edgewise_core.generation.sequence import Job, Request
from edgewise_core.generation.steps import Steps
from edgewise_core.scoring.plan import Ids, Stem
from edgewise_core.scoring.walk import Walker
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.workers.rows import ROW, packed, read_rows, scored_rows
from edgewise_core.workers.thinking import Thinking


@dataclass(frozen=True, slots=True)
class Completion:
    """Asks for the text that follows `tokens`."""

    tokens: Ids
    budget: int
    until: tuple[str, ...]
    sampling: Sampling
    stream: int
    think_end: str | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    """Completions that one worker writes, `slots` at a time."""

    completions: Sequence[Completion]
    sources: Sequence[np.ndarray | None]
    """The rows of what the source wrote for each, which the model is fed after its own text."""
    slots: int = 1
    stem: Stem = ()
    """What a single completion shares with those of other batches."""


class Written(NamedTuple):
    """The outcome of a `Completion`."""

    text: str
    unfinished: bool
    """It was cut off while the model was still thinking."""
    rows: np.ndarray
    """A ROW for each token that the source wrote. Empty without a source."""


def write(
    model: Model, walker: Walker, batch: Batch, as_reference: bool, alive: Callable[[], None]
) -> list[Written]:
    """`alive` is called at each row of logits. The source sketches each as it writes."""
    tokenizer, cursor = model.tokenizer, walker.cursor
    drafts = [
        _Draft(asked, source, tokenizer, as_reference, alive)
        for asked, source in zip(batch.completions, batch.sources, strict=True)
    ]
    alive()
    if model.generate is not None:
        (draft,) = drafts
        walker.enter(())
        state = Job(draft.request, 0, 0, tokenizer)
        text, tokens_run = model.generate(state.prompt, state, draft.asked.sampling)
        cursor.tokens_run += tokens_run
        return [draft.finish(state, text, cursor, held=0)]
    steps = Steps(cursor, batch.slots, start=walker.enter(batch.stem))
    requests = [draft.request for draft in drafts]
    written = [Written("", False, np.zeros(0, ROW))] * len(drafts)
    try:
        for job in schedule(steps, requests, steps.slots, tokenizer, live=True):
            if not isinstance(job, Job):
                continue
            draft = drafts[job.index]
            if not job.finish_reason and draft.has_answered(job):
                job.finish_reason = "stop"
            if job.finish_reason:
                held = len(job.prompt) - 1
                written[job.index] = draft.finish(job, job.text, steps.cursor_at(job), held)
    finally:
        steps.release()
    return written


class _Draft:
    """A completion that is being written."""

    def __init__(
        self,
        asked: Completion,
        source: np.ndarray | None,
        tokenizer: Tokenizer,
        as_reference: bool,
        alive: Callable[[], None],
    ) -> None:
        self.asked, self._source, self._alive = asked, source, alive
        prompt, draw = asked.tokens.tolist(), asked.sampling.sampler(asked.stream)
        self._thinking = Thinking(tokenizer, prompt, asked.think_end)
        self._rows: list[np.ndarray] = []

        def sampler(row: Logits) -> int:
            token = draw(row)
            alive()
            if as_reference:
                target = np.array([token], np.int32)
                self._rows.append(scored_rows([(row, [0])], target, True, None, alive))
            return token

        # Stop strings end the answer, and not the thinking before it.
        until = () if asked.think_end else asked.until
        self.request = Request(
            prompt, asked.budget, stop_ids=tokenizer.stop_ids, stop_strings=until, sampler=sampler
        )

    def has_answered(self, job: Job) -> bool:
        """Whether a stop string has come after the thinking."""
        answer = self._thinking.answer(job.text, job.tokens)
        return answer is not None and answer != self._cut(answer)

    def finish(self, job: Job, text: str, cursor: Cursor, held: int) -> Written:
        """The cursor holds the first `held` tokens of the prompt."""
        tokens = job.tokens[:-1] if job.finish_reason == "eos" else job.tokens
        unfinished = self._thinking.unfinished(text, tokens, job.finish_reason == "length")
        if self.asked.think_end:
            answer = self._thinking.answer(text, tokens)
            text = self._cut(text.lstrip() if answer is None else answer)
        if (source := self._source) is not None and len(source):
            fed = [*job.prompt[held:], *source["token"][:-1].tolist()]
            blocks = cursor.feed(fed, held, len(source))
            logits = ((row, [n]) for n, row in enumerate(row for block in blocks for row in block))
            rows = scored_rows(logits, source["token"], False, source["sketch"], self._alive)
        else:
            rows = np.concatenate(self._rows) if self._rows else np.zeros(0, ROW)
        return Written(text, unfinished, rows)

    def _cut(self, text: str) -> str:
        for stop in filter(None, self.asked.until):
            text = text.partition(stop)[0]
        return text


def pack_written(written: Iterable[Written]) -> bytes:
    return b"".join(json.dumps(one[:2]).encode() + b"\n" + packed(one.rows) for one in written)


def read_written(payload: bytes) -> list[Written]:
    stream = io.BytesIO(payload)
    heads = map(json.loads, iter(stream.readline, b""))
    return [Written(text, unfinished, read_rows(stream)) for text, unfinished in heads]
