"""Running tasks' work on a pool of workers, through the journal."""

import dataclasses
import hashlib
import io
import json
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import edgewise_core
from edgewise_core import machine
from edgewise_core.backend import Backend
from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.evaluation import session
from edgewise_core.evaluation.journal import Journal
from edgewise_core.files import content_hash
from edgewise_core.planning import Ids, Request, group, plan
from edgewise_core.pool import JobError, Pool
from edgewise_core.worker import Process, Worker

if TYPE_CHECKING:
    from edgewise_core.evaluation.work import Work

T = TypeVar("T")


@dataclass
class Outcome:
    rows: np.ndarray
    """A `session.ROW` for each scored token of each request in turn."""
    texts: list[str]


@dataclass
class Totals:
    tokens_run: int = 0
    units: int = 0
    resumed_units: int = 0
    hardware: set[str] = field(default_factory=set)
    peak_memory: dict[tuple[str, int], int] = field(default_factory=dict)


@dataclass(slots=True)
class _Job:
    work: "Work"
    args: tuple[Any, ...]
    owners: list[int]
    places: np.ndarray | int
    """Where its rows go among the task's, or which of the task's texts it makes."""
    tokens: int
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = hashlib.sha256(json.dumps(self.args, default=_plain).encode()).digest()


class Runner:
    """Loads the model when it is first needed, or at `start`. `close` ends the workers."""

    def __init__(
        self,
        backend: Backend,
        *,
        workers: int | None = None,
        threads: int | None = None,
        share: bool = True,
        fresh: bool = False,
        ray: str | None = None,
        notify: Callable[[str], None],
    ) -> None:
        self.backend = backend
        self.share = share
        self.totals = Totals()
        self.load_seconds = 0.0
        self.before_start: Callable[[], None] = lambda: None
        self._fresh = fresh
        self._notify = notify
        self._pool: Pool[session.Description] | None = None
        self._description: session.Description | None = None
        self._cluster = None
        if ray is None:
            self.workers, self.threads = machine.split(backend.memory(), workers, threads)
        else:
            from edgewise_core.evaluation.cluster import Cluster

            self.threads = threads or 1
            self._cluster = Cluster(ray, backend, workers, self.threads)
            self.workers = self._cluster.workers
        self._hash: Future[str] = Future()
        # An executor's thread would hold up the exit after Ctrl-C.
        threading.Thread(target=self._hash_files, daemon=True).start()

    def _hash_files(self) -> None:
        try:
            self._hash.set_result(content_hash(self.backend.files()))
        except Exception as error:
            self._hash.set_exception(error)

    @property
    def content_hash(self) -> str:
        return self._hash.result()

    @property
    def description(self) -> session.Description:
        return self._description or self.start().ready()

    def assume(self, description: session.Description) -> None:
        """Take a stored description, so that the model is loaded only if there is work left."""
        self._description = description

    def start(self) -> Pool[session.Description]:
        if self._pool is None:
            self.before_start()
            started = time.perf_counter()

            def setup(worker: Worker) -> session.Description:
                backend = self._cluster.place(worker) if self._cluster else self.backend
                if self._cluster and worker.call(code_hash, backend) != code_hash(self.backend):
                    raise EdgewiseError(
                        "A Ray node has another version of Edgewise or NumPy. Install the same "
                        "versions on every node."
                    )
                description = worker.call(session.load, backend, self.threads)
                self.load_seconds = self.load_seconds or time.perf_counter() - started
                self._description = first = self._description or description
                if _behaviour(first) != _behaviour(description):
                    raise ModelError(
                        f"The model loaded as {_behaviour(description)} after it had loaded as "
                        f"{_behaviour(first)}. Install the same runtime on every node, or run "
                        "`edgewise cache --clear`."
                    )
                return description

            spawn = self._cluster.spawn if self._cluster else lambda: Process(self.threads)
            self._pool = Pool([spawn] * self.workers, setup)
        return self._pool

    def unload(self) -> None:
        """Free the model's memory. It is loaded again when it is next needed."""
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def close(self) -> None:
        self.unload()
        if self._cluster is not None:
            self._cluster.close()

    def call(self, function: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> list[T]:
        try:
            return [result for _, result in sorted(self.start().map(function, jobs))]
        except JobError as error:
            raise error.cause from None

    def encode(self, texts: Sequence[tuple[str, bool]]) -> list[Ids]:
        batches = [(texts[start : start + 256],) for start in range(0, len(texts), 256)]
        return [ids for batch in self.call(session.encode, batches) for ids in batch]

    def run(
        self,
        works: Sequence["Work"],
        *,
        as_reference: bool = False,
        reference: Mapping[str, Outcome] | None = None,
        progress: bool = True,
    ) -> dict[str, Outcome]:
        jobs = [
            job
            for work in works
            for job in self._jobs(work, as_reference, reference[work.task] if reference else None)
        ]
        outcomes = {w.task: Outcome(np.zeros(0, session.ROW), [""] * len(w.prompts)) for w in works}
        journal = Journal(self._notify)
        try:
            payloads = self._complete(jobs, journal, progress, as_reference)
        finally:
            journal.close()
        for job in jobs:
            outcome, payload = outcomes[job.work.task], payloads[job.digest]
            if isinstance(job.places, int):
                outcome.texts[job.places] = json.loads(payload)
                continue
            rows = np.load(io.BytesIO(payload), allow_pickle=False)
            if not len(outcome.rows):
                outcome.rows = np.zeros(job.work.offsets()[-1], rows.dtype)
            outcome.rows[job.places] = rows
        return outcomes

    def _jobs(self, work: "Work", as_reference: bool, reference: Outcome | None) -> list[_Job]:
        facts, jobs = self.description.facts, []
        spans = list(pairwise(work.offsets()))
        for unit, members in plan(work.requests, facts, share=self.share):
            places = np.concatenate([np.arange(*spans[index]) for index in members])
            sketches = None if reference is None else reference.rows["sketch"][places]
            owners = [work.request_owners[index] for index in members]
            jobs.append(
                _Job(work, (unit, as_reference, sketches), owners, places, len(unit.tokens))
            )
        # Prompts share stems just as requests that score one more token do.
        stand_ins = [Request(np.pad(prompt.tokens, (0, 1)), 1) for prompt in work.prompts]
        for stem, members in group(stand_ins, facts):
            stem = stem if self.share else ()
            for index in members:
                prompt = work.prompts[index]
                tokens = len(prompt.tokens) - sum(map(len, stem)) + prompt.budget
                jobs.append(_Job(work, (stem, prompt), [work.prompt_owners[index]], index, tokens))
        return jobs

    def _complete(
        self, jobs: list[_Job], journal: Journal, progress: bool, as_reference: bool
    ) -> dict[bytes, bytes]:
        from tqdm import tqdm

        distinct = {job.digest: job for job in jobs}
        label = "Source" if as_reference else "Model"
        # Only one thread repeats bit for bit. How many more there are depends on free memory,
        # and must not cost a resumed run its work, nor anyone the source's float32 pass.
        identity = self._identity(single_thread=as_reference or self.threads == 1)

        def key(job: _Job, hardware: str) -> bytes:
            return hashlib.sha256(identity + hardware.encode() + job.digest).digest()

        models = [self.description, *(self._pool.started if self._pool else [])]
        payloads = {
            digest: payload
            for hardware in ([] if self._fresh else sorted({model.hardware for model in models}))
            for digest, job in distinct.items()
            if (payload := journal.get(key(job, hardware))) is not None
        }
        self.totals.units += len(distinct)
        self.totals.resumed_units += len(payloads)
        if payloads:
            self._notify(f"{label}: reusing {len(payloads)} of {len(distinct)} units of work.")
        todo = [job for digest, job in distinct.items() if digest not in payloads]
        if not todo:
            return payloads
        pool = self.start()
        with tqdm(
            desc=label,
            total=sum(job.tokens for job in todo),
            unit="tok",
            unit_scale=True,
            smoothing=0.02,
            leave=False,
            disable=not progress,
            **({} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30, "delay": 30}),
        ) as bar:
            try:
                for index, reply in pool.map(_perform, [job.args for job in todo]):
                    job = todo[index]
                    payloads[job.digest] = reply.payload
                    journal.put(key(job, reply.hardware), reply.payload)
                    self.totals.tokens_run += reply.tokens_run
                    self.totals.hardware.add(reply.hardware)
                    self.totals.peak_memory[reply.worker] = reply.peak_memory
                    bar.update(job.tokens)
            except JobError as error:
                raise _named(todo[error.index], error.cause) from error.cause
            finally:
                bar.close()
                while pool.losses:
                    self._notify(pool.losses.pop(0))
        return payloads

    def summary(self) -> dict[str, Any]:
        """The model, and how it really ran."""
        model = self.description
        sharing = "tree" if model.facts.max_tree else "rollback" if model.facts.rewind else "none"
        return {
            "path": str(self.backend.path),
            "hash": self.content_hash,
            "size_mb": sum(path.stat().st_size for path in self.backend.files()) / 2**20,
            "runtime": model.runtime,
            "version": model.version,
            "device": model.device,
            "settings": model.settings,
            "hardware": sorted(self.totals.hardware | {model.hardware}),
            "workers": self.workers,
            "threads": self.threads,
            "sharing": sharing if self.share else "none",
            "notices": model.notices,
        }

    def _identity(self, *, single_thread: bool) -> bytes:
        """Everything but the processor and the job that a result depends on."""
        parts = [self.content_hash, code_hash(self.backend), single_thread]
        text = json.dumps([*parts, *_behaviour(self.description)], default=_plain, sort_keys=True)
        return hashlib.sha256(text.encode()).digest()


def code_hash(backend: Backend) -> str:
    """A hash of our own code, which changes more often than its version number."""
    files = [edgewise_core.__file__, sys.modules[type(backend).__module__].__file__]
    core, own = (Path(file or "").parent for file in files)
    return content_hash(sorted({*core.rglob("*.py"), *own.glob("*.py")})) + np.__version__


def _behaviour(model: session.Description) -> list[Any]:
    return [model.runtime, model.version, model.device, model.settings, model.facts]


def _perform(*args: Any) -> session.Reply:
    job: Callable[..., session.Reply] = (
        session.continue_prompt if isinstance(args[1], session.Prompt) else session.score
    )
    return job(*args)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return [getattr(value, part.name) for part in dataclasses.fields(value)]


def _named(job: _Job, cause: BaseException) -> EdgewiseError:
    work = job.work
    questions = sorted({work.instances[owner].doc_id or 0 for owner in job.owners})
    together = f"{work.task}, questions {', '.join(map(str, questions))}, which run together"
    kind = type(cause) if isinstance(cause, EdgewiseError) else EdgewiseError
    return kind(f"Stopped at {together if questions[1:] else work.name(job.owners[0])}. {cause}")
