"""What runs in a worker: one loaded model, and the jobs that can be asked of it."""

import io
import json
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edgewise_core.backend import Backend, Model
from edgewise_core.chat import ChatTemplate
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Facts, Logits
from edgewise_core.errors import ModelError
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.scheduler import schedule
from edgewise_core.generation.sequence import Job, Request, Result
from edgewise_core.generation.steps import Steps
from edgewise_core.logits import check_row, log_normaliser
from edgewise_core.probes import probe_tokens
from edgewise_core.scoring.plan import Ids, Stem, Unit
from edgewise_core.scoring.sketch import SKETCH, sketch, sketched_kl
from edgewise_core.scoring.walk import Walker
from edgewise_core.system import machine
from edgewise_core.vision.gallery import Shown, Slot, encode_shown
from edgewise_core.vision.pictures import Size
from edgewise_core.workers import identity
from edgewise_core.workers.process import allow_cpu
from edgewise_core.workers.thinking import Thinking

ROW = [("token", "<i4"), ("logprob", "<f8"), ("best", "<i4")]
"""What is kept of each scored token: its log-probability, and the token that the model favours."""
# No token takes this many times as long as the model's first call did.
_STUCK = 100


@dataclass(frozen=True, kw_only=True)
class Description:
    """All that the parent needs to know of a loaded model."""

    facts: Facts
    runtime: str
    version: str
    device: str
    settings: Mapping[str, Any]
    notices: Sequence[str]
    processor: str = ""
    hardware: str
    libraries: Sequence[str]
    """The native libraries that the worker has loaded, the runtime's among them."""
    build: str
    """A hash of those, and of our own code."""
    bos_id: int | None
    eos_id: int | None
    stop_ids: Sequence[int]
    prefix_id: int
    """Stands for an empty context, as in lm-eval's hf backend: BOS, or else EOS."""
    prefix_text: str
    chat: ChatTemplate | None

    def behaviour(self) -> list[Any]:
        """What its results depend on, besides its files, the processor and the build."""
        return [self.runtime, self.version, self.device, self.settings, self.facts]


class Text(NamedTuple):
    text: str
    special: bool
    """Whether BOS and the like are added."""
    pictures: tuple[Slot, ...] = ()


@dataclass(frozen=True, slots=True)
class Completion:
    """Asks for the text that follows `tokens`."""

    tokens: Ids
    budget: int
    until: tuple[str, ...]
    sampling: Sampling
    stream: int
    think_end: str | None = None


class Written(NamedTuple):
    """The outcome of a `Completion`."""

    text: str
    unfinished: bool
    """It was cut off while the model was still thinking."""
    rows: np.ndarray
    """As from `score`, for each token that the source wrote. Empty without a source."""


@dataclass(frozen=True, slots=True)
class Reply:
    payload: bytes
    tokens_run: int
    pictures_encoded: int
    notices: Sequence[str]
    hardware: str
    build: str
    worker: tuple[str, int]
    peak_memory: int


_model: Model
_walker: Walker
_description: Description
_patience: float
_first_call: float


def load(backend: Backend, threads: int, patience: float) -> Description:
    global _model, _walker, _description, _patience, _first_call
    code = identity.code_hash(backend)
    _model = backend.load(threads)
    _walker = Walker(_model.engine)
    tokenizer, facts = _model.tokenizer, _model.engine.facts
    started = time.process_time()
    check_row(_walker.cursor.last_row(probe_tokens(facts, 2, seed=0), 0))
    _patience, _first_call = patience * threads, time.process_time() - started
    prefix = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if prefix is None:
        raise ModelError(
            "The tokenizer names neither a BOS nor an EOS token, and a text's first token cannot "
            "be scored without one. Use the model's whole tokenizer, with its config."
        )
    libraries = identity.loaded_libraries()
    _description = Description(
        facts=facts,
        runtime=_model.runtime,
        version=_model.version,
        device=_model.device,
        settings=dict(_model.settings),
        notices=list(_model.notices),
        processor=machine.processor(),
        hardware=machine.instruction_set(),
        libraries=libraries,
        build=code + identity.libraries_hash(libraries),
        bos_id=tokenizer.bos_id,
        eos_id=tokenizer.eos_id,
        stop_ids=sorted(tokenizer.stop_ids),
        prefix_id=prefix,
        prefix_text=tokenizer.decode([prefix], special=True),
        chat=tokenizer.chat,
    )
    return _description


def borrow() -> tuple[Model, Cursor]:
    """For a job of another module, which may leave anything in the engine's cache."""
    _walker.enter(())
    return _model, _walker.cursor


def encode(texts: Sequence[Text]) -> list[Ids]:
    return [np.array(encode_shown(_model.tokenizer, *text), np.int32) for text in texts]


def spell_pictures(sizes: Sequence[Size]) -> list[str]:
    assert _model.spell_picture is not None
    return [_model.spell_picture(size) for size in sizes]


def perform(shown: Sequence[Shown], share: bool, job: Callable[..., bytes], *args: Any) -> Reply:
    """Run `score` or `complete`, with the pictures that its tokens name."""
    cursor, gallery = _walker.cursor, _model.gallery
    if gallery and gallery.show(shown, reuse=share):
        _walker.enter(())
    cursor.tokens_run, encoded = 0, gallery.encoded if gallery else 0
    told = len(_model.notices)
    try:
        payload = job(*args)
    finally:
        allow_cpu(0)
    encoded = gallery.encoded - encoded if gallery else 0
    return Reply(
        payload,
        cursor.tokens_run,
        encoded,
        _model.notices[told:],
        _description.hardware,
        _description.build,
        (platform.node(), os.getpid()),
        machine.peak_memory(),
    )


def score(unit: Unit, as_reference: bool, reference: np.ndarray | None) -> bytes:
    """A ROW for each target: with its `sketch` if `as_reference`, or its `kl` from `reference`."""
    length = sum(map(len, unit.stem)) + len(unit.tokens)
    rows = _rows(_walker.rows(unit), unit.targets, length, as_reference, reference)
    rows["token"] = 0  # the parent has them, and the journal is to hold no task's text
    return _packed(rows)


def _rows(
    logits: Iterable[tuple[Logits, list[int]]],
    targets: Ids,
    length: int,
    as_reference: bool,
    sketches: np.ndarray | None,
) -> np.ndarray:
    extra = [("sketch", SKETCH)] if as_reference else [] if sketches is None else [("kl", "<f4")]
    rows = np.zeros(len(targets), [*ROW, *extra])
    rows["token"] = targets
    _expect(length)
    for row, places in logits:
        normaliser, rows["best"][places] = log_normaliser(row)
        rows["logprob"][places] = row[targets[places]].astype(np.float64) - normaliser
        if as_reference:
            rows["sketch"][places] = sketch(row, normaliser)
        elif sketches is not None:
            # Prompts that are the same for the model may not have been for the source.
            distinct = {sketches[place].tobytes(): sketches[place] for place in places}
            kl = {key: sketched_kl(one, row, normaliser) for key, one in distinct.items()}
            rows["kl"][places] = [kl[sketches[place].tobytes()] for place in places]
        _expect(length)
    return rows


def _expect(tokens: int) -> None:
    """The next row of logits is at most this many tokens away."""
    allow_cpu(_patience + _STUCK * _first_call * tokens)


def complete(
    stem: Stem, asked: Completion, as_reference: bool, reference: np.ndarray | None
) -> bytes:
    """A `Written`. The source sketches each row as it writes; the model writes its own text, and
    is then fed the source's, from the rows in `reference`."""
    prompt, tokenizer = asked.tokens.tolist(), _model.tokenizer
    length = len(prompt) + asked.budget
    draw, rows = asked.sampling.sampler(asked.stream), []

    def sampler(row: Logits) -> int:
        token = draw(row)
        _expect(length)
        if as_reference:
            rows.append(_rows([(row, [0])], np.array([token], np.int32), length, True, None))
        return token

    thinking = Thinking(tokenizer, prompt, asked.think_end)
    # Stop strings end the answer, and not the thinking before it.
    until = () if asked.think_end else asked.until
    request = Request(
        prompt, asked.budget, stop_ids=tokenizer.stop_ids, stop_strings=until, sampler=sampler
    )
    state: Job | Result
    _expect(length)
    if _model.generate is not None:
        _walker.enter(())
        state = Job(request, 0, 0, tokenizer)
        text, tokens_run = _model.generate(prompt, state, asked.sampling)
        _walker.cursor.tokens_run += tokens_run
    else:
        steps = Steps(_walker.cursor, start=_walker.enter(stem))
        for state in schedule(steps, [request], 1, tokenizer, live=True):
            answer = thinking.answer(state.text, state.tokens)
            if answer and answer != _before(asked.until, answer):
                break
        text = state.text
    tokens = state.tokens[:-1] if state.finish_reason == "eos" else state.tokens
    unfinished = thinking.unfinished(text, tokens, state.finish_reason == "length")
    if asked.think_end:
        answer = thinking.answer(text, tokens)
        text = _before(asked.until, text.lstrip() if answer is None else answer)
    if reference is not None and len(reference):
        rows = [_follow(prompt, len(prompt) - 1 if _model.generate is None else 0, reference)]
    packed = _packed(np.concatenate(rows) if rows else np.zeros(0, ROW))
    return json.dumps([text, unfinished]).encode() + b"\n" + packed


def _before(stops: Sequence[str], text: str) -> str:
    for stop in filter(None, stops):
        text = text.partition(stop)[0]
    return text


def _follow(prompt: list[int], held: int, source: np.ndarray) -> np.ndarray:
    """Score the source's tokens after a prompt of which the engine holds the first `held`."""
    tokens = [*prompt, *source["token"][:-1].tolist()]
    blocks = _walker.cursor.feed(tokens[held:], held, len(source))
    logits = ((row, [n]) for n, row in enumerate(row for block in blocks for row in block))
    return _rows(logits, source["token"], len(tokens), False, source["sketch"])


def _packed(rows: np.ndarray) -> bytes:
    payload = io.BytesIO()
    np.save(payload, rows, allow_pickle=False)
    return payload.getvalue()


def read_rows(payload: bytes) -> np.ndarray:
    rows: np.ndarray = np.load(io.BytesIO(payload), allow_pickle=False)
    return rows


def read_written(payload: bytes) -> Written:
    head, _, rows = payload.partition(b"\n")
    text, unfinished = json.loads(head)
    return Written(text, unfinished, read_rows(rows))


def measure_speed() -> dict[str, float]:
    """The same small job for every model and task, so that runs can be set side by side."""
    cursor, facts = _walker.cursor, _model.engine.facts
    _walker.enter(())
    length = min(64, (facts.context_length or 128) // 2)
    tokens = probe_tokens(facts, 2 * length, seed=0)
    started = time.perf_counter()
    cursor.last_row(tokens[:length], 0)
    marks = [time.perf_counter()]
    for position in range(length, length + min(8, length)):
        cursor.last_row(tokens[position : position + 1], position)
        marks.append(time.perf_counter())
    return {
        "prefill_tokens_per_s": length / (marks[0] - started),
        "decode_tokens_per_s": 1 / float(np.median(np.diff(marks))),
        "worker_memory_mb": machine.peak_memory() / 2**20,
    }
