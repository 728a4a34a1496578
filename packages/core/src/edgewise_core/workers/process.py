"""A child process that runs our functions, because native runtimes crash and print."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import IO, Any, Protocol, TypeVar

from edgewise_core.errors import EdgewiseError, UsageError, reason
from edgewise_core.system.hub import NO_TELEMETRY

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
_LOOKS = 10


class WorkerDiedError(EdgewiseError):
    """The message says how, as a clause: "was killed by ..."."""

    event: int | None = None
    """The same for workers that all died of one thing."""


class LinkLostError(WorkerDiedError):
    """A worker on a board cannot be reached. `code` is the exit code of ssh, if that has ended."""

    def __init__(self, host: str, why: str, code: int | None) -> None:
        super().__init__(f"lost its link to {host} ({why})")
        self.why, self.code = why, code


class Worker(Protocol):
    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run a module-level function in the worker. Raises `WorkerDiedError` if it dies."""
        ...

    def close(self) -> None:
        """End the worker at once. Another thread may be inside `call`."""
        ...


def thread_limits(threads: int) -> dict[str, str]:
    """The environment that holds numerical libraries to this many threads.

    NumPy's BLAS gets one: between its calls, more would spin on the cores that the runtime needs.
    """
    names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"]
    return dict.fromkeys(names, str(threads)) | {"OPENBLAS_NUM_THREADS": "1"}


@contextlib.contextmanager
def native_output(descriptor: int) -> Iterator[list[str]]:
    """Take what native code writes to a file descriptor. The list has its lines after the block."""
    lines: list[str] = []
    with tempfile.TemporaryFile() as log:
        saved = os.dup(descriptor)
        os.dup2(log.fileno(), descriptor)
        try:
            yield lines
        finally:
            ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
            os.dup2(saved, descriptor)
            os.close(saved)
            log.seek(0)
            lines += log.read().decode(errors="replace").splitlines()


def by_name(module: str, function: str, *args: Any) -> Any:
    """To `call` a function whose module is too heavy for the parent to import."""
    return getattr(importlib.import_module(module), function)(*args)


def guarded(function: Callable[..., T], *args: Any) -> T | EdgewiseError:
    """Return a failure instead of raising it, as an error that the parent can unpickle."""
    try:
        return function(*args)
    except EdgewiseError as error:
        return error
    except Exception as error:
        failure = EdgewiseError(f"{type(error).__name__}: {reason(error)}")
        failure.add_note(traceback.format_exc())
        return failure


class Child(Protocol):
    pid: int
    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def kill(self) -> None: ...

    def wait(self) -> int: ...


def _python(threads: int | None, keep: Sequence[int], log: IO[bytes]) -> Child:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({os.getpid()})"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        pass_fds=keep,
        env={
            **os.environ,
            **NO_TELEMETRY,
            **(thread_limits(threads) if threads else {}),
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
    )


class Process:
    """A local worker, for any thread to call. On Linux it dies with us, however we end.

    With `patience`, it is killed after so many seconds of a call in which it does nothing.
    multiprocessing would import the user's script again, and so break any without a main guard.
    """

    def __init__(
        self,
        threads: int | None = None,
        patience: float | None = None,
        *,
        keep: Sequence[int] = (),
        start: Callable[[IO[bytes]], Child] | None = None,
    ) -> None:
        """It inherits the descriptors in `keep`. `start` makes it some other way, from its log."""
        self._calling, self._closing = threading.Lock(), threading.Lock()
        self._patience = patience
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        spawn = functools.partial(start or functools.partial(_python, threads, keep), self._log)
        self._keeper = _Keeper(spawn, self._calling.locked, patience)
        self._keeper.start()
        weakref.finalize(self, self._keeper.dismissed.set).atexit = False
        try:
            self._process = self._keeper.child.result()
        except BaseException:
            self._log.close()
            raise
        self.pid = self._process.pid

    def call(self, function: Callable[..., T], *args: Any) -> T:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None
        assert stdout is not None
        message = pickle.dumps((function, args))
        with self._calling:
            try:
                stdin.write(message)
                stdin.flush()
                result: T = pickle.load(stdout)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                death = WorkerDiedError(self._cause())
                death.event = getattr(self._process, "died_with", None)
                raise death from None
            except BaseException:
                self.close()  # or the next call would get this one's reply
                raise
        if isinstance(result, EdgewiseError):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._keeper.dismissed.set()
        # A pool and the worker's own thread may both be here, and a pipe's close is not atomic.
        with self._closing:
            for file in (self._process.stdin, self._process.stdout, self._log):
                with contextlib.suppress(OSError):
                    file.close()  # type: ignore[union-attr]

    def _cause(self) -> str:
        code = self._process.wait()
        if self._keeper.found_idle:
            cause = f"did nothing for {self._patience:g} seconds (EDGEWISE_PATIENCE sets how long)"
        elif code >= 0 and self._keeper.dismissed.is_set() and sys.platform == "win32":
            cause = "was closed"
        elif code >= 0:
            # Windows has no signals, and reports a crash as a code such as 0xc0000005.
            cause = f"crashed with {code:#x}" if code >= 2**31 else f"exited with code {code}"
        elif -code == signal.SIGPROF:
            cause = "was stuck in one step of the model (EDGEWISE_PATIENCE sets for how long)"
        elif self._keeper.dismissed.is_set():
            cause = "was closed"
        elif -code == signal.SIGKILL:
            cause = "was killed by SIGKILL, which mostly means that memory ran out"
        else:
            cause = f"crashed with {signal.Signals(-code).name}"
        with contextlib.suppress(ValueError):  # closed meanwhile
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
            if lines := self._log.read().decode(errors="replace").strip().splitlines():
                cause += f" (its last output: {lines[-1]!r})"
        return cause


class _Keeper(threading.Thread):
    """Starts the child and outlives it: Linux kills it when the thread that started it ends."""

    def __init__(
        self,
        spawn: Callable[[], Child],
        busy: Callable[[], bool],
        patience: float | None,
    ) -> None:
        super().__init__(daemon=True)
        self.child: Future[Child] = Future()
        self.dismissed = threading.Event()
        self.found_idle = False
        self._spawn, self._busy, self._patience = spawn, busy, patience

    def run(self) -> None:
        try:
            child = self._spawn()
        except Exception as error:
            self.child.set_exception(error)
            return
        self.child.set_result(child)
        # Looks are counted, and not seconds, so that Ctrl-Z or a closed lid is no fault.
        idle, before = 0, None
        while not self.dismissed.wait(self._patience and self._patience / _LOOKS):
            now = _activity(child.pid) if self._busy() else None
            idle, before = idle + 1 if now and now == before else 0, now
            if idle == _LOOKS:
                self.found_idle = True
                break
        child.kill()
        child.wait()


def _activity(pid: int) -> list[Any] | None:
    """Counters of which one moves while a process computes, reads or wakes, or a child does."""
    import psutil

    try:
        family = [top := psutil.Process(pid), *top.children(recursive=True)]
        return [(one.cpu_times(), one.num_ctx_switches().voluntary) for one in family]
    except psutil.Error:
        return None


def allow_cpu(seconds: float) -> None:
    """In a worker: die after computing for this long, unless it is called again; 0 ends that.

    It needs no GIL, and time spent waiting for a busy machine does not count.
    """
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, min(seconds, 1e8))


def default_patience() -> float:
    """The seconds for which a worker that scores may make no progress."""
    text = os.environ.get("EDGEWISE_PATIENCE") or "120"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e8:
            return float(text)
    raise UsageError(f"EDGEWISE_PATIENCE is {text!r}. Give a number of seconds, such as 600.")


def serve(parent: int) -> None:
    """The worker's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(100_000)  # collecting slows the import of large libraries
    if sys.platform == "linux":
        # A thread that watched the parent would not run: the runtimes hold the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, args = pickle.load(requests)
        replies.write(pickle.dumps(guarded(function, *args)))
        replies.flush()
    # Native destructors crash when they run in the interpreter's order.
    os._exit(0)
