"""The parent's handle on a model in workers: here, on Ray or on a board. `host` is their side."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from edgewise_core.backend import Backend
from edgewise_core.errors import EdgewiseError, ModelError, Notify, UsageError
from edgewise_core.scoring.plan import Ids
from edgewise_core.system.files import joined_hash
from edgewise_core.system.memory import SPARE, Crew, Footprint, Room, board_room, in_words
from edgewise_core.workers import host, loaded
from edgewise_core.workers.forks import Forks
from edgewise_core.workers.identity import ModelFiles, code_hash
from edgewise_core.workers.pool import JobError, Pool, Step
from edgewise_core.workers.process import LinkLostError, Process, Worker, default_patience

T = TypeVar("T")


@dataclass
class Totals:
    tokens_run: int = 0
    pictures_encoded: int = 0
    units: int = 0
    resumed_units: int = 0
    batch: int = 0
    """The most answers that were written at once."""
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

    whose = "The model"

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
        self._as_loaded: host.Description | None = None
        self._forks: Forks[host.Description] | None = None
        self._steps: list[Step] = []
        self._load_began: float | None = None
        self._held = self._forks_peak = 0
        self._cluster = self._board = None
        self._patience = default_patience()
        if most := getattr(backend, "most_workers", None):
            if workers and workers > most:
                notify(f"This model's device takes {most} of the {workers} workers.")
            workers = min(workers or most, most)
        self.files = ModelFiles(backend)
        self._asked = workers, threads
        self._measured = hasattr(backend, "footprint")
        self.size: Footprint = (
            backend.footprint()
            if hasattr(backend, "footprint")
            else Footprint(own=backend.memory())
        )
        self.room: Room | None = None
        """None where memory is not ours to plan."""
        if on is not None:
            from edgewise_core.workers.board import Board

            if ray is not None:
                raise UsageError("--on and --ray each say where the model runs. Give one of them.")
            self._board = Board(on, backend, self.files, notify)
            if workers and threads:
                self._crew = Crew(workers, threads)
            else:
                self.room = self.once(board_room)
        elif ray is None:
            self.room = Room.here()
        else:
            from edgewise_core.workers.cluster import Cluster

            self._cluster = Cluster(ray, backend, workers, threads or 1, self._patience)
            self._crew = Crew(self._cluster.workers, threads or 1)
        if self.room:
            self._crew = self.room.crew(self.size, 0, *self._asked)

    @property
    def workers(self) -> int:
        return self._crew.workers

    @property
    def threads(self) -> int:
        return self._crew.threads

    @property
    def local(self) -> bool:
        return not (self._board or self._cluster)

    def need(self, *, idle: bool = False) -> int:
        """The bytes that its workers take for the work that was last fitted, or for none."""
        return self._crew.private(self.size, 0 if idle else self._held) + self.size.mapped

    def can_extend(self) -> bool:
        return bool(self.size.extension) and self.call(loaded.can_extend, [()])[0]

    def fit(self, longest: int, together: int = 0, extend: bool = False) -> None:
        """Plan for requests of up to `longest` tokens, of which `together` could be written at
        once. With `extend`, take `Model.extend` if it fits."""
        size, room = self.size, self.room
        known = self._description  # nothing is loaded only to ask
        held = size.held(longest, together if extend or not known or known.facts.batches else 1)
        if extend:
            size = dataclasses.replace(size, shared=size.shared + size.extension, extension=0)
            # By all memory and one worker, so that the same command takes the same path each day.
            if room and Crew(1, 1).private(size, held) > SPARE * room.total:
                self.notify(
                    f"A second copy of the weights ({in_words(self.size.extension)}) would be "
                    "faster, but does not fit in memory. Going on with one."
                )
                self.fit(longest, together)
                return
        held = max(held, self._held)  # workers do not give memory back
        if room:
            crew = room.crew(size, held, *self._asked)
            if self._measured:
                if self.local:  # a board's arithmetic, and so its need, may be half of ours
                    room.check(size, crew, longest, held, self.whose)
                if longest and (need := crew.private(size, held)) > room.free:
                    self.notify(
                        f"{self.whose} needs about {in_words(need)} of memory, and only "
                        f"{in_words(room.free)} are free. Close other programs, or give a lower "
                        "--max-length."
                    )
            self._regroup(crew)
        self.size, self._held = size, held
        if extend:
            self._extend()

    def _regroup(self, crew: Crew) -> None:
        if crew.forked and self._crew.forked:
            if crew != self._crew:
                self._close_pool()
        elif crew != self._crew:
            self.unload()
        self._crew = crew

    def _extend(self) -> None:
        self._steps.append(step := (loaded.extend,))
        if self._forks and self._forks.before_forks(*step):
            self._close_pool()
        elif self._pool:
            self._pool.add_step(step)
        (now,) = self.call(loaded.extend, [()])
        self._description = dataclasses.replace(self.description, facts=now.facts)
        for message in set(now.notices).difference(self.description.notices):
            self.totals.notices.add(message)
            self.notify(message)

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
            if self._forks is None:
                self.before_start()
                self._load_began = time.perf_counter()
            if self._crew.forked:
                forks = self._forks = self._forks or Forks(self._load, self._patience, self._steps)
                self._pool = Pool(
                    [forks.spawn] * self.workers, lambda _: forks.outcome, self._steps
                )
            else:
                plain = functools.partial(self.spawn, self.threads, self._patience)
                spawn = self._cluster.spawn if self._cluster else plain
                self._pool = Pool([spawn] * self.workers, self._load, self._steps)
        return self._pool

    def _load(self, worker: Worker) -> host.Description:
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
        began, self._load_began = self._load_began, None
        if began is not None:  # the first of this pool
            self.load_seconds += time.perf_counter() - began
        self._description = self._description or description
        self._as_loaded = first = self._as_loaded or self._description
        if first.behaviour() != description.behaviour():
            raise ModelError(
                f"The model loaded as {description.behaviour()} after it had loaded as "
                f"{first.behaviour()}. Install the same runtime on every node, or run "
                "`edgewise cache --clear`."
            )
        return description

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
        if self._forks is not None:
            self._forks_peak = max(self._forks_peak, self._forks.peak_memory() or 0)
            if why := self._forks.obstacle:
                self.notify(f"Each worker loaded its own copy of the weights, since {why}.")
        self._close_pool()
        if self._forks is not None:
            self._forks.close()
            self._forks = None

    def _close_pool(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    @property
    def peak_memory(self) -> int:
        """Of its workers together. Forks are measured when they are unloaded."""
        return self._forks_peak or sum(self.totals.peak_memory.values())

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
            "batch": self.totals.batch,
            "notices": [*model.notices, *sorted(self.totals.notices)],
        }
