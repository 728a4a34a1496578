"""KL(source || model) on a line-up of texts. Both get the ids of the source's tokenizer."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgewise_core.backend import Backend
from edgewise_core.check import jobs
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
from edgewise_core.system import machine
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.workers.host import Description
from edgewise_core.workers.remote import RemoteModel

REPLY_TOKENS = 96
# A single token of a sound model can reach 12 nats, so a short text counts as this long.
_FEWEST_TOKENS = 8
# A long text is judged in pieces, as it may collapse only near its end.
_PIECE_TOKENS = 64
_BATCH_TOKENS = 4096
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


def in_worker(
    backend: Backend, threads: int | None, fresh: bool, notify: Notify, on: str | None = None
) -> RemoteModel:
    """One copy, on all cores: a check is too short to repay the loading of a second."""
    return RemoteModel(backend, workers=1, threads=threads, fresh=fresh, on=on, notify=notify)


def start_source(source: RemoteModel, model: RemoteModel, *, elsewhere: bool = False) -> bool:
    """Load it in the background, if it may be needed and both fit in memory; and say if they do.
    Otherwise each makes way for the other."""
    needed = source.backend.memory() + model.backend.memory()
    together = elsewhere or needed < 0.8 * machine.free_memory()
    if not together:
        source.before_start, model.before_start = model.unload, source.unload
    if together and not (isinstance(source.backend, SourceBackend) and recall_source(source)):
        source.start()
    return together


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
        """Prompts of like length are answered together, which takes little longer than one."""
        about = self.description
        left = sorted({*map(tuple, prompts)} - {*self._written}, key=lambda ids: (-len(ids), ids))
        while left:
            count = max(1, _BATCH_TOKENS // (len(left[0]) + budget))
            batch, left = left[:count], left[count:]
            room = min(budget, (about.facts.context_length or _NO_LIMIT) - len(batch[0]))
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


class Trial:
    """One model against its source. No text is run twice."""

    def __init__(self, source: Source, model: RemoteModel, lineup: Lineup) -> None:
        self._source, self._model, self.lineup = source, model, lineup
        self._expected: list[tuple[list[tuple[Sample, Encoded]], Work, Outcome, int]] = []
        self._scored: dict[str, Scored] = {}
        self._prepared = 0

    def prepare(self, rounds: int) -> None:
        """The source's part of the first `rounds`."""
        groups: list[tuple[int, list[Entry]]] = []
        for number, entries in list(enumerate(self.lineup.rounds))[self._prepared : rounds]:
            # The long text is apart, so that the others are the same work with it or without.
            for long in (False, True):
                new = [e for e in entries if not e.share[0] and (e.sample.kind == LONG) == long]
                groups += [(number, new)] * bool(new)
        self._prepared = max(self._prepared, rounds)
        window = self.lineup.window
        waiting = [
            entry
            for _, entries in groups
            for entry in entries
            if entry.sample.waits and len(entry.encoded.ids) < window
        ]
        written = self._source.write([entry.encoded.ids for entry in waiting], REPLY_TOKENS)
        replies = {one.sample.place: reply for one, reply in zip(waiting, written, strict=True)}

        def text(entry: Entry) -> tuple[Sample, Encoded]:
            (ids, scored), reply = entry.encoded, replies.get(entry.sample.place, [])
            whole = Encoded(ids + reply, [*scored, *range(len(ids), len(ids) + len(reply))])
            return entry.sample, whole.within(window)

        texts = [list(map(text, entries)) for _, entries in groups]
        works = list(map(work_of, texts))
        numbers = [number for number, _ in groups]
        self._expected += zip(texts, works, self._source.score(works), numbers, strict=True)

    def measure(self, rounds: int) -> Measurement:
        """Of the first `rounds`."""
        self.prepare(rounds)
        while self._expected and self._expected[0][-1] < rounds:
            texts, work, expected, _ = self._expected.pop(0)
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
    """For exporters: a check's first look, without the long text, or all of `samples`."""

    def __init__(
        self, source: Backend, samples: Sequence[Sample] | None = None, threads: int | None = None
    ) -> None:
        self._source = Source(in_worker(source, threads, False, silent))
        self._samples, self._threads = samples, threads

    def measure(self, model: Backend) -> Measurement:
        source, remote = self._source, in_worker(model, self._threads, False, silent)
        with contextlib.closing(remote), contextlib.closing(source.remote):
            start_source(source.remote, remote)
            context = remote.description.facts.context_length
            window = window_of(context, source.description.facts.context_length)
            if self._samples:
                lineup = user_lineup(source.encode, window, self._samples)
            else:
                lineup = builtin_lineup(source.encode, window, chats=source.chats, long=False)
                lineup = dataclasses.replace(lineup, rounds=lineup.rounds[:FIRST_LOOK])
            refuse_if_empty(lineup, model)
            return Trial(source, remote, lineup).measure(len(lineup.rounds))
