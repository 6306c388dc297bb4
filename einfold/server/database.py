"""The SQLite database that says which tensors and jobs exist, and which files are theirs."""

import asyncio
import fcntl
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from einfold.errors import StorageError
from einfold.server import disk, recovery

FORMAT_VERSION = 3
"""The version of the whole data directory: the tables, the JSON in them, and the files."""

Statement: TypeAlias = tuple[Any, ...]
"""SQL, and then the values of its parameters."""

_NAME = "einfold.sqlite"
# Disk space that is given up when the disk is full, so that a deletion can still be recorded.
_RESERVE_BYTES = 2**19

# From each version to the next. A new database has version 0.
_UPGRADES = (
    (
        """CREATE TABLE tensors (
            owner TEXT NOT NULL, name TEXT NOT NULL,
            file TEXT NOT NULL, file_bytes INTEGER NOT NULL, form TEXT NOT NULL,
            PRIMARY KEY (owner, name)
        )""",
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY, owner TEXT NOT NULL, status TEXT NOT NULL, work TEXT
        )""",
    ),
    # A row outlives the tensors and jobs that name its file, and then records its deletion.
    ("CREATE TABLE files (name TEXT PRIMARY KEY, checksum INTEGER NOT NULL)",),
    # A job's JSON gains members too, all of which have defaults.
    ("ALTER TABLE tensors ADD COLUMN is_shared INTEGER NOT NULL DEFAULT 0",),
)
RECORD_FILE = "INSERT INTO files VALUES (?, ?)"
_SET_VERSION = f"PRAGMA user_version = {FORMAT_VERSION}"


@contextmanager
def explaining_start(directory: Path) -> Iterator[None]:
    """Turn whatever is wrong with the data directory at start-up into one line that says so."""
    try:
        yield
    except StorageError:
        raise
    except (OSError, sqlite3.OperationalError) as error:
        raise StorageError(f"cannot keep data in {directory}: {error}") from None
    except (sqlite3.DatabaseError, ValueError, LookupError, TypeError) as error:
        # The last three come from a row that SQLite finds sound, but that no server wrote.
        raise StorageError(
            f"{directory / _NAME} is damaged ({' '.join(str(error).split())}). Nothing was "
            "deleted. Restore the directory from a backup, or start on a new one and put the "
            "tensors again from files/, where each is a safetensors file"
        ) from None


class Database:
    """The open database. Writes go one at a time, in order, and are on disk when they return."""

    def __init__(self, directory: Path) -> None:
        self._reserve = directory / "reserve"
        self._path, self._log = directory / _NAME, directory / f"{_NAME}-wal"
        self._probe: asyncio.Future[None] | None = None
        self._damage: str | None = None
        with explaining_start(directory), ExitStack() as opened:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = opened.enter_context(open(directory / "lock", "w", opener=disk.open_private))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(f"another server is using {directory}") from None
            # The directory itself may have other uses, so its mode is left as it is.
            for name in (recovery.FILES, "lock", _NAME, f"{_NAME}-wal", f"{_NAME}-shm"):
                disk.make_private(directory / name)
            if not (self._path.exists() and self._path.stat().st_size):
                recovery.require_recorded(directory, set())  # SQLite would discard the -wal file.
                open(self._path, "w", opener=disk.open_private).close()
            self._reserve.unlink(missing_ok=True)
            has_log = self._log.exists() and self._log.stat().st_size > 0
            self._connection = sqlite3.connect(
                self._path, isolation_level=None, check_same_thread=False
            )
            opened.callback(self._connection.close)
            self._prepare(directory, has_log)
            self._fill_reserve()
            self._thread = opened.enter_context(ThreadPoolExecutor(1, "einfold-database"))
            self.close = opened.pop_all().close

    def read(self, query: str) -> Iterator[Any]:
        """A query's rows, one at a time since a job's may be large. Use it only at start-up."""
        return self._connection.execute(query)

    async def fetch(self, query: str, *values: Any) -> Any:
        """The first row of a query."""

        def first_row() -> Any:
            with self._reporting("read"):
                return self._connection.execute(query, values).fetchall()[0]

        return await asyncio.get_running_loop().run_in_executor(self._thread, first_row)

    async def write(self, *statements: Statement, then: Callable[[], None] | None = None) -> None:
        """Commit one transaction. `then` follows on its thread, even if this task is cancelled."""
        await asyncio.get_running_loop().run_in_executor(
            self._thread, self._write, statements, then
        )

    async def require_writable(self) -> None:
        """Try a write that changes nothing. Callers share it, so they cannot crowd out others."""
        if self._damage:
            raise StorageError(self._damage)
        if self._probe is None or self._probe.done():
            self._probe = asyncio.ensure_future(self.write((_SET_VERSION,)))
        await asyncio.shield(self._probe)

    def _write(self, statements: Sequence[Statement], then: Callable[[], None] | None) -> None:
        # SQLite would go on writing to a file that has no name, and a restart would lose it all.
        if not (self._path.exists() and self._log.exists()):
            raise StorageError("the server cannot write to its database: its file was removed")
        with self._reporting("write to"):
            self._commit_with_reserve(statements)
        if then:
            then()

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StorageError(f"the server cannot {action} its database: {error}") from None
        except sqlite3.DatabaseError as error:
            self._damage = f"the server's database is damaged: {error}"
            raise StorageError(self._damage) from None

    def _commit_with_reserve(self, statements: Sequence[Statement]) -> None:
        try:
            self._commit(statements)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            self._reserve.unlink(missing_ok=True)
            self._commit(statements)
            self._fill_reserve()

    def _commit(self, statements: Sequence[Statement]) -> None:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            for text, *values in statements:
                self._connection.execute(text, values)

    def _fill_reserve(self) -> None:
        with suppress(OSError), open(self._reserve, "wb", opener=disk.open_private) as file:
            file.write(bytes(_RESERVE_BYTES))  # As much as fits.

    def _prepare(self, directory: Path, has_log: bool) -> None:
        ((version,),) = self.read("PRAGMA user_version")
        if not 0 <= version <= FORMAT_VERSION:
            raise StorageError(
                f"{directory} has format version {version}, "
                f"and this einfold reads versions up to {FORMAT_VERSION}"
            )
        ((verdict,),) = self.read("PRAGMA integrity_check(1)")
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict)
        for setting in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON"):
            self._connection.execute(f"PRAGMA {setting}").fetchall()
        if version == 0:
            recovery.require_recorded(directory, set())
        if version == 1:
            recovery.set_aside_leftovers(directory, self.read, has_log)
        recorded = (
            {name for (name,) in self.read("SELECT name FROM files")} if version > 1 else set()
        )
        checksums = recovery.missing_checksums(directory, self.read, recorded)
        changes: list[Statement] = [(text,) for step in _UPGRADES[version:] for text in step]
        changes += [(RECORD_FILE, *row) for row in checksums.items()]
        if changes:
            self._commit([*changes, (_SET_VERSION,)])
