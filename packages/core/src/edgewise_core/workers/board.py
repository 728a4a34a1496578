"""Workers on another Linux machine. Our code and the model are copied there, once, by content."""

import contextlib
import functools
import hashlib
import io
import re
import shlex
import threading
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from edgewise_core.backend import Backend
from edgewise_core.errors import EdgewiseError, Notify
from edgewise_core.system.files import file_digest
from edgewise_core.workers import ssh_wire
from edgewise_core.workers.cluster import below, root_of
from edgewise_core.workers.identity import ModelFiles, package_files
from edgewise_core.workers.process import LinkLostError
from edgewise_core.workers.ssh import ENVIRONMENT, Link

T = TypeVar("T")
LIBRARIES = ("numpy", "psutil", "msgspec")
"""What every worker needs. A `Backend` names its own in the attribute `libraries`."""
RECONNECT_SECONDS = 120.0
_CHUNK = 4 * 2**20
_NO_COMMAND = 127
_Tree = Mapping[str, tuple[str, Path | bytes]]
"""By each file's name: its digest, and where its content is."""


class _Installed(msgspec.Struct):
    python: tuple[int, int]
    versions: dict[str, str]


class Board:
    def __init__(self, host: str, backend: Backend, files: ModelFiles, notify: Notify) -> None:
        self.host, self._notify = host, notify
        self._libraries = [*getattr(backend, "libraries", ()), *LIBRARIES]
        self._root = root_of(backend)
        self._connecting, self._closed = threading.Lock(), threading.Event()
        try:
            with contextlib.closing(Link(host)) as link:
                self._check(link.ask(_Installed, "describe", self._libraries))
                model = {
                    below(self._root, path).as_posix(): (digest.hex(), path)
                    for path, digest in zip(files.paths, files.digests, strict=True)
                }
                self._code = self._place(link, _our_code(backend), "Edgewise")
                self._folder = self._place(link, model, "the model")
        except LinkLostError as lost:
            if lost.code == _NO_COMMAND:
                raise EdgewiseError(
                    f"{host} has no python3 ({lost.why}). Install Python 3.11 or later there, and "
                    f"then run: {self._install_command()}"
                ) from None
            raise EdgewiseError(
                f"Cannot work on {host} ({lost.why}). Check that `ssh {host} true` runs, and asks "
                "for nothing."
            ) from None

    def spawn(self, threads: int, patience: float | None = None) -> "_Worker":
        # One at a time: sshd drops logins when many wait.
        with self._connecting:
            deadline, pause = time.monotonic() + RECONNECT_SECONDS, 0.5
            while True:
                try:
                    return _Worker(self, self._start(threads, patience))
                except LinkLostError as lost:
                    if pause == 0.5 and not self._closed.is_set():
                        self._notify(f"Waiting for {self.host} to come back ({lost.why}).")
                    if time.monotonic() > deadline or self._closed.wait(pause):
                        self._closed.set()  # so the other workers do not wait in turn
                        raise EdgewiseError(
                            f"{self.host} cannot be reached any more ({lost.why}). Run the same "
                            "command again: scores so far are in the journal."
                        ) from None
                    pause = min(2 * pause, 10)

    def close(self) -> None:
        self._closed.set()

    def _start(self, threads: int, patience: float | None) -> Link:
        link = Link(self.host)
        try:
            link.ask(None, "start", self._code, threads, patience)
        except BaseException:
            link.close()
            raise
        return link

    def _check(self, there: _Installed) -> None:
        if there.python < (3, 11):
            raise EdgewiseError(
                "{} has Python {}.{}, and needs 3.11 or later. With such a python3, run there: "
                "{}".format(self.host, *there.python, self._install_command())
            )
        faults = [
            f"{name} {found}, where this machine has {wanted}" if found else f"no {name}"
            for name, wanted in map(_pin, self._libraries)
            if (found := re.sub(r"\+.*|[^\w.!-]", "", there.versions.get(name, ""))) != wanted
        ]
        if faults:
            raise EdgewiseError(
                f"{self.host} has {'; '.join(faults)}. Run there: {self._install_command()}"
            )

    def _install_command(self, *more: str) -> str:
        pins = ["==".join(_pin(name)) for name in dict.fromkeys([*self._libraries, *more])]
        return f"python3 -m venv {ENVIRONMENT} && {ENVIRONMENT}/bin/pip install {shlex.join(pins)}"

    def _place(self, link: Link, tree: _Tree, what: str) -> str:
        contents = dict(tree.values())
        lacking = set(link.ask(list[str], "lacks", list(contents)))
        missing = {digest: contents[digest] for digest in contents if digest in lacking}
        if missing:
            size = sum(
                len(c) if isinstance(c, bytes) else c.stat().st_size for c in missing.values()
            )
            self._notify(f"Copying {what} to {self.host} ({size / 1e6:.1f} MB).")
        for digest, content in missing.items():
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                while len(part := file.read(_CHUNK)) == _CHUNK:
                    link.ask(bool, "receive", None, body=part)
            if not link.ask(bool, "receive", digest, body=part):
                raise EdgewiseError(f"{content!s} changed while it was copied. Run again.")
        folder: str = link.ask(str, "arrange", {name: digest for name, (digest, _) in tree.items()})
        return folder

    def moved(self, path: Path) -> str:
        """Where one of the model's paths is on the board."""
        try:
            return f"{self._folder}/{below(self._root, path).as_posix()}"
        except ValueError:
            return path.as_posix()

    def reworded(self, error: EdgewiseError) -> EdgewiseError:
        """In terms of the user's own files, and with a cure for a missing library."""
        lacking = re.search(r"No module named '(\w+)", str(error))
        if lacking and (names := metadata.packages_distributions().get(lacking[1])):
            command = self._install_command(names[0])
            return EdgewiseError(f"{self.host} has no {names[0]}. Run there: {command}")
        return type(error)(str(error).replace(self._folder, str(self._root)))


class _Worker:
    def __init__(self, board: Board, link: Link) -> None:
        self._board, self._link = board, link
        self.close = link.close

    def call(self, function: Callable[..., T], *args: Any) -> T:
        call = ssh_wire.pack(function, args, self._board.moved)
        try:
            reply = self._link.ask(bytes, "call", body=call)
        except LinkLostError:
            raise
        except EdgewiseError as error:
            raise self._board.reworded(error) from None
        try:
            return ssh_wire.unpack(function, reply)
        except ValueError as error:
            raise self._link.nonsense(error) from None


@functools.cache
def _pin(name: str) -> tuple[str, str]:
    """A local part such as +cpu names a build for this machine."""
    return name, metadata.version(name).partition("+")[0]


def _our_code(backend: Backend) -> _Tree:
    """All of it is plain Python, so the board needs no install of it, and cannot have another."""
    ours = {
        one.name.replace("-", "_"): f"Name: {one.name}\nVersion: {one.version}\n".encode()
        for one in metadata.distributions()
        if (one.name or "").startswith("edgewise-")
    }
    tree: dict[str, tuple[str, Path | bytes]] = {
        f"{name}-0.dist-info/METADATA": (hashlib.sha256(text).hexdigest(), text)
        for name, text in ours.items()
    }
    for package in {"edgewise_core", *ours, type(backend).__module__.partition(".")[0]}:
        for name, path in package_files(package).items():
            tree[name] = (file_digest(path).hex(), path)
    return tree
