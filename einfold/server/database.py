"""The SQLite database that says which tensors and jobs exist, and which files are theirs."""

import asyncio
import fcntl
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from einfold.errors import StorageError

FORMAT_VERSION = 1
"""Of the whole data directory: the tables, the JSON in them, and the files."""

# Disk space that is given up when the disk is full, so that a deletion can still be recorded.
_RESERVE_BYTES = 2**19

_SCHEMA = f"""
BEGIN;
CREATE TABLE tensors (
    owner TEXT NOT NULL, name TEXT NOT NULL,
    file TEXT NOT NULL, file_bytes INTEGER NOT NULL, form TEXT NOT NULL,
    PRIMARY KEY (owner, name)
);
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, status TEXT NOT NULL, work TEXT
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Database:
    """Writes happen one at a time, in the order asked, and are on disk when they return."""

    def __init__(self, directory: Path) -> None:
        self._reserve = directory / "reserve"
        with ExitStack() as opened:
            try:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = opened.enter_context((directory / "lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._reserve.unlink(missing_ok=True)
                self._connection = sqlite3.connect(
                    directory / "einfold.sqlite", isolation_level=None, check_same_thread=False
                )
                opened.callback(self._connection.close)
                self._prepare(directory)
                self._fill_reserve()
            except StorageError:
                raise
            except BlockingIOError:
                raise StorageError(f"another server is using {directory}") from None
            except (OSError, sqlite3.Error) as error:
                raise StorageError(f"cannot keep data in {directory}: {error}") from None
            self._thread = opened.enter_context(ThreadPoolExecutor(1, "einfold-database"))
            self.close = opened.pop_all().close

    def read(self, query: str) -> list[Any]:
        """For start-up only. After that, the server answers from memory."""
        return self._connection.execute(query).fetchall()

    async def write(self, statement: str, *values: Any) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self._thread, self._execute, statement, values)
        except sqlite3.OperationalError as error:
            raise StorageError(f"the server cannot write to its database: {error}") from None

    def _execute(self, statement: str, values: tuple[Any, ...]) -> None:
        try:
            self._connection.execute(statement, values)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            self._reserve.unlink(missing_ok=True)
            self._connection.execute(statement, values)
            self._fill_reserve()

    def _fill_reserve(self) -> None:
        with suppress(OSError):  # As much as fits.
            self._reserve.write_bytes(bytes(_RESERVE_BYTES))

    def _prepare(self, directory: Path) -> None:
        ((version,),) = self.read("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise StorageError(
                f"{directory} has format version {version}, "
                f"and this einfold reads version {FORMAT_VERSION}"
            )
        self.read("PRAGMA journal_mode = WAL")
        self.read("PRAGMA synchronous = FULL")
        if not version:
            self._connection.executescript(_SCHEMA)
