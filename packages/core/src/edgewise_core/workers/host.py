"""What runs in a worker: one loaded model, and the jobs that can be asked of it."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edgewise_core.backend import Backend, Model
from edgewise_core.chat import ChatTemplate
from edgewise_core.cursor import Cursor
from edgewise_core.errors import ModelError
from edgewise_core.logits import check_row
from edgewise_core.probes import probe_tokens
from edgewise_core.scoring.plan import Ids, Unit
from edgewise_core.scoring.walk import Walker
from edgewise_core.system import machine
from edgewise_core.tokenizer import bos_text_of, prefix_id
from edgewise_core.vision.gallery import Shown, Slot, encode_shown
from edgewise_core.vision.pictures import Size
from edgewise_core.workers import identity, loaded
from edgewise_core.workers.process import allow_cpu
from edgewise_core.workers.rows import packed, scored_rows
from edgewise_core.workers.writing import Batch, pack_written, write

# No token takes this many times as long as the model's first call did.
_STUCK = 100


@dataclass(frozen=True, kw_only=True)
class Description(loaded.Loaded):
    """All that the parent needs to know of a model that scores."""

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
    _model = loaded.load(backend, threads)
    _walker = Walker(_model.engine)
    tokenizer, facts = _model.tokenizer, _model.engine.facts
    started = time.process_time()
    check_row(_walker.cursor.last_row(probe_tokens(facts, 2, seed=0), 0))
    _patience, _first_call = patience * threads, time.process_time() - started
    if (prefix := prefix_id(tokenizer)) is None:
        raise ModelError(
            "The tokenizer names neither a BOS nor an EOS token, and a text's first token cannot "
            "be scored without one. Use the model's whole tokenizer, with its config."
        )
    libraries = identity.loaded_libraries()
    _description = Description(
        **vars(loaded.describe()),
        processor=machine.processor(),
        hardware=machine.instruction_set(),
        libraries=libraries,
        build=code + identity.libraries_hash(libraries),
        bos_id=tokenizer.bos_id,
        eos_id=tokenizer.eos_id,
        stop_ids=sorted(tokenizer.stop_ids),
        prefix_id=prefix,
        prefix_text=bos_text_of(tokenizer),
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
    alive = _watch(sum(map(len, unit.stem)) + len(unit.tokens))
    rows = scored_rows(_walker.rows(unit), unit.targets, as_reference, reference, alive)
    rows["token"] = 0  # the parent has them, and the journal is to hold no task's text
    return packed(rows)


def complete(batch: Batch, as_reference: bool) -> bytes:
    """A `Written` for each of its completions."""
    alive = _watch(sum(len(one.tokens) + one.budget for one in batch.completions))
    return pack_written(write(_model, _walker, batch, as_reference, alive))


def _watch(tokens: int) -> Callable[[], None]:
    """To call at each row of logits, when the next is at most this many tokens away."""
    return lambda: allow_cpu(_patience + _STUCK * _first_call * tokens)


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
