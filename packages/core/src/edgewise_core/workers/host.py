"""What runs in a worker: one loaded model, and the jobs that can be asked of it."""

import io
import json
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edgewise_core.backend import Backend, Model
from edgewise_core.chat import ChatTemplate
from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.sequence import Decoding, generate
from edgewise_core.logits import check_row, log_normaliser
from edgewise_core.probes import probe_tokens
from edgewise_core.scoring.plan import Ids, Stem, Unit
from edgewise_core.scoring.sketch import SKETCH, sketch, sketched_kl
from edgewise_core.scoring.walk import Walker
from edgewise_core.system import machine
from edgewise_core.vision.gallery import Shown, Slot, encode_shown
from edgewise_core.vision.pictures import Size

ROW = [("logprob", "<f8"), ("best", "<i4")]
"""What is kept of each scored token: its log-probability, and the token that the model favours."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """All that the parent needs to know of a loaded model."""

    facts: Facts
    runtime: str
    version: str
    device: str
    settings: Mapping[str, Any]
    notices: Sequence[str]
    hardware: str
    bos_id: int | None
    eos_id: int | None
    stop_ids: Sequence[int]
    prefix_id: int
    """Stands for an empty context, as in lm-eval's hf backend: BOS, or else EOS."""
    prefix_text: str
    chat: ChatTemplate | None

    def behaviour(self) -> list[Any]:
        """What its results depend on, besides its files and the processor."""
        return [self.runtime, self.version, self.device, self.settings, self.facts]


class Text(NamedTuple):
    text: str
    special: bool
    """Whether BOS and the like are added."""
    pictures: tuple[Slot, ...] = ()


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Ids
    budget: int
    until: tuple[str, ...]
    sampling: Sampling
    stream: int


@dataclass(frozen=True, slots=True)
class Reply:
    payload: bytes
    tokens_run: int
    pictures_encoded: int
    notices: Sequence[str]
    hardware: str
    worker: tuple[str, int]
    peak_memory: int


_model: Model
_walker: Walker
_hardware: str


def load(backend: Backend, threads: int) -> Description:
    global _model, _walker, _hardware
    _model = backend.load(threads)
    _walker = Walker(_model.engine)
    _hardware = machine.instruction_set()
    tokenizer, facts = _model.tokenizer, _model.engine.facts
    check_row(_walker.cursor.last_row(probe_tokens(facts, 2, seed=0), 0))
    prefix = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if prefix is None:
        raise ModelError(
            "The tokenizer names neither a BOS nor an EOS token, and a text's first token cannot "
            "be scored without one. Use the model's whole tokenizer, with its config."
        )
    return Description(
        facts=facts,
        runtime=_model.runtime,
        version=_model.version,
        device=_model.device,
        settings=dict(_model.settings),
        notices=list(_model.notices),
        hardware=_hardware,
        bos_id=tokenizer.bos_id,
        eos_id=tokenizer.eos_id,
        stop_ids=sorted(tokenizer.stop_ids),
        prefix_id=prefix,
        prefix_text=tokenizer.decode([prefix], special=True),
        chat=tokenizer.chat,
    )


def encode(texts: Sequence[Text]) -> list[Ids]:
    return [np.array(encode_shown(_model.tokenizer, *text), np.int32) for text in texts]


def spell_pictures(sizes: Sequence[Size]) -> list[str]:
    assert _model.spell_picture is not None
    return [_model.spell_picture(size) for size in sizes]


def perform(shown: Sequence[Shown], share: bool, job: Callable[..., bytes], *args: Any) -> Reply:
    """Run `score` or `continue_prompt`, with the pictures that its tokens name."""
    cursor, gallery = _walker.cursor, _model.gallery
    if gallery and gallery.show(shown, reuse=share):
        _walker.enter(())
    cursor.tokens_run, encoded = 0, gallery.encoded if gallery else 0
    told = len(_model.notices)
    payload = job(*args)
    encoded = gallery.encoded - encoded if gallery else 0
    return Reply(
        payload,
        cursor.tokens_run,
        encoded,
        _model.notices[told:],
        _hardware,
        (platform.node(), os.getpid()),
        machine.peak_memory(),
    )


def score(unit: Unit, as_reference: bool, reference: np.ndarray | None) -> bytes:
    """A ROW for each target: with its `sketch` if `as_reference`, or its `kl` from `reference`."""
    extra = [("sketch", SKETCH)] if as_reference else [] if reference is None else [("kl", "<f4")]
    rows = np.zeros(len(unit.targets), [*ROW, *extra])
    for row, places in _walker.rows(unit):
        normaliser, rows["best"][places] = log_normaliser(row)
        rows["logprob"][places] = row[unit.targets[places]].astype(np.float64) - normaliser
        if as_reference:
            rows["sketch"][places] = sketch(row, normaliser)
        elif reference is not None:
            rows["kl"][places] = sketched_kl(reference[places[0]], row, normaliser)
    payload = io.BytesIO()
    np.save(payload, rows, allow_pickle=False)
    return payload.getvalue()


def continue_prompt(stem: Stem, prompt: Prompt) -> bytes:
    state = Decoding(
        prompt.budget,
        stop_ids=_model.tokenizer.stop_ids,
        stop_strings=prompt.until,
        tokenizer=_model.tokenizer,
        sampler=prompt.sampling.sampler(prompt.stream),
    )
    if _model.generate is not None:
        _walker.enter(())
        text, tokens_run = _model.generate(prompt.tokens.tolist(), state, prompt.sampling)
        _walker.cursor.tokens_run += tokens_run
    else:
        start = _walker.enter(stem)
        list(generate(_walker.cursor, prompt.tokens[start:].tolist(), state, start))
        text = state.text
    return json.dumps(text).encode()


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
