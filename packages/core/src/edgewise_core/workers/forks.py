"""Workers that share one copy of a model: a process loads it, and they are its forks. Linux only.

That process does nothing else, so a worker that crashes takes no other with it, and is replaced
without a second load.
"""

import contextlib
import gc
import os
import signal
import socket
import stat
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from edgewise_core.errors import EdgewiseError
from edgewise_core.workers.pool import STARTS, Step
from edgewise_core.workers.process import Process, Worker, WorkerDiedError, serve

S = TypeVar("S")
_WRITING = os.O_WRONLY | os.O_RDWR


class Forks(Generic[S]):
    """Makes loaded workers. Where a fork would not be safe, each loads for itself."""

    def __init__(self, load: Callable[[Worker], S], patience: float, steps: Sequence[Step]) -> None:
        """`steps` are the calls that follow `load`. The caller may add to them."""
        self.outcome: S
        """What `load` last returned."""
        self.obstacle: str | None = None
        self._load, self._patience, self._steps = load, patience, steps
        self._turn = threading.Lock()
        self._template: _Template | None = None
        self._loaders: list[Process] = []
        self._failures: list[EdgewiseError] = []
        self._closed = False

    def spawn(self) -> Worker:
        with self._turn:
            if self._template is None and not self.obstacle:
                template = self._start()
                self.obstacle = template.call(_obstacle)
                if self.obstacle:
                    return template
                self._template = template
            if self._template is not None and not self.obstacle:
                try:
                    return Process(patience=self._patience, start=self._template.fork)
                except WorkerDiedError:
                    self._template = None
                    raise
                except EdgewiseError as refusal:
                    self.obstacle = f"the system refuses a fork ({refusal})"
                    if not (template := self._template).children:
                        self._template = None
                        return template
        self._loaded(worker := Process(1, self._patience))
        return worker

    def before_forks(self, function: Callable[..., Any], *args: Any) -> bool:
        """Call it in the process that is forked, if there is one. Later forks share its work."""
        with self._turn:
            if self._template is None:
                return False
            with contextlib.suppress(WorkerDiedError):  # `spawn` starts another
                self._template.call(function, *args)
            return True

    def peak_memory(self) -> int | None:
        """Of all of them together, with each shared page counted once."""
        if (template := self._template) is None:
            return None
        try:
            first, *forks = map(_sizes, [template.pid, *template.children])
            passing = sum(one["VmHWM"] - one["VmRSS"] for one in forks)
            return max(first["VmHWM"], passing + sum(one["Pss"] for one in [first, *forks]))
        except (OSError, KeyError):  # one has ended
            return None

    def close(self) -> None:
        self._closed = True
        for process in self._loaders:
            process.close()

    def _start(self) -> "_Template":
        # Every worker that waited would otherwise wait for the same failure again.
        failures = self._failures
        if failures and (len(failures) == STARTS or not isinstance(failures[-1], WorkerDiedError)):
            raise failures[-1]
        try:
            self._loaded(template := _Template(self._patience))
        except EdgewiseError as error:
            failures.append(error)
            raise
        failures.clear()
        return template

    def _loaded(self, process: Process) -> None:
        self._loaders.append(process)
        try:
            if self._closed:
                raise WorkerDiedError("was closed")
            self.outcome = self._load(process)
            for step in self._steps:
                process.call(*step)
        except BaseException:
            process.close()
            raise


class _Template(Process):
    def __init__(self, patience: float) -> None:
        self.children: set[int] = set()
        self._post, theirs = socket.socketpair()
        with theirs:
            self._their_post = theirs.fileno()
            super().__init__(1, patience, keep=[self._their_post])

    def fork(self, log: IO[bytes]) -> "_Child":
        (its_input, requests), (replies, its_output) = os.pipe(), os.pipe()
        stdin, stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        try:
            with contextlib.suppress(OSError):  # the call says how it died
                socket.send_fds(self._post, [b"!"], [its_input, its_output, log.fileno()])
            pid = self.call(_fork, self._their_post)
        except BaseException:
            stdin.close()
            stdout.close()
            raise
        finally:
            os.close(its_input)
            os.close(its_output)
        self.children.add(pid)
        return _Child(self, pid, stdin, stdout)

    def close(self) -> None:
        super().close()
        self._post.close()


class _Child:
    """As much of a `Popen` as `Process` uses. Only its real parent can learn how it ended."""

    def __init__(self, parent: _Template, pid: int, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self.pid = pid
        self.stdin: IO[bytes] | None = stdin
        self.stdout: IO[bytes] | None = stdout
        self.died_with: int | None = None
        self._parent = parent
        self._ending = threading.Lock()
        self._code: int | None = None

    def kill(self) -> None:
        self.wait()

    def wait(self) -> int:
        """It is waited for only once it is dying, or is to be killed."""
        with self._ending:
            if self._code is None:
                self._parent.children.discard(self.pid)
                try:
                    self._code = self._parent.call(_end, self.pid)
                except WorkerDiedError:  # and Linux has killed its forks
                    self._code, self.died_with = -signal.SIGKILL, self._parent.pid
            return self._code


def _sizes(pid: int) -> dict[str, int]:
    text = "".join(Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "smaps_rollup"))
    lines = (line.split() for line in text.splitlines() if line.endswith(" kB"))
    return {name.rstrip(":"): 1024 * int(size) for name, size, _ in lines}


def _obstacle() -> str | None:
    """Why the forks of this process would disturb each other, or hang."""
    try:
        if len(list(Path("/proc/self/task").iterdir())) > 1:
            return "the runtime starts threads"
        maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        if any(line.split()[1] in ("rw-s", "rwxs") for line in maps):
            return "the runtime writes to shared memory"
        for descriptor, _ in _open_files():
            os.close(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY))
        if any(flags & _WRITING for _, flags in _open_files()):
            return "the runtime writes to a file"
    except OSError:
        return "/proc cannot be read"
    return None


def _open_files() -> Sequence[tuple[int, int]]:
    """Each descriptor of a plain file but the log, with its flags."""
    import fcntl

    found, log = [], os.fstat(2)
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and not os.path.samestat(status, log):
                found.append((descriptor, fcntl.fcntl(descriptor, fcntl.F_GETFL)))
    return found


def _fork(post: int) -> int:
    with socket.socket(fileno=os.dup(post)) as line:
        _, descriptors, _, _ = socket.recv_fds(line, 1, 3)
    gc.freeze()  # a collection would write to every object, and so copy its page
    parent = os.getpid()
    try:
        if pid := os.fork():
            return pid
        try:
            _part_files()
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
            serve(parent)
        finally:
            os._exit(1)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _part_files() -> None:
    """Forks share each open file's position. MNN seeks in one for every token's embedding, and so
    would read those of another worker's tokens."""
    for descriptor in [one for one, flags in _open_files() if not flags & _WRITING]:
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=False)
        os.close(own)


def _end(pid: int) -> int:
    # One that is already on its way out keeps its own cause.
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
