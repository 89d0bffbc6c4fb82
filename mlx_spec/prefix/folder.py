"""Keeps a folder of stored prefixes within its size, however many stores and processes write to it."""

import logging
import os
import re
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from mlx_spec.files import OWNER_ONLY

logger = logging.getLogger(__name__)

# No other file in the folder is ever read or deleted. A process that is killed while it writes leaves a partial one.
FILE_NAME = re.compile(r"(\.partial-.*)?prefix-[0-9a-f]{32}\.safetensors")
LOCK_TIMEOUT_SECONDS = 1
TABLES = (
    "CREATE TABLE files (name TEXT PRIMARY KEY, nbytes INTEGER, used_ns INTEGER)",
    "CREATE INDEX by_use ON files (used_ns)",
    "CREATE TABLE total AS SELECT 0 AS nbytes",
    "CREATE TRIGGER added AFTER INSERT ON files BEGIN UPDATE total SET nbytes = nbytes + new.nbytes; END",
    "CREATE TRIGGER deleted AFTER DELETE ON files BEGIN UPDATE total SET nbytes = nbytes - old.nbytes; END",
)
ADD_FILE = "INSERT OR IGNORE INTO files VALUES (?, ?, ?)"

Change = Callable[[sqlite3.Connection], object]


class PrefixFolder:
    """The files of this user's stores in one folder. The least recently used are deleted first.

    An SQLite file in the folder has each one's size and last use, so that a change needs no listing. It only repeats
    what a listing says, and is made again whenever it is missing or damaged.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self.max_bytes = max_bytes
        self._database = path / f".sizes-{os.getuid()}.sqlite"

    def scan(self) -> dict[Path, int]:
        """Count the files anew, and return the size of each whole file, the oldest first."""
        self._change(self._count_files)
        rows = sorted(self._listing(), key=lambda row: row[-1])
        return {self.path / name: nbytes for name, nbytes, _ in rows if not name.startswith(".")}

    def add(self, path: Path, replaced: list[Path]) -> None:
        """Count a new file, and delete those that it replaces."""

        def change(database: sqlite3.Connection) -> None:
            with suppress(OSError):
                database.execute(ADD_FILE, (path.name, path.stat().st_size, time.time_ns()))
            for old_path in replaced:
                self._delete(database, old_path.name)

        self._change(change)

    def mark_used(self, path: Path) -> None:
        now = time.time_ns()
        with suppress(OSError):
            os.utime(path, ns=(now, now))
        self._change(lambda database: database.execute("UPDATE files SET used_ns = ? WHERE name = ?", (now, path.name)))

    def delete(self, path: Path) -> None:
        self._change(lambda database: self._delete(database, path.name))

    def _change(self, change: Change) -> None:
        """Apply a change, and get back within the size. A listing stands in for a database that cannot be used."""
        with suppress(OSError):
            self._database.touch(OWNER_ONLY, exist_ok=False)
        try:
            self._transact(self._database, change)
        except sqlite3.Error:
            with suppress(OSError):
                self._database.unlink()  # It lacks this change.
            self._transact(":memory:", change)

    def _transact(self, place: Path | str, change: Change) -> None:
        with closing(sqlite3.connect(place, LOCK_TIMEOUT_SECONDS)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("BEGIN IMMEDIATE")
            if database.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                for statement in TABLES:
                    database.execute(statement)
                self._count_files(database)
            change(database)
            self._keep_to_size(database)

    def _count_files(self, database: sqlite3.Connection) -> None:
        database.execute("DELETE FROM files")
        database.executemany(ADD_FILE, self._listing())

    def _listing(self) -> list[tuple[str, int, int]]:
        """Return the name, the size and the last use of each of our files that this user owns."""
        rows = []
        for path in self.path.glob("*.safetensors"):
            with suppress(OSError):  # Another server may just have deleted it.
                if FILE_NAME.fullmatch(path.name) and (status := path.stat()).st_uid == os.getuid():
                    rows.append((path.name, status.st_size, status.st_mtime_ns))
        return rows

    def _keep_to_size(self, database: sqlite3.Connection) -> None:
        for (name,) in database.execute("SELECT name FROM files WHERE name GLOB '.*'").fetchall():
            if not (self.path / name).exists():  # This file was still being written when the folder was listed.
                self._delete(database, name)
        while database.execute("SELECT nbytes FROM total").fetchone()[0] > self.max_bytes:
            name, nbytes = database.execute("SELECT name, nbytes FROM files ORDER BY used_ns LIMIT 1").fetchone()
            logger.info(f"To stay within --disk-cache-bytes, {self.path / name} ({nbytes / 1e6:,.0f} MB) is deleted.")
            self._delete(database, name)

    def _delete(self, database: sqlite3.Connection, name: str) -> None:
        database.execute("DELETE FROM files WHERE name = ?", (name,))
        if FILE_NAME.fullmatch(name) and "/" not in name:
            with suppress(OSError):
                (self.path / name).unlink()
