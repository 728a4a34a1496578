"""The parent's handle on a model in workers: here, on Ray or on a board. `host` is their side."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from edgewise_core.backend import Backend
from edgewise_core.errors import EdgewiseError, ModelError, Notify, UsageError
from edgewise_core.scoring.plan import Ids
from edgewise_core.system import machine
from edgewise_core.system.files import joined_hash
from edgewise_core.workers import host
from edgewise_core.workers.identity import ModelFiles, code_hash
from edgewise_core.workers.pool import JobError, Pool
from edgewise_core.workers.process import LinkLostError, Process, Worker, default_patience

T = TypeVar("T")


@dataclass
class Totals:
    tokens_run: int = 0
    pictures_encoded: int = 0
    units: int = 0
    resumed_units: int = 0
    seconds: float = 0.0
    """Spent on jobs, once the model had loaded."""
    notices: set[str] = field(default_factory=set)
    hardware: set[str] = field(default_factory=set)
    peak_memory: dict[tuple[str, int], int] = field(default_factory=dict)

    def add(self, reply: host.Reply) -> None:
        self.tokens_run += reply.tokens_run
        self.pictures_encoded += reply.pictures_encoded
        self.notices.update(reply.notices)
        self.hardware.add(reply.hardware)
        self.peak_memory[reply.worker] = reply.peak_memory


class RemoteModel:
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
        on: str | None = None,
        notify: Notify,
    ) -> None:
        self.backend = backend
        self.share = share
        self.totals = Totals()
        self.load_seconds = 0.0
        self.before_start: Callable[[], None] = lambda: None
        self.fresh = fresh
        self.notify = notify
        self._pool: Pool[host.Description] | None = None
        self._description: host.Description | None = None
        self._cluster = self._board = None
        self._patience = default_patience()
        if most := getattr(backend, "most_workers", None):
            if workers and workers > most:
                notify(f"This model's device takes {most} of the {workers} workers.")
            workers = min(workers or most, most)
        self.files = ModelFiles(backend)
        if on is not None:
            from edgewise_core.workers.board import Board

            if ray is not None:
                raise UsageError("--on and --ray each say where the model runs. Give one of them.")
            self._board = Board(on, backend, self.files, notify)
            if not (workers and threads):
                workers, threads = self.once(machine.split, backend.memory(), workers, threads)
            self.workers, self.threads = workers, threads
        elif ray is None:
            self.workers, self.threads = machine.split(backend.memory(), workers, threads)
        else:
            from edgewise_core.workers.cluster import Cluster

            self.threads = threads or 1
            self._cluster = Cluster(ray, backend, workers, self.threads, self._patience)
            self.workers = self._cluster.workers

    @property
    def content_hash(self) -> str:
        return joined_hash(self.files.digests)

    @property
    def description(self) -> host.Description:
        return self._description or self.start().ready()

    def platforms(self) -> list[tuple[str, str]]:
        """The processors and builds that the model is loaded on."""
        models = self._pool.started if self._pool and self._pool.ready() else [self.description]
        return sorted({(model.hardware, model.build) for model in models})

    def assume(self, description: host.Description) -> None:
        """Take a stored description, so that the model is loaded only if there is work left."""
        self._description = description

    def start(self) -> Pool[host.Description]:
        if self._pool is None:
            self.before_start()
            started, before = time.perf_counter(), self.load_seconds

            def setup(worker: Worker) -> host.Description:
                backend = self.backend
                if self._cluster:
                    backend = self._cluster.place(worker, self.files.digests)
                if self._cluster and worker.call(code_hash, backend) != code_hash(self.backend):
                    raise EdgewiseError(
                        "A Ray node has another version of Edgewise or NumPy. Install the same "
                        "versions on every node."
                    )
                description = worker.call(host.load, backend, self.threads, self._patience)
                if not self._cluster:  # a node's copy is checked as it arrives
                    self.files.check_same()
                if self.load_seconds == before:  # the first of this pool
                    self.load_seconds += time.perf_counter() - started
                self._description = first = self._description or description
                if first.behaviour() != description.behaviour():
                    raise ModelError(
                        f"The model loaded as {description.behaviour()} after it had loaded as "
                        f"{first.behaviour()}. Install the same runtime on every node, or run "
                        "`edgewise cache --clear`."
                    )
                return description

            def plain() -> Worker:
                return self.spawn(self.threads, self._patience)

            spawn = self._cluster.spawn if self._cluster else plain
            self._pool = Pool([spawn] * self.workers, setup)
        return self._pool

    def spawn(self, threads: int, patience: float | None = None) -> Worker:
        """A worker outside the pool, with nothing loaded, here or on the board."""
        return (self._board.spawn if self._board else Process)(threads, patience)

    def once(self, function: Callable[..., T], *args: Any, threads: int = 1) -> T:
        """Call a function in a worker of its own. A lost link gets a second try."""

        def attempt() -> T:
            with contextlib.closing(self.spawn(threads)) as worker:
                return worker.call(function, *args)

        try:
            return attempt()
        except LinkLostError as lost:
            self.notify(f"A worker {lost}. Its work is run again.")
            return attempt()

    def unload(self) -> None:
        """Free the model's memory. It is loaded again when it is next needed."""
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def close(self) -> None:
        self.unload()
        for site in self._cluster, self._board:
            if site is not None:
                site.close()

    def call(self, function: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> list[T]:
        try:
            return [result for _, result in sorted(self.start().map(function, jobs))]
        except JobError as error:
            raise error.cause from None

    def encode(self, texts: Sequence[host.Text]) -> list[Ids]:
        batches = [(texts[start : start + 256],) for start in range(0, len(texts), 256)]
        return [ids for batch in self.call(host.encode, batches) for ids in batch]

    def summary(self) -> dict[str, Any]:
        """The model, and how it really ran."""
        model = self.description
        sharing = "tree" if model.facts.max_tree else "rollback" if model.facts.rewind else "none"
        return {
            "path": str(self.backend.path),
            "hash": self.content_hash,
            "size_mb": self.files.size / 2**20,
            "runtime": model.runtime,
            "version": model.version,
            "device": model.device,
            "settings": model.settings,
            "processor": model.processor,
            "hardware": sorted(self.totals.hardware | {model.hardware}),
            "workers": self.workers,
            "threads": self.threads,
            "sharing": sharing if self.share else "none",
            "notices": [*model.notices, *sorted(self.totals.notices)],
        }
