"""Workers on a Ray cluster. Each actor keeps the same child process that a local pool would."""

import contextlib
import hashlib
import io
import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from edgewise_core.backend import Backend
from edgewise_core.errors import EdgewiseError, UsageError, reason, require
from edgewise_core.system.files import cache_folder, file_digest, staged
from edgewise_core.system.hub import own_environment
from edgewise_core.workers.process import Process, Worker, WorkerDiedError, guarded

T = TypeVar("T")
_CHUNK = 32 * 2**20
_START_SECONDS = 120


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Start or join Ray inside this, and it calls nobody."""
    with own_environment():
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0")
        from ray._private.node import Node

        # Ray 2.61's API server asks the cloud metadata addresses who hosts it, even with usage
        # reports and the dashboard off. Actors do not need it.
        original = Node.start_api_server
        Node.start_api_server = lambda *_, **__: None
        try:
            yield
        finally:
            Node.start_api_server = original


class Cluster:
    def __init__(
        self, address: str, backend: Backend, workers: int | None, threads: int, patience: float
    ) -> None:
        require("ray", package="core", extra="ray")
        self._backend, self._threads, self._patience = backend, threads, patience
        self._files = list(backend.files())
        self._root = root_of(backend)
        self._closed = False
        self._lock = threading.Lock()
        self._node_locks: dict[str, threading.Lock] = {}
        with private_ray():
            import ray

            self._ray = ray
            self._owned = not ray.is_initialized()
            local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
            try:
                if self._owned:
                    options: dict[str, Any] = local if address == "local" else {}
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise EdgewiseError(
                    f"Cannot join the Ray cluster at {address} ({reason(error)}). Give its head's "
                    "HOST:PORT, or `local`."
                ) from error
        # Asking Ray for memory keeps it from crowding a node. One always gets in somewhere.
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._memory = int(min(backend.memory(), max(node.get("memory", 0) for node in nodes)))
        room = sum(
            int(min(node.get("CPU", 0) // threads, node.get("memory", 0) // max(self._memory, 1)))
            for node in nodes
        )
        if not room:
            self.close()
            raise EdgewiseError(f"No Ray node has {threads} CPUs. Add one, or lower --threads.")
        self.workers = min(room, workers or room)

    def spawn(self) -> "_Actor":
        def start() -> Any:
            host = self._ray.remote(num_cpus=self._threads, memory=self._memory)(_Host)
            return host.remote(self._threads, self._patience)

        return _Actor(self, self.use(start))

    def place(self, worker: Worker, digests: Sequence[bytes]) -> Backend:
        """Copy the model to the worker's node, once, and return a backend that finds it."""
        assert isinstance(worker, _Actor)
        files = dict(zip(self._files, digests, strict=True))
        names = {below(self._root, file): digest for file, digest in files.items()}
        node, folder = worker.ask("locate", names, timeout=_START_SECONDS)
        with self._node_locks.setdefault(node, threading.Lock()):
            for file, digest in files.items():
                target = folder / below(self._root, file)
                if worker.ask("has", target, digest):
                    continue
                with file.open("rb") as source:
                    while chunk := source.read(_CHUNK):
                        worker.ask("receive", target, chunk)
                worker.ask("finish", target, digest)
        return moved(self._backend, self._root, folder)

    def use(self, action: Callable[[], T]) -> T:
        """Ray ends the process if a thread uses it during or after its shutdown."""
        with self._lock:
            if self._closed:
                raise WorkerDiedError("was closed")
            return action()

    def close(self) -> None:
        with self._lock:
            if not self._closed and self._owned:
                self._ray.shutdown()
            self._closed = True


def root_of(backend: Backend) -> Path:
    """The folder that holds all of a model. The one that the user named may lie above its files."""
    folders = [*(file.parent for file in backend.files()), *filter(Path.is_dir, [backend.path])]
    try:
        return Path(os.path.commonpath(list(map(os.path.normpath, folders))))
    except ValueError:
        raise UsageError(
            f"The files of {backend.path} lie on several drives, so they cannot be sent as one "
            "folder. Put its tokenizer and weights beside it."
        ) from None


def below(root: Path, path: Path) -> Path:
    return Path(os.path.normpath(path)).relative_to(root)


def moved(backend: Backend, root: Path, folder: Path) -> Backend:
    """A copy of the backend in which every path at or below `root` is below `folder`."""

    class Mover(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Path):
                with contextlib.suppress(ValueError):
                    return Path, (str(folder / below(root, value)),)
            return NotImplemented

    Mover(data := io.BytesIO()).dump(backend)
    copy: Backend = pickle.loads(data.getvalue())
    return copy


class _Actor:
    """The driver's end of a `_Host`."""

    def __init__(self, cluster: Cluster, handle: Any) -> None:
        self._cluster, self._handle = cluster, handle

    def call(self, function: Callable[..., T], *args: Any) -> T:
        result: T = self.ask("call", function, *args)
        return result

    def ask(self, method: str, *args: Any, timeout: float = float("inf")) -> Any:
        import ray

        deadline = time.monotonic() + timeout
        future = self._cluster.use(lambda: self._handle.run.remote(method, *args).future())
        while True:
            try:
                result = future.result(1)
                break
            except TimeoutError:
                self._cluster.use(lambda: None)
                if time.monotonic() > deadline:
                    raise EdgewiseError("The Ray cluster has no room for it.") from None
            except ray.exceptions.RayError as error:
                cause = f"was lost, with its Ray actor or node ({reason(error)})"
                raise WorkerDiedError(cause) from None
        if isinstance(result, EdgewiseError):
            raise result
        return result

    def close(self) -> None:
        import ray

        with contextlib.suppress(WorkerDiedError):
            self._cluster.use(lambda: ray.kill(self._handle))


class _Host:
    """Runs on a node."""

    def __init__(self, threads: int, patience: float) -> None:
        self._process = Process(threads, patience)
        self._partial = contextlib.ExitStack()
        self._receiving: Path | None = None

    def run(self, method: str, *args: Any) -> Any:
        return guarded(getattr(self, method), *args)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self._process.call(function, *args)

    def locate(self, files: dict[Path, bytes]) -> tuple[str, Path]:
        import ray

        key = hashlib.sha256(repr(sorted((str(k), v) for k, v in files.items())).encode())
        return ray.get_runtime_context().get_node_id(), cache_folder("ray") / key.hexdigest()[:32]

    def has(self, path: Path, digest: bytes) -> bool:
        return path.is_file() and file_digest(path) == digest

    def receive(self, path: Path, chunk: bytes) -> None:
        self._receiving = self._receiving or self._partial.enter_context(staged(path))
        with self._receiving.open("ab") as file:
            file.write(chunk)

    def finish(self, path: Path, digest: bytes) -> None:
        self.receive(path, b"")
        with self._partial:
            partial, self._receiving = self._receiving, None
            if partial is None or not self.has(partial, digest):
                raise EdgewiseError(f"{path.name} changed while it was copied. Run again.")
