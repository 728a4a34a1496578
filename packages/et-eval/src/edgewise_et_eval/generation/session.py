"""What runs in the worker that holds the shipped model."""

import time
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch

from edgewise_core.backend import Backend, Model
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Logits
from edgewise_core.errors import UsageError
from edgewise_core.generation.sequence import Decoding, generate
from edgewise_core.logits import check_row
from edgewise_core.system import machine
from edgewise_core.vision.gallery import Slot, encode_shown
from edgewise_et_eval.engine.callee import CalleeEngine
from edgewise_et_eval.generation.values import Answer, Question, Seen, Trace

# A check keeps a row of logits for this many of the prompt's last tokens, and of the answer's.
_PREFILL_ROWS, _ANSWER_ROWS = 64, 256
# Waking the parent for every token would slow the fastest models.
_REPORT_SECONDS = 0.05

_model: Model
_load_seconds: float
_run: "_Run"


def load(backend: Backend, threads: int, started: float) -> list[str]:
    global _model, _load_seconds
    _model = backend.load(threads)
    _load_seconds = time.time() - started
    return list(_model.notices)


def begin(question: Question, traced: bool) -> None:
    global _run
    _run = _Run(_model, question, traced)


def advance() -> tuple[str, Answer | None]:
    """More of the text, and with the last of it the whole answer."""
    until = time.perf_counter() + _REPORT_SECONDS
    for _ in _run.steps:
        if time.perf_counter() > until:
            return _run.state.new_text(), None
    return _run.state.new_text(), _run.answer()


def trace() -> Trace:
    return _run.trace()


class _Run:
    def __init__(self, model: Model, question: Question, traced: bool) -> None:
        global _load_seconds
        self._model, self._question, self._traced = model, question, traced
        self._engine = cast(CalleeEngine, model.engine)
        embedder = self._engine.callee.embedder
        if question.pictures:
            if not (embedder and embedder.encoder):
                raise UsageError(
                    "This model takes text only: it has no image encoder. Drop the picture, or "
                    "export a LLaVA or SmolVLM model."
                )
            started = time.perf_counter()
            embedder.encoder.load()
            _load_seconds += time.perf_counter() - started
        self._started = time.perf_counter()
        self._chat = None if question.raw else model.tokenizer.chat
        self._prompt = self._encode()
        self._rows: list[Logits] = []
        self._marks: list[float] = []
        self.state = Decoding(
            min(question.n_predict, self._room()),
            stop_ids=model.tokenizer.stop_ids,
            tokenizer=model.tokenizer,
            sampler=self._choose,
        )
        self.steps = self._steps()

    def _encode(self) -> list[int]:
        model, question = self._model, self._question
        text, special = question.text, True
        if self._chat:
            text = self._chat.render([{"role": "user", "content": text}])
            # As in transformers: a processor adds a missing BOS, and a plain tokenizer does not.
            bos = self._chat.variables.get("bos_token")
            special = self._engine.facts.pictures and not (bos and text.startswith(bos))
        slots = []
        if model.gallery and model.spell_picture:
            slots = [
                Slot(number, model.spell_picture(picture.size))
                for number, picture in enumerate(question.pictures)
            ]
            model.gallery.show(list(zip(slots, question.pictures, strict=True)), reuse=False)
        return encode_shown(model.tokenizer, text, special, slots)

    def _room(self) -> int:
        """How many tokens can be made. The last is never fed."""
        context, length = self._engine.facts.context_length or 0, len(self._prompt)
        if not length:
            raise UsageError("The prompt has no tokens. Give --prompt some text.")
        if length > context:
            rows = sum(token < 0 for token in self._prompt)
            raise UsageError(
                f"The prompt takes {length} tokens{f', {rows} of them for pictures,' * bool(rows)} "
                f"and the model's context is {context}. Give "
                + ("fewer pictures or --no-image-splitting" if rows else "a shorter prompt")
                + ", or export the model with a longer context."
            )
        return context - length + 1

    def _steps(self) -> Iterator[None]:
        cursor, prompt, state = Cursor(self._engine), self._prompt, self.state
        before = time.perf_counter()
        for number in range(len(self._question.pictures)):
            assert self._model.gallery is not None
            self._model.gallery.embedding(number)
        self._image_seconds = time.perf_counter() - before
        # Logits inside a picture predict nothing, and a file of last logits has only one row.
        after_pictures = next((n for n, token in enumerate(reversed(prompt)) if token < 0), None)
        rows = min(_PREFILL_ROWS, len(prompt) if after_pictures is None else after_pictures + 1)
        self._prefill_rows = rows if self._traced and self._engine.facts.all_rows else 1
        blocks = [block.copy() for block in cursor.feed(prompt, 0, self._prefill_rows)]
        *self._rows, last = np.concatenate(blocks)
        state.push(self._choose(last))
        yield
        for _ in generate(cursor, state.tokens[:], state, len(prompt)):
            yield

    def _choose(self, row: Logits) -> int:
        token = check_row(row)
        if self._traced and len(self._marks) < _ANSWER_ROWS:
            self._rows.append(row.copy())
        self._marks.append(time.perf_counter())
        return token

    def answer(self) -> Answer:
        state, marks = self.state, self._marks
        assert state.finish_reason is not None
        first = marks[0] - self._started
        return Answer(
            text=state.text,
            tokens=state.tokens,
            finish_reason=state.finish_reason,
            prompt_token_count=len(self._prompt),
            image_token_count=sum(token < 0 for token in self._prompt),
            image_seconds=self._image_seconds,
            first_token_seconds=first,
            prefill_tokens_per_s=len(self._prompt) / (first - self._image_seconds),
            decode_tokens_per_s=(len(marks) - 1) / (marks[-1] - marks[0]) if marks[1:] else None,
            seconds=marks[-1] - self._started,
            load_seconds=_load_seconds,
            peak_memory_mb=machine.peak_memory() / 2**20,
        )

    def trace(self) -> Trace:
        callee, answer = self._engine.callee, self.state.tokens[:_ANSWER_ROWS]
        embeddings, seen = None, []
        if embedder := callee.embedder:
            tokens = torch.tensor([self._prompt + answer[:-1]], dtype=callee.inputs[0][1])
            with torch.no_grad():
                embeddings = embedder(tokens)[0].float().cpu().numpy()
            for number, picture in enumerate(self._question.pictures):
                image, pixels = picture.read(), None
                tiles = embedder.preprocessor.tiles(image)
                if embedder.encoder and embedder.encoder.takes_bytes:
                    (image,) = tiles  # with its border, which the source would crop instead
                else:
                    pixels = np.stack([embedder.preprocessor.pixels(tile) for tile in tiles])
                features = embedder.gallery.embedding(number)
                seen.append(Seen(image=image, pixels=pixels, features=features))
        return Trace(
            text=self._question.text,
            chat=self._chat is not None,
            prompt=self._prompt,
            answer=answer,
            seen=seen,
            embeddings=embeddings,
            logits=np.stack(self._rows),
            prefill_rows=self._prefill_rows,
            quantised=callee.quantised,
        )
