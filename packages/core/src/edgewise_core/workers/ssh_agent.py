"""What runs on a board behind `ssh`: it stores files, and keeps one worker.

Its text is sent at each connection, before anything of ours is there. So it needs only the standard
library, and gets as far as `describe` on a Python that is too old for the rest.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import select
import struct
import sys
import threading
import uuid
from pathlib import Path
from typing import Any

LENGTHS = struct.Struct(">QQ")
"""Before each message: of its JSON head, and of its body."""


def frame(head: Any, body: bytes = b"") -> bytes:
    text = json.dumps(head).encode()
    return LENGTHS.pack(len(text), len(body)) + text + body


class Agent:
    """Each method answers the message of its name."""

    def __init__(self) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self._root = Path(cache, "edgewise", "board").absolute()
        self._files = self._root / "files"
        self.partial = self._files / f".partial-{uuid.uuid4().hex}"
        self._worker: Any = None

    def describe(self, libraries: list[str]) -> dict[str, Any]:
        versions = {}
        with contextlib.suppress(ImportError):
            from importlib import metadata

            for name in libraries:
                with contextlib.suppress(metadata.PackageNotFoundError):
                    versions[name] = metadata.version(name)
        return {"python": sys.version_info[:2], "versions": versions}

    def lacks(self, digests: list[str]) -> list[str]:
        """Each file is read again, since the disk may be a worn card."""
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._files.mkdir(exist_ok=True)
        return [digest for digest in digests if _digest(self._files / digest) != digest]

    def receive(self, digest: str | None, body: bytes) -> bool:
        """A part of a file; the last comes with its digest. False if the whole has another."""
        with self.partial.open("ab") as file:
            file.write(body)
        if digest is not None:
            if _digest(self.partial) != digest:
                return False
            self.partial.replace(self._files / digest)
        return True

    def arrange(self, digests: dict[str, str]) -> str:
        """A folder with the stored files under these names."""
        key = hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
        folder = self._root / key[:24]
        for name, digest in digests.items():
            path, stored = folder / name, self._files / digest
            if not (path.exists() and path.samefile(stored)):
                path.parent.mkdir(parents=True, exist_ok=True)
                os.link(stored, self.partial)
                self.partial.replace(path)
                self.partial.unlink(missing_ok=True)  # if another run made the same link first
        return str(folder)

    def start(self, code: str, threads: int, patience: float | None) -> None:
        sys.path.insert(0, code)
        from edgewise_core.workers.process import Process

        self._worker = Process(threads, patience)

    def call(self, body: bytes) -> bytes:
        from edgewise_core.workers.process import by_name

        reply: bytes = self._worker.call(by_name, "edgewise_core.workers.ssh_wire", "answer", body)
        return reply


def _digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def _read(count: int, silence: float) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not select.select([0], [], [], silence)[0]:
            raise EOFError
        if not (part := os.read(0, min(count - len(data), 2**20))):
            raise EOFError
        data += part
    return bytes(data)


def serve(silence: float) -> None:
    """Until the link closes, or is silent for so many seconds: a pulled cable closes nothing."""
    agent, replies = Agent(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def answer(method: str, *args: Any) -> None:
        try:
            value = getattr(agent, method)(*args)
            reply = frame({}, value) if isinstance(value, bytes) else frame({"value": value})
        except Exception as error:
            reply = frame({"error": type(error).__name__, "message": str(error)})
        replies.write(reply)
        replies.flush()

    try:
        replies.write(frame({}))
        replies.flush()
        while True:
            sizes = LENGTHS.unpack(_read(LENGTHS.size, silence))
            head, body = (_read(size, silence) for size in sizes)
            if message := json.loads(head):  # or else it only shows that the link is alive
                takes_body = message[0] in ("receive", "call")
                threading.Thread(target=answer, args=[*message, *[body] * takes_body]).start()
    finally:
        with contextlib.suppress(OSError):
            agent.partial.unlink()
        os._exit(0)  # the worker dies with us
