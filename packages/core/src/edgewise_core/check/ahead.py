"""The source works ahead while the model runs, each on its share of the cores.

Much of either's time goes on one core: imports, loading, and steps of a few rows. Side by side
they keep all cores busy.
"""

import contextlib
import functools
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Later = Callable[[Callable[[], T]], Callable[[], T]]
"""Takes a task, and returns a function that waits for its result."""


def at_once(task: Callable[[], T]) -> Callable[[], T]:
    result = task()
    return lambda: result


class Ahead:
    """Runs tasks in order, on a thread. An executor's thread would hold up the exit at Ctrl-C."""

    def __init__(self, idle: Path) -> None:
        self.idle = idle
        """This file exists while the caller waits, and so has no use for its cores."""
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks, self._futures = queue.SimpleQueue(), list[Future[Any]]()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def later(self, task: Callable[[], T]) -> Callable[[], T]:
        self._futures.append(future := Future[T]())
        self._tasks.put((future, task))
        return functools.partial(self._wait, future)

    def drop_the_rest(self, *, wait: bool = True) -> None:
        """Tasks that have not begun never will."""
        for future in self._futures:
            future.cancel()
        self._tasks.put(None)
        if wait:
            self.idle.touch()
            self._thread.join()

    def _wait(self, future: Future[T]) -> T:
        if future.done():
            return future.result()
        self.idle.touch()
        try:
            return future.result()
        finally:
            with contextlib.suppress(OSError):  # on Windows, while another process looks at it
                self.idle.unlink()

    def _serve(self) -> None:
        for future, task in iter(self._tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except BaseException as error:
                    future.set_exception(error)


@contextlib.contextmanager
def working_ahead() -> Iterator[Ahead]:
    with tempfile.TemporaryDirectory(prefix="edgewise-", ignore_cleanup_errors=True) as folder:
        ahead = Ahead(Path(folder, "idle"))
        try:
            yield ahead
        finally:
            ahead.drop_the_rest(wait=False)
