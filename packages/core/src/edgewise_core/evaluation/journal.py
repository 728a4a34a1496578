"""Finished work, kept by a key that covers everything the result depends on."""

import contextlib
import sqlite3
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from edgewise_core.errors import Notify, reason
from edgewise_core.system.files import cache_folder

FORMAT = 1
MAX_BYTES = 2 * 2**30


class Journal:
    """It only ever saves time, so when it fails the run says so once and goes on without it."""

    def __init__(
        self, notify: Notify, path: Path | None = None, max_bytes: int = MAX_BYTES
    ) -> None:
        self._path = path or cache_folder("journal") / f"units-{FORMAT}.sqlite"
        self._notify = notify
        self._max_bytes = max_bytes
        self._db: sqlite3.Connection | None = None
        self._used: list[bytes] = []
        with self._guard():
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._db = db = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            db.execute("PRAGMA auto_vacuum = FULL")
            # A commit survives SIGKILL without waiting for the disk. Changing the mode does not
            # wait for locks, but then another run is making the same change.
            with contextlib.suppress(sqlite3.OperationalError):
                db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("CREATE TABLE IF NOT EXISTS units (key BLOB PRIMARY KEY, used REAL, value)")
            db.execute("CREATE INDEX IF NOT EXISTS by_use ON units (used)")

    def get(self, key: bytes) -> bytes | None:
        with self._guard():
            if self._db is not None:
                for (value,) in self._db.execute("SELECT value FROM units WHERE key = ?", [key]):
                    with contextlib.suppress(zlib.error):
                        payload = zlib.decompress(value)
                        self._used.append(key)
                        return payload
        return None

    def put(self, key: bytes, payload: bytes) -> None:
        with self._guard():
            if self._db is not None:
                # Level 0 is for zlib's checksum: SQLite would not notice a damaged value.
                row = [key, time.time(), zlib.compress(payload, 0)]
                self._mark_used(self._db)
                self._db.execute("INSERT OR REPLACE INTO units VALUES (?, ?, ?)", row)
                self._trim(self._db)

    def close(self) -> None:
        with self._guard():
            if self._db is not None:
                self._mark_used(self._db)
                self._db.close()
                self._db = None

    def _mark_used(self, db: sqlite3.Connection) -> None:
        if self._used:
            with db:
                db.execute("BEGIN IMMEDIATE")
                now = time.time()
                rows = [(now, key) for key in self._used]
                db.executemany("UPDATE units SET used = ? WHERE key = ?", rows)
            self._used.clear()

    def _trim(self, db: sqlite3.Connection) -> None:
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        oldest = "DELETE FROM units WHERE rowid IN (SELECT rowid FROM units ORDER BY used LIMIT 8)"
        while db.execute(size).fetchall()[0][0] > self._max_bytes and db.execute(oldest).rowcount:
            pass

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if self._db is not None:
                self._db.close()
            self._db = None
            self._notify(
                f"The journal {self._path} cannot be used ({reason(error)}), so this run could "
                "not be resumed. Free some space, or run `edgewise cache --clear`."
            )
