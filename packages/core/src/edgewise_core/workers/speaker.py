"""A model that answers from a worker process: the worker's side, and the parent's handle."""

import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from edgewise_core.backend import Backend, Model, Opening
from edgewise_core.errors import ModelError, Notify, UsageError, log
from edgewise_core.generation.generator import Generator
from edgewise_core.generation.speaker import Event, Speaker
from edgewise_core.runtimes import open_model
from edgewise_core.system import machine
from edgewise_core.vision.pictures import Size
from edgewise_core.workers import loaded
from edgewise_core.workers.loaded import Loaded
from edgewise_core.workers.process import Process, WorkerDiedError, by_name

T = TypeVar("T")
# Waking the parent for every token would slow the fastest models.
_REPORT_SECONDS = 0.05

_speaker: Speaker
_running: dict[int, Iterator[Event]] = {}


def speaker_of(model: Model, started: float) -> Speaker:
    """`started` is the time.time() at which loading began."""
    speaker = Speaker(
        engine=model.engine,
        tokenizer=model.tokenizer,
        gallery=model.gallery,
        spell_picture=model.spell_picture,
        repetition_penalty=model.repetition_penalty,
        rehearse=model.device != "cpu",
    )
    speaker.load_seconds = time.time() - started
    return speaker


def _load(backend: Backend, threads: int, started: float) -> Loaded:
    global _speaker
    _speaker = speaker_of(model := loaded.load(backend, threads), started)
    if model.extend and hasattr(backend, "footprint"):
        _speaker.extend, _speaker.extension = _extend, backend.footprint().extension
    return loaded.describe()


def _extend() -> Sequence[str]:
    told = len(loaded.model.notices)
    return loaded.extend().notices[told:]


def _advance(number: int, dropped: Sequence[int], call: Sequence[Any]) -> tuple[list[Event], bool]:
    """The next events of a call, which `call` begins, and whether more may follow."""
    for old in dropped:
        _running.pop(old, None)
    if call:
        _running[number] = call[0](_speaker, *call[1:])
    events: list[Event] = []
    until = time.perf_counter() + _REPORT_SECONDS
    for event in _running[number]:
        events.append(event)
        if not isinstance(event, str) or time.perf_counter() > until:
            return events, True
    return events, False


def _with_model(module: str, function: str, *args: Any) -> Any:
    return by_name(module, function, loaded.model, *args)


def _spellings(sizes: Sequence[Size]) -> dict[Size, str]:
    spell = loaded.model.spell_picture
    return {size: spell(size) for size in sizes if spell}


def _spell_as(spellings: Mapping[Size, str]) -> None:
    _speaker.spell_picture = spellings.__getitem__


class RemoteGenerator(Generator):
    """The worker starts when it is first needed, and ends with `close` or with the object."""

    def __init__(
        self,
        backend: Backend,
        threads: int | None = None,
        notify: Notify = log,
    ) -> None:
        if threads is not None and not 1 <= threads <= 1024:
            raise UsageError(f"threads is {threads}; it must be from 1 to 1024.")
        self.backend = backend
        self._link = _Link(backend, threads or machine.cores(), notify)
        super().__init__(self._link.speak, notify)
        self.close = weakref.finalize(self, self._link.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def loaded(self) -> Loaded:
        with self._turn:
            return self._link.start()

    def unload(self) -> None:
        """Free the model's memory. It is loaded again when it is next needed."""
        with self._turn:
            self._link.stop()

    def call(self, module: str, function: str, *args: Any) -> Any:
        """Run `function(model, *args)` in the worker, which alone imports its module."""
        with self._turn:
            return self._link.call(_with_model, module, function, *args)

    def spell_pictures_as(self, other: "RemoteGenerator", sizes: Sequence[Size]) -> None:
        """For a source model, which takes pictures in as many tiles as the shipped one does."""
        with self._turn:
            self._link.call(_spell_as, other._link.call(_spellings, sizes))


def load(
    path: str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    threads: int | None = None,
    max_length: int | None = None,
    notify: Notify = log,
) -> RemoteGenerator:
    """Load any runtime's model in a worker process, to generate. `settings` is --set."""
    opening = Opening(settings=settings or {}, scoring=False, max_length=max_length, notify=notify)
    generator = RemoteGenerator(open_model(path, opening), threads, notify)
    _ = generator.loaded
    return generator


class _Link:
    def __init__(self, backend: Backend, threads: int, notify: Notify) -> None:
        self._backend, self._threads, self._notify = backend, threads, notify
        self._worker: Process | None = None
        self._loaded: Loaded | None = None
        self._closed = False
        self._numbers = itertools.count()
        self._dropped: list[int] = []

    def start(self) -> Loaded:
        if self._closed:
            raise UsageError("This model is closed. Load it again.")
        if self._loaded is None:
            started, self._worker = time.time(), Process(self._threads)
            try:
                self._loaded = self._call(_load, self._backend, self._threads, started)
            except BaseException:
                self.stop()
                raise
            for message in self._loaded.notices:
                self._notify(message)
        return self._loaded

    def stop(self) -> None:
        worker, self._worker, self._loaded = self._worker, None, None
        if worker is not None:
            worker.close()

    def close(self) -> None:
        self._closed = True
        self.stop()

    def speak(self, *call: Any) -> Iterator[Event]:
        self.start()
        number, worker, more = next(self._numbers), self._worker, True
        try:
            while more:
                if worker is not self._worker:
                    raise ModelError("The model was closed or lost in the middle of this call.")
                dropped, self._dropped = self._dropped, []
                events, more = self._call(_advance, number, dropped, call)
                call = ()
                yield from events
        finally:
            self._dropped.append(number)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        self.start()
        return self._call(function, *args)

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        assert self._worker is not None
        try:
            return self._worker.call(function, *args)
        except WorkerDiedError as death:
            self.stop()
            raise ModelError(
                f"The process that ran the model {death}. A file is damaged, so copy or export it "
                "again; or memory is short."
            ) from None
        except (KeyboardInterrupt, SystemExit):
            self.stop()  # its reply would be taken for that of the next call
            raise
