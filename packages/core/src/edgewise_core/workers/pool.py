"""Workers that each hold a model, share out jobs, and are replaced when they die."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from edgewise_core.errors import EdgewiseError
from edgewise_core.workers.process import LinkLostError, Worker, WorkerDiedError

S = TypeVar("S")
T = TypeVar("T")
Step = tuple[Callable[..., Any], *tuple[Any, ...]]
# A death while loading may come from outside, so loading is tried this often.
STARTS = 3
_LINKS = 4


def _cure(death: WorkerDiedError) -> str:
    if "SIGILL" in str(death):
        return "The runtime or a library was built for a newer processor. Install another build."
    return (
        "A file is damaged, so copy or export the model again; or memory is short, so use fewer "
        "--workers."
    )


class JobError(EdgewiseError):
    def __init__(self, index: int, cause: BaseException) -> None:
        super().__init__(str(cause))
        self.index = index
        self.cause = cause


@dataclass(slots=True)
class _Job:
    index: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    replies: "queue.SimpleQueue[tuple[int, Any]]"
    in_turn: bool
    deaths: int = 0
    event: int | None = None


class Pool(Generic[S]):
    """Starts one worker from each of `spawners` in the background, and calls `setup` on it.

    Each worker then makes the calls in `steps`, before any job.
    """

    def __init__(
        self,
        spawners: Sequence[Callable[[], Worker]],
        setup: Callable[[Worker], S],
        steps: Sequence[Step] = (),
    ) -> None:
        self.started: list[S] = []
        """What `setup` returned, for each worker so far."""
        self.losses: list[str] = []
        self._setup, self._steps = setup, list(steps)
        self._changed = threading.Condition()
        self._queues: list[deque[_Job]] = [deque() for _ in spawners]
        self._workers: dict[int, Worker] = {}
        self._alive = len(spawners)
        self._failure: BaseException | None = None
        self._closed = False
        for slot, spawn in enumerate(spawners):
            threading.Thread(target=self._serve, args=(slot, spawn), daemon=True).start()

    def ready(self) -> S:
        """Wait for the first worker's set-up."""
        with self._changed:
            self._changed.wait_for(lambda: self.started or self._failure)
            if self._failure is not None:
                raise self._failure
            return self.started[0]

    def map(
        self, function: Callable[..., T], jobs: Sequence[tuple[Any, ...]], in_turn: bool = False
    ) -> Iterator[tuple[int, T]]:
        """Yield (index, result) as jobs finish. Neighbouring jobs mostly go to the same worker;
        or with `in_turn`, a free worker takes the first that is left."""
        replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        with self._changed:
            self.ready()
            for index, args in enumerate(jobs):
                self._queues[0].append(_Job(index, function, args, replies, in_turn))
            self._changed.notify_all()
        try:
            for _ in jobs:
                index, result = replies.get()
                if isinstance(result, BaseException):
                    raise result if index < 0 else JobError(index, result)
                yield index, result
        finally:
            with self._changed:
                for waiting in self._queues:
                    waiting.clear()

    def add_step(self, step: Step) -> None:
        with self._changed:
            self._steps.append(step)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            workers = list(self._workers.values())
        for worker in workers:
            worker.close()

    def _serve(self, slot: int, spawn: Callable[[], Worker]) -> None:
        try:
            failed_starts = 0
            while not self._closed:
                try:
                    with contextlib.closing(worker := spawn()):
                        with self._changed:
                            self._workers[slot] = worker
                        if not self._closed:
                            done = self._start(worker)
                            failed_starts = 0
                            self._work(slot, worker, done)
                except WorkerDiedError as death:
                    if (failed_starts := failed_starts + 1) == STARTS:
                        raise EdgewiseError(
                            f"The worker that was loading the model {death}. {_cure(death)}"
                        ) from None
        except BaseException as error:
            with self._changed:
                self._alive -= 1
                self.losses.append(f"One worker was given up. {error}")
                if not self._alive:
                    self._failure = error
                    for waiting in filter(None, self._queues):
                        waiting[0].replies.put((-1, error))
                self._changed.notify_all()

    def _start(self, worker: Worker) -> int:
        outcome = self._setup(worker)
        done = self._catch_up(worker, 0)
        with self._changed:
            self.started.append(outcome)
            self._changed.notify_all()
        return done

    def _catch_up(self, worker: Worker, done: int) -> int:
        for step in (steps := self._steps[done:]):
            worker.call(*step)
        return done + len(steps)

    def _work(self, slot: int, worker: Worker, done: int) -> None:
        """Run jobs until the pool closes or the worker dies."""
        while not self._closed:
            if (job := self._take(slot, done)) is None:
                done = self._catch_up(worker, done)
                continue
            try:
                job.replies.put((job.index, worker.call(job.function, *job.args)))
            except WorkerDiedError as death:
                job.deaths += death.event is None or death.event != job.event
                job.event = death.event
                # A link is seldom lost by a unit's fault, but a unit can bring a small board down.
                if job.deaths > (_LINKS if isinstance(death, LinkLostError) else 1):
                    times = "twice; the second" if job.deaths == 2 else "often; the last"
                    message = f"It killed a worker {times} {death}."
                    job.replies.put((job.index, EdgewiseError(message)))
                else:
                    with self._changed:
                        self.losses.append(f"A worker {death}. Its work was run again.")
                        self._queues[slot].appendleft(job)
                        self._changed.notify_all()
                return
            except Exception as error:
                job.replies.put((job.index, error))

    def _take(self, slot: int, done: int) -> _Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._steps[done:] or any(self._queues))
            if self._closed or self._steps[done:]:
                return None
            own = self._queues[slot]
            if not own:
                longest = max(self._queues, key=len)
                if longest[0].in_turn:
                    return longest.popleft()
                # Take the far half: neighbours share cached prefixes.
                own.extendleft([longest.pop() for _ in range((len(longest) + 1) // 2)])
            return own.popleft()
