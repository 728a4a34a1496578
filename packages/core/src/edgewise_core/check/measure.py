"""KL(source || model) on a line-up of texts. Both get the ids of the source's tokenizer."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgewise_core.backend import Backend
from edgewise_core.check import jobs
from edgewise_core.check.ahead import Later, at_once
from edgewise_core.check.builtin import LONG
from edgewise_core.check.lineup import FIRST_LOOK, Entry, Lineup, builtin_lineup, user_lineup
from edgewise_core.check.samples import Encoded, Sample, encode
from edgewise_core.errors import EdgewiseError, ModelError, Notify, silent
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.journal import Journal
from edgewise_core.evaluation.source_pass import describe_source, recall_source
from edgewise_core.evaluation.work import Instance, Outcome, Work
from edgewise_core.results.grades import grade_of
from edgewise_core.results.statistics import collapsed, mean_interval
from edgewise_core.scoring.plan import Query
from edgewise_core.source.backend import SourceBackend
from edgewise_core.system.memory import Room
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.workers.host import Description
from edgewise_core.workers.remote import RemoteModel

REPLY_TOKENS = 96
# A single token of a sound model can reach 12 nats, so a short text counts as this long.
_FEWEST_TOKENS = 8
# A long text is judged in pieces, as it may collapse only near its end.
_PIECE_TOKENS = 64
_NO_LIMIT = 2**31


@dataclass(frozen=True)
class Scored:
    sample: Sample
    encoded: Encoded
    theirs: np.ndarray
    """The source's `host.ROW` for each scored token, with its sketch."""
    ours: np.ndarray
    """The model's, with its KL."""

    @property
    def kl(self) -> NDArray[np.float64]:
        return self.ours["kl"].astype(np.float64)

    def within(self, window: int) -> "Scored":
        encoded = self.encoded.within(window)
        part = slice(len(encoded.scored))
        return Scored(self.sample, encoded, self.theirs[part], self.ours[part])

    def every(self, first: int, step: int) -> "Scored":
        part = slice(first, None, step)
        encoded = Encoded(self.encoded.ids, self.encoded.scored[part])
        return Scored(self.sample, encoded, self.theirs[part], self.ours[part])


@dataclass(frozen=True)
class Measurement:
    samples: Sequence[Scored]
    """With the tokens that count in the mean."""
    whole: Sequence[Scored]
    """Each text once, with every token that was scored."""

    @functools.cached_property
    def sums(self) -> NDArray[np.float64]:
        return np.array([one.kl.sum() for one in self.samples])

    @functools.cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.array([len(one.ours) for one in self.samples])

    @property
    def tokens(self) -> int:
        return int(self.sizes.sum())

    @property
    def kl(self) -> float:
        return float(self.sums.sum()) / self.tokens

    @property
    def interval(self) -> tuple[float, float] | None:
        return mean_interval(self.sums, self.sizes)

    @property
    def collapsed(self) -> list[Sample]:
        """The samples on which the model has next to nothing in common with its source."""
        pieces = [
            (index, piece.sum() / max(len(piece), _FEWEST_TOKENS))
            for index, one in enumerate(self.whole)
            for piece in np.array_split(one.kl, max(1, len(one.ours) // _PIECE_TOKENS))
        ]
        owners, means = map(np.array, zip(*pieces, strict=True))
        return [self.whole[index].sample for index in np.unique(owners[collapsed(means)])]

    @property
    def broken(self) -> bool:
        return grade_of(self.kl) == "broken" or bool(self.collapsed)

    @property
    def harmed(self) -> bool:
        return self.broken or grade_of(self.kl) == "damaged"


def in_worker(
    backend: Backend, threads: int | None, fresh: bool, notify: Notify, on: str | None = None
) -> RemoteModel:
    """One copy, on all cores: a check is too short to repay the loading of a second."""
    return RemoteModel(backend, workers=1, threads=threads, fresh=fresh, on=on, notify=notify)


def fit_together(source: Backend, model: Backend) -> bool:
    return Room.here().holds(source.memory(), model.memory())


def take_turns(source: RemoteModel, model: RemoteModel) -> None:
    source.before_start, model.before_start = model.unload, source.unload


class Source:
    """What the source makes of texts. All of it is kept in the journal, and transformers is loaded
    only for what is not there."""

    def __init__(self, remote: RemoteModel) -> None:
        self.remote = remote
        self.tokenizer: Tokenizer | None = None
        """None for a stand-in on another runtime, whose tokenizer lives in its worker."""
        if isinstance(remote.backend, SourceBackend):
            self.tokenizer = load_tokenizer(remote.backend.path)
        self._written: dict[tuple[int, ...], list[int]] = {}

    @functools.cached_property
    def description(self) -> Description:
        with self._named():
            return describe_source(self.remote) if self.tokenizer else self.remote.description

    @property
    def chats(self) -> bool:
        return (self.tokenizer or self.description).chat is not None

    def encode(self, samples: Sequence[Sample]) -> list[Encoded]:
        if self.tokenizer:
            return [encode(sample, self.tokenizer) for sample in samples]
        return self.remote.call(jobs.encode_samples, [(samples,)])[0]

    def write(self, prompts: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
        """Prompts are answered together, which takes little longer than one."""
        context = self.description.facts.context_length or _NO_LIMIT
        rooms: dict[int, list[tuple[int, ...]]] = {}
        for ids in sorted({*map(tuple, prompts)} - {*self._written}):
            rooms.setdefault(min(budget, context - len(ids)), []).append(ids)
        for room, batch in rooms.items():
            with self._named():
                replies = write(self.remote, list(map(list, batch)), room)
            self._written.update(zip(batch, replies, strict=True))
        return [self._written[tuple(prompt)] for prompt in prompts]

    def score(self, works: Sequence[Work]) -> list[Outcome]:
        _ = self.description
        with self._named():
            return run_works(self.remote, works, as_reference=True, progress=False)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:  # which a caller would take for the measured model's
            raise EdgewiseError(f"The source model cannot be run. {error}") from error


def write(model: RemoteModel, prompts: list[list[int]], budget: int) -> list[list[int]]:
    """`jobs.write`, through the journal."""
    about = model.description
    parts = [model.content_hash, about.behaviour(), about.hardware, about.build, prompts, budget]
    key = hashlib.sha256(json.dumps(parts, default=repr, sort_keys=True).encode()).digest()
    with contextlib.closing(Journal(model.notify)) as journal:
        if model.fresh or (stored := journal.get(key)) is None:
            stored = json.dumps(model.call(jobs.write, [(prompts, budget)])[0]).encode()
            model.files.check_not_overwritten()
            journal.put(key, stored)
    replies: list[list[int]] = json.loads(stored)
    return replies


def work_of(texts: Sequence[tuple[Sample, Encoded]]) -> Work:
    """One query for each text, from its first scored token to its last."""
    return Work(
        "the texts",
        [Instance("loglikelihood", (sample.place,), None) for sample, _ in texts],
        [[]] * len(texts),
        [
            Query(np.array(ids[: scored[-1] + 1], np.int32), scored[-1] + 1 - scored[0])
            for _, (ids, scored) in texts
        ],
        list(range(len(texts))),
    )


def rows_by_text(work: Work, rows: np.ndarray, texts: Sequence[Encoded]) -> list[np.ndarray]:
    """Less the rows between the assistant's turns."""
    pairs = zip(work.offsets(), texts, strict=False)
    return [rows[start + np.array(scored) - scored[0]] for start, (_, scored) in pairs]


class _Expected(NamedTuple):
    """The source's part of some texts."""

    texts: list[tuple[Sample, Encoded]]
    work: Work
    outcome: Outcome


class Trial:
    """One model against its source. No text is run twice."""

    def __init__(
        self, source: Source, model: RemoteModel, lineup: Lineup, later: Later[Any] = at_once
    ) -> None:
        """All of the source's work is handed to `later`."""
        self._source, self._model, self.lineup, self._later = source, model, lineup, later
        self._coming: list[tuple[int, Callable[[], _Expected]]] = []
        self._scored: dict[str, Scored] = {}
        self.prepared = 0

    def prepare(self, rounds: int) -> None:
        """The source's part of the first `rounds`."""
        groups: list[tuple[int, list[Entry]]] = []
        # The long text is apart, so that the others are the same work with it or without; and
        # last, so that the model need not wait for it.
        for long in (False, True):
            for number, entries in list(enumerate(self.lineup.rounds))[self.prepared : rounds]:
                new = [e for e in entries if not e.share[0] and (e.sample.kind == LONG) == long]
                groups += [(number, new)] * bool(new)
        self.prepared = max(self.prepared, rounds)
        waiting = [entry for _, entries in groups for entry in entries if self._waits(entry)]
        for number, entries in groups:
            task = functools.partial(self._expect, entries, waiting)
            self._coming.append((number, self._later(task)))

    def _waits(self, entry: Entry) -> bool:
        return entry.sample.waits and len(entry.encoded.ids) < self.lineup.window

    def _expect(self, entries: Sequence[Entry], waiting: Sequence[Entry]) -> _Expected:
        """All that are `waiting` get their replies together, the first time."""
        written = self._source.write([entry.encoded.ids for entry in waiting], REPLY_TOKENS)
        replies = {one.sample.place: reply for one, reply in zip(waiting, written, strict=True)}
        texts = []
        for sample, (ids, scored), _ in entries:
            reply = replies.get(sample.place, [])
            whole = Encoded(ids + reply, [*scored, *range(len(ids), len(ids) + len(reply))])
            texts.append((sample, whole.within(self.lineup.window)))
        work = work_of(texts)
        return _Expected(texts, work, self._source.score([work])[0])

    def measure(self, rounds: int) -> Measurement:
        """Of the first `rounds`."""
        self.prepare(rounds)
        due = [wait for number, wait in self._coming if number < rounds]
        self._coming = [one for one in self._coming if one[0] >= rounds]
        for texts, work, expected in (wait() for wait in due):
            (outcome,) = run_works(self._model, [work], reference=[expected], progress=False)
            encoded = [one for _, one in texts]
            rows = (rows_by_text(work, side.rows, encoded) for side in (expected, outcome))
            for (sample, one), theirs, ours in zip(texts, *rows, strict=True):
                self._scored[sample.place] = Scored(sample, one, theirs, ours)
        entries = [entry for entries in self.lineup.rounds[:rounds] for entry in entries]
        return Measurement(
            [self._scored[entry.sample.place].every(*entry.share) for entry in entries],
            [self._scored[entry.sample.place] for entry in entries if not entry.share[0]],
        )


def window_of(*contexts: int | None) -> int:
    return min(context or _NO_LIMIT for context in contexts)


def refuse_if_empty(lineup: Lineup, model: Backend) -> None:
    if not lineup.rounds:
        raise ModelError(
            f"No text has a token to score within the {lineup.window} that fit {model.path}. Give "
            "texts of a few words or more, with shorter prompts; or export with a longer context."
        )


class Yardstick:
    """For exporters: a check's first look, with the `long` text or not; or all of `samples`."""

    def __init__(
        self,
        source: Backend,
        samples: Sequence[Sample] | None = None,
        threads: int | None = None,
        *,
        long: bool = False,
    ) -> None:
        self._source = Source(in_worker(source, threads, False, silent))
        self._samples, self._threads, self._long = samples, threads, long

    def measure(self, model: Backend) -> Measurement:
        source, remote = self._source, in_worker(model, self._threads, False, silent)
        with contextlib.closing(remote), contextlib.closing(source.remote):
            if not fit_together(source.remote.backend, model):
                take_turns(source.remote, remote)
            elif not (source.tokenizer and recall_source(source.remote)):
                source.remote.start()
            context = remote.description.facts.context_length
            window = window_of(context, source.description.facts.context_length)
            if self._samples:
                lineup = user_lineup(source.encode, window, self._samples)
            else:
                lineup = builtin_lineup(source.encode, window, chats=source.chats, long=self._long)
                lineup = dataclasses.replace(lineup, rounds=lineup.rounds[:FIRST_LOOK])
            refuse_if_empty(lineup, model)
            return Trial(source, remote, lineup).measure(len(lineup.rounds))
