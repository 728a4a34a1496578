"""Files that appear whole or not at all, and the identity of their content."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from edgewise_core.errors import EdgewiseError, ModelError, UsageError
from edgewise_core.system.text import check_nesting, read_bytes

_PARTIAL, _LOCK = ".edgewise-partial-", ".edgewise-lock"


def cache_folder(name: str) -> Path:
    """The folder of one of our caches. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgewise" / name


def new_folder(output: str | os.PathLike[str]) -> Path:
    """The real path of `output`, once it is known that `staged` can put a folder there."""
    target = Path(output).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{output} already exists. Name a new folder, or delete that one first.")
    if target == Path.cwd():  # replacing it would leave the user's shell in a deleted folder
        raise UsageError("The output cannot be the current folder. Name a new folder.")
    return target


@contextlib.contextmanager
def staged(target: Path, *, large: bool = False) -> Iterator[Path]:
    """Give a path to write a file or folder at, which becomes `target` if the block succeeds."""
    with (large_scratch if large else _scratch)(target.parent) as scratch:
        yield scratch / target.name
        if target.is_dir() and (scratch / target.name).is_dir():
            target.rmdir()  # Windows will not rename onto a folder, even an empty one
        (scratch / target.name).replace(target)


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=parent))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def large_scratch(parent: Path) -> Iterator[Path]:
    """A hidden folder for the block. Those that killed runs have left there are deleted first."""
    for lock in parent.glob(f"{_PARTIAL}*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open("r+") as file:
            # A new one may not be locked yet.
            if _lock(file, wait=False) and time.time() - lock.stat().st_mtime > 60:
                shutil.rmtree(lock.parent)
    with _scratch(parent) as scratch, (scratch / _LOCK).open("w") as file:
        _lock(file, wait=True)
        yield scratch


def _lock(file: IO[str], *, wait: bool) -> bool:
    """False if another process holds it, or if that cannot be known."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def check_length(path: Path, needed: int) -> None:
    """Runtimes read past a short file's end without a word."""
    if (size := path.stat().st_size) < needed:
        raise ModelError(
            f"{path} is cut short: it has {size:,} bytes and the model needs {needed:,}. "
            "Copy or export it again."
        )


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def joined_hash(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


def content_hash(paths: Iterable[Path]) -> str:
    """SHA-256 over the files' contents, in the order given; names and places do not count."""
    return joined_hash(map(file_digest, paths))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        data = read_bytes(path, 256, "Check that it is the right file.")
    except OSError as error:
        raise EdgewiseError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise EdgewiseError(f"{path} is not valid JSON: {error}. Mend or restore it.") from error
    if not isinstance(value, dict):
        raise EdgewiseError(f"{path} must hold a JSON object, in braces.")
    check_nesting(value, path)
    return value
