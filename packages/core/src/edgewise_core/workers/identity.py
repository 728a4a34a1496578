"""What a score depends on besides its tokens: the model's files, our code, the runtime's binary."""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgewise_core.backend import Backend
from edgewise_core.errors import ModelError
from edgewise_core.system.files import cache_folder, content_hash, file_digest, staged

_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib|dll|pyd)( \(deleted\))?$", re.IGNORECASE)


class _Stamp(NamedTuple):
    inode: int
    size: int
    written: int
    changed: int
    """Unlike `written`, no program can set this back."""


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ModelFiles:
    """A backend's files as they are now. They are hashed in the background."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stamps = {path: _stamp(path) for path in backend.files()}
        self.paths = list(backend.files())
        self.size = sum(stamp.size for stamp in self._stamps.values() if stamp)
        self._digests: Future[list[bytes]] = Future()
        # An executor's thread would hold up the exit after Ctrl-C.
        threading.Thread(target=self._hash, daemon=True).start()

    def _hash(self) -> None:
        try:
            digests = list(map(file_digest, self.paths))
            self.check_same()
            self._digests.set_result(digests)
        except Exception as error:
            self._digests.set_exception(error)

    @property
    def digests(self) -> list[bytes]:
        return self._digests.result()

    def check_same(self) -> None:
        """After a load: what was loaded is what was hashed."""
        for path in [*self._stamps, *self._backend.files()]:
            if _stamp(path) != self._stamps.get(path):
                raise _changed(path)

    def check_not_overwritten(self) -> None:
        """After a job. A worker keeps a file that was moved or replaced, but it sees writing."""
        for path, old in self._stamps.items():
            if old and (new := _stamp(path)) and new.inode == old.inode and new != old:
                raise _changed(path)


def _changed(path: Path) -> ModelError:
    return ModelError(
        f"{path} changed during the run, so the scores would be those of two models. Run again "
        "once nothing writes to it."
    )


def code_hash(backend: Backend) -> str:
    """A hash of our own packages, which change more often than their version numbers."""
    names = "edgewise_core", type(backend).__module__.partition(".")[0]
    files = [path for name in names for path in package_files(name).values()]
    return content_hash(files) + np.__version__


def package_files(name: str) -> dict[str, Path]:
    """Those of a package or a module, by their names below the folder that it is imported from."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return {}
    top = Path(spec.origin)
    if top.name != "__init__.py":
        return {top.name: top}
    return {
        path.relative_to(top.parents[1]).as_posix(): path
        for path in sorted(top.parent.rglob("*"))
        if path.parent.name != "__pycache__" and path.is_file()
    }


def loaded_libraries() -> list[str]:
    """The native libraries in this process, less Python's own modules, which score nothing."""
    import psutil

    modules = list(sys.modules.values())
    paths = {str(getattr(module, "__dict__", {}).get("__file__")) for module in modules}
    if hasattr(psutil.Process, "memory_maps"):  # macOS shows only the extension modules
        paths |= {mapping.path for mapping in psutil.Process().memory_maps()}
    own = os.path.realpath(sysconfig.get_config_var("DESTSHARED") or sys.base_prefix)
    found = {os.path.realpath(path) for path in paths if _LIBRARY.search(path)}
    return sorted(path for path in found if os.path.dirname(path) != own)  # noqa: PTH120


def libraries_hash(libraries: Sequence[str]) -> str:
    """By content, so that a new install of the same build is the same runtime. That is up to a
    gigabyte, and so it is read again only when a file has been touched."""
    stamps = [(path, _stamp(Path(path))) for path in libraries]
    note = cache_folder("binaries") / hashlib.sha256(repr(stamps).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if len(known := note.read_text()) == 64:
            return known
    try:
        digests = sorted(file_digest(Path(path)) for path in libraries)
    except OSError:
        return os.urandom(32).hex()  # one is gone, and nothing is known to equal it
    known = hashlib.sha256(b"".join(digests)).hexdigest()
    with contextlib.suppress(OSError), staged(note) as partial:
        partial.write_text(known)
    return known
