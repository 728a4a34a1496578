"""Answering prompts, in the process that holds the model."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from edgewise_core.chat import adds_bos
from edgewise_core.cursor import Cursor
from edgewise_core.engine import BATCH_BYTES, Engine, Logits, Segment, check_tokens
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.generation.answer import Answer, Options
from edgewise_core.generation.prompts import Prompt
from edgewise_core.generation.sampling import Streams, penalised
from edgewise_core.generation.scheduler import schedule, stream
from edgewise_core.generation.sequence import Job, Request, Result
from edgewise_core.generation.steps import Steps, slots_that_fit
from edgewise_core.system.machine import free_memory, peak_memory
from edgewise_core.tokenizer import Tokenizer, spelled_bos
from edgewise_core.vision.gallery import Gallery, Shown, Slot, encode_shown
from edgewise_core.vision.pictures import Size


class Notice(NamedTuple):
    message: str


Event = str | Notice | Answer | None
"""A piece of text, a notice, a finished answer, or None once all prompts have been checked."""


class KeptRows(NamedTuple):
    """Keep the logits of this many of the prompt's last tokens, and of the answer's first."""

    prompt: int
    answer: int


@dataclass(frozen=True)
class _Asked:
    request: Request
    shown: Sequence[Shown]
    cut: bool
    """The context has less room than was asked for."""


@dataclass(kw_only=True)
class Speaker:
    """Its iterators may take turns: one that was interrupted feeds its sequences again."""

    engine: Engine
    tokenizer: Tokenizer
    gallery: Gallery | None = None
    spell_picture: Callable[[Size], str] | None = None
    repetition_penalty: float = 1.0
    rehearse: bool = False
    """A GPU compiles kernels for each new shape, which must not fall inside a reported time."""
    load_seconds: float = 0.0
    extend: Callable[[], Sequence[str]] | None = None
    """Calls `Model.extend`, which may let the engine run batches, and returns its notices."""
    extension: int = 0
    """The memory that it takes."""

    def __post_init__(self) -> None:
        self._cursor = Cursor(self.engine)
        self._user: Steps | None = None
        self._lent = False
        # Runtimes prepare their kernels at the first prefill and at the first single step.
        self._cursor.last_row([0, 0], 0)
        self._cursor.last_row([0], 2)

    def lend_engine(self) -> Engine:
        """Its borrower may change the cache at any time, so chats no longer rely on it."""
        self._lent, self._user = True, None
        return self.engine

    def one(
        self, prompt: Prompt, options: Options, keep: bool = False, trace: KeptRows | None = None
    ) -> Iterator[Event]:
        """With `keep`, what the cache holds of the prompt is not run again."""
        asked, cursor = self._ask(prompt, options, Streams()), self._cursor
        ids = asked.request.prompt
        stale = self.gallery and self.gallery.show(asked.shown, reuse=keep)
        start = (
            len(commonprefix([cursor.held, ids[:-1]])) if keep and not (stale or self._lent) else 0
        )
        facts = self.engine.facts
        if not (facts.cached and (facts.rewind or start == len(cursor.held))):
            start = 0
        if self.rehearse and (facts.rewind or not start):
            cursor.last_row(ids[start:], start)
        steps = _Traced(cursor, trace) if trace else Steps(cursor, start=start)
        self._user = steps
        # Engines return logits on the host, so the device is idle at each reading of the clock.
        started = time.perf_counter()
        for slot, _ in asked.shown:
            assert self.gallery is not None
            self.gallery.embedding(slot.number)
        image_seconds = time.perf_counter() - started if asked.shown else 0.0
        first = None
        for one in schedule(
            self._turn(steps, [asked]), [asked.request], 1, self.tokenizer, live=True
        ):
            seconds = time.perf_counter() - started
            if isinstance(one, Job):
                first = first or seconds
                yield one.new_text()
                continue
            yield from self._finish(
                asked,
                one,
                cached_token_count=start,
                image_seconds=image_seconds,
                first_token_seconds=first,
                seconds=seconds,
                logits=np.stack(steps.rows) if isinstance(steps, _Traced) else None,
            )

    def many(self, prompts: Mapping[str, Prompt], options: Options, slots: int) -> Iterator[Event]:
        """Answers in input order. The keys name the prompts in messages."""
        asked, streams = [], Streams()
        for name, prompt in prompts.items():
            try:
                asked.append(self._ask(prompt, options, streams))
            except EdgewiseError as error:
                raise type(error)(f"{name}: {error}") from error
        yield None
        requests = [one.request for one in asked]
        slots = 1 if any(one.shown for one in asked) else min(slots, len(requests))
        if slots > 1 and self.extend and self.extension + BATCH_BYTES < free_memory():
            extend, self.extend, self._user = self.extend, None, None
            self._cursor.held.clear()
            yield from map(Notice, extend())
        if slots > 1 and not self.rehearse:  # a GPU's cache is in its own memory
            longest = max(len(one.prompt) + one.max_new_tokens for one in requests)
            slots = min(slots, slots_that_fit(self.engine.facts, longest, room=free_memory() // 2))
        steps = Steps(self._cursor, max(1, slots))
        step = self._turn(steps, asked)
        for result in stream(
            step, requests, slots=steps.slots, tokenizer=self.tokenizer, ordered=True
        ):
            yield from self._finish(asked[result.index], result)
        if self._user is steps:
            steps.release()

    def _turn(self, steps: Steps, asked: Sequence[_Asked]) -> Callable[..., Logits]:
        def step(jobs: list[Job], new: list[Job]) -> Logits:
            interrupted, self._user = self._user is not steps, steps
            if interrupted:
                steps.forget()
            if self.gallery and (new or interrupted):
                self.gallery.show(asked[jobs[0].index].shown)
            return steps(jobs, new)

        return step

    def _finish(self, asked: _Asked, result: Result, **figures: Any) -> Iterator[Event]:
        if asked.cut and result.finish_reason == "length":
            context, room = self.engine.facts.context_length, len(result.tokens)
            yield Notice(f"The context of {context} had room for only {room} new tokens.")
        yield Answer(
            text=result.text,
            tokens=result.tokens,
            finish_reason=result.finish_reason,
            prompt_tokens=asked.request.prompt,
            load_seconds=self.load_seconds,
            peak_memory_mb=peak_memory() / 2**20,
            **figures,
        )

    def _ask(self, prompt: Prompt, options: Options, streams: Streams) -> _Asked:
        shown = self._show(prompt)
        tokenizer = self.tokenizer
        chat = None
        if not options.raw:
            if tokenizer.chat is None:
                raise UsageError(
                    "The model has no chat template. Use --raw to continue the text as it is."
                )
            chat = tokenizer.chat.given(options.chat_template_args)
        text = prompt.text(chat, options.system)
        special = adds_bos(text, spelled_bos(tokenizer), chat)
        ids = encode_shown(tokenizer, text, special, [slot for slot, _ in shown])
        budget = options.n_predict if prompt.n_predict is None else prompt.n_predict
        room = self._room(ids)
        check_tokens(self.engine.facts, ids)
        penalty = options.repetition_penalty or self.repetition_penalty
        request = Request(
            ids,
            min(budget, room or budget),
            stop_ids=() if options.ignore_eos else tokenizer.stop_ids,
            stop_strings=options.stop,
            sampler=penalised(options.sampling.sampler(streams.next(ids)), penalty, ids),
        )
        return _Asked(request, shown, request.max_new_tokens < budget)

    def _show(self, prompt: Prompt) -> list[Shown]:
        if not prompt.images:
            return []
        if not (self.gallery and self.spell_picture):
            raise UsageError(
                "This model takes text only: it has no image encoder. Drop the picture, or "
                "export a LLaVA or SmolVLM model with et-export."
            )
        return [(Slot(n, self.spell_picture(one.size)), one) for n, one in enumerate(prompt.images)]

    def _room(self, ids: Sequence[int]) -> int | None:
        """How many tokens can be made. The last is never fed."""
        context = self.engine.facts.context_length
        if not ids:
            raise UsageError("The prompt has no tokens. Give some text to continue.")
        if context and len(ids) > context:
            rows = sum(token < 0 for token in ids)
            raise UsageError(
                f"The prompt has {len(ids)} tokens{f', {rows} of them for pictures,' * bool(rows)} "
                f"and does not fit the model's context of {context}. Give "
                + ("fewer pictures or --no-image-splitting" if rows else "a shorter prompt")
                + ", or export the model with a longer context."
            )
        return context and context - len(ids) + 1


class _Traced(Steps):
    def __init__(self, cursor: Cursor, trace: KeptRows) -> None:
        super().__init__(cursor)
        self.rows: list[Logits] = []
        self._trace, self._steps = trace, 0

    def run(self, segments: Sequence[Segment]) -> Logits:
        ((_, tokens, start, _),) = segments
        count = 1
        if not self._steps and self._cursor.engine.facts.all_rows:
            # Logits inside a picture predict nothing.
            last_picture = max((n for n, token in enumerate(tokens) if token < 0), default=0)
            count = min(self._trace.prompt, len(tokens) - last_picture)
        logits = np.concatenate([rows.copy() for rows in self._cursor.feed(tokens, start, count)])
        self._steps += 1
        if self._steps <= self._trace.answer:
            self.rows += list(logits)
        return logits[-1:]
