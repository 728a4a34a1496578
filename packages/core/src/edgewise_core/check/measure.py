"""KL(source || model) on a few samples. The two models are never in memory together."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgewise_core.backend import Backend
from edgewise_core.check.builtin import builtin_samples
from edgewise_core.check.samples import Encoded, Sample, encode
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Engine, Logits
from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.logits import log_normaliser
from edgewise_core.scoring.sketch import SKETCH, sketch, sketched_kl
from edgewise_core.system import machine
from edgewise_core.workers.process import Process, WorkerDiedError

T = TypeVar("T")
BROKEN_KL = 1.0
COLLAPSED_KL = 3.0
# A single token of a sound model can reach 12 nats.
_COLLAPSED_TOKENS = 8
_Expected = list[tuple[Sample, Encoded, np.ndarray]]


@dataclass(frozen=True)
class Measurement:
    samples: Sequence[tuple[Sample, NDArray[np.float64]]]
    """Each sample that fitted the context, with the KL at each of its scored tokens."""

    @property
    def tokens(self) -> int:
        return sum(len(kl) for _, kl in self.samples)

    @property
    def kl(self) -> float:
        return sum(float(kl.sum()) for _, kl in self.samples) / self.tokens

    @property
    def collapsed(self) -> list[Sample]:
        """The samples on which the model has next to nothing in common with its source."""
        return [
            sample
            for sample, kl in self.samples
            if kl.sum() >= COLLAPSED_KL * max(len(kl), _COLLAPSED_TOKENS)
        ]

    @property
    def broken(self) -> bool:
        return not self.kl < BROKEN_KL or bool(self.collapsed)


class Yardstick:
    """Runs the source once, on the built-in samples by default, however many models it measures.
    Both get the ids of the source's tokenizer."""

    def __init__(
        self, source: Backend, samples: Sequence[Sample] | None = None, threads: int | None = None
    ) -> None:
        self._source, self._samples = source, samples
        self._threads = threads or machine.cores()

    def measure(self, model: Backend) -> Measurement:
        measurement = self._in_worker(_compare, model, self._expected)
        if not measurement.samples:
            raise ModelError(f"No sample fits the context of {model.path}. Give shorter ones.")
        return measurement

    @functools.cached_property
    def _expected(self) -> _Expected:
        try:
            return self._in_worker(_expect, self._source, self._samples)
        except ModelError as error:  # which a caller would take for the measured model's
            raise EdgewiseError(f"The source model cannot be run. {error}") from error

    def _in_worker(self, job: Callable[[Backend, int, Any], T], backend: Backend, work: Any) -> T:
        with contextlib.closing(Process(self._threads)) as worker:
            try:
                return worker.call(job, backend, self._threads, work)
            except WorkerDiedError as death:
                raise EdgewiseError(f"The worker that ran {backend.path} {death}.") from None


def _expect(source: Backend, threads: int, samples: Sequence[Sample] | None) -> _Expected:
    model = source.load(threads)
    expected = []
    for sample in samples or builtin_samples(chats=model.tokenizer.chat is not None):
        encoded = encode(sample, model.tokenizer)
        sketches = [sketch(row, log_normaliser(row)[0]) for row in _rows(model.engine, encoded)]
        kept = Encoded(encoded.ids, encoded.scored[: len(sketches)])
        expected.append((sample, kept, np.array(sketches, SKETCH)))
    return expected


def _compare(backend: Backend, threads: int, expected: _Expected) -> Measurement:
    engine = backend.load(threads).engine
    samples = []
    for sample, encoded, sketches in expected:
        rows = enumerate(_rows(engine, encoded))
        if kl := [sketched_kl(sketches[n], row, log_normaliser(row)[0]) for n, row in rows]:
            samples.append((sample, np.array(kl)))
    return Measurement(samples)


def _rows(engine: Engine, encoded: Encoded) -> Iterator[Logits]:
    """The logits that predict each scored token, as far as the context goes."""
    limit = engine.facts.context_length or len(encoded.ids)
    if scored := [place for place in encoded.scored if place < limit]:
        wanted = set(scored)
        blocks = Cursor(engine).feed(encoded.ids[: scored[-1]], 0, scored[-1] - scored[0] + 1)
        rows = (row for block in blocks for row in block)
        yield from (row for place, row in enumerate(rows, scored[0]) if place in wanted)
