"""Files that never change once written, and go when nothing holds them any more.

A tensor's name, a job and a running request each hold the file they use. So replacing a tensor is
writing a new file and changing one row, and it disturbs nobody. Names never reach the file system.
"""

import asyncio
import logging
import os
import shutil
from collections import Counter, deque
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self
from uuid import uuid4

from einfold.errors import StorageError
from einfold.planner.render import format_bytes
from einfold.schemas.forms import CHUNK_BYTES, Chunk, TensorForm
from einfold.server import disk
from einfold.server.database import RECORD_FILE, Database, Statement
from einfold.server.quotas import Charge, Quotas, claim
from einfold.server.recovery import FILES, FINISHED, STEM_PATTERN, UNFINISHED
from einfold.server.settings import Settings

_log = logging.getLogger("einfold")
SPARE_BYTES = 2**20  # Kept free for the database.
_BYTES_PER_WRITE = 4 * CHUNK_BYTES


@dataclass(eq=False)
class File:
    """A file with a count of its holds. The end of a `with` block gives up one hold."""

    path: Path
    """The file's place now. Its suffix changes once the database records it."""
    owner: str
    nbytes: int
    checksum: int = 0
    form: TensorForm | None = None
    """The form of the resident tensor that it holds, if it holds one."""
    is_new: bool = True
    """Whether the database has yet to record it."""
    has_failed: bool = False
    """Whether a download found it damaged."""
    when_gone: list[Callable[["File"], None]] = field(default_factory=list)
    holds: int = 1
    keepers: Counter[str] = field(default_factory=Counter)
    """The holds that are tensors' names or jobs, by owner."""

    @property
    def name(self) -> str:
        """The file's name in the database."""
        return self.path.stem + FINISHED

    @property
    def record(self) -> disk.FileRecord:
        return disk.FileRecord(self.path, self.nbytes, self.checksum, self.form)

    def hold(self) -> Self:
        self.holds += 1
        return self

    def release(self) -> None:
        self.holds -= 1
        if not self.holds:
            for callback in self.when_gone:
                callback(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    async def write(self, pieces: AsyncIterable[Chunk], rest: Iterable[Chunk]) -> None:
        """Write `pieces` as they come, each batch while the next arrives, and then `rest`."""
        batch: list[Chunk] = []
        batched, writing = 0, None
        loop = asyncio.get_running_loop()
        try:
            async for piece in pieces:
                batch.append(piece)
                batched += len(piece)
                if batched >= _BYTES_PER_WRITE:
                    if writing:
                        await writing
                    writing = loop.run_in_executor(None, self._append, batch, False)
                    batch, batched = [], 0
        finally:
            if writing:
                await writing
        chunks = (chunk for part in (batch, rest) for chunk in part)
        await asyncio.to_thread(self._append, chunks, True)

    def _append(self, chunks: Iterable[Chunk], is_last: bool) -> None:
        self.checksum = disk.append(self.path, chunks, is_last, self.checksum)


class Files:
    """The directory of files, and each owner's use of it."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self.nbytes = 0
        self.quotas = Quotas(settings)
        self._directory = settings.data_dir.absolute() / FILES
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._database = database
        self._files: dict[str, File] = {}
        self._unrestored: dict[str, int] = dict(database.read("SELECT name, checksum FROM files"))
        self._removed: deque[str] = deque()  # Their rows go with the next commit.

    def allocate(self, owner: str, nbytes: int, replacing: File | None = None) -> File:
        """A new file, held once, if the owner's limits and the disk have space for it."""
        self.quotas.require(claim(owner, nbytes, replacing.nbytes if replacing else None))
        self.require_space(nbytes)
        return self.expect(uuid4().hex + FINISHED, owner, nbytes, replacing)

    def expect(self, name: str, owner: str, nbytes: int, replacing: File | None = None) -> File:
        """Hold a file that is still to be written."""
        file = self._register(File((self._directory / name).with_suffix(UNFINISHED), owner, nbytes))
        self.quotas.charge(file, [claim(owner, nbytes, replacing.nbytes if replacing else None)])
        return file

    def resize(self, file: File, nbytes: int) -> None:
        """For a file that was allocated by an estimate, as that of a sparse result is."""
        if nbytes > file.nbytes:
            self.quotas.require(Charge(file.owner, nbytes - file.nbytes))
        self.nbytes += nbytes - file.nbytes
        file.nbytes = nbytes
        if file.keepers:
            self._charge(file)

    def keep(self, file: File, owner: str) -> File:
        """Hold a file for a tensor's name or a job of `owner`, until `let_go`."""
        file.keepers[owner] += 1
        self._charge(file)
        return file.hold()

    def let_go(self, file: File, owner: str) -> None:
        file.keepers -= Counter([owner])
        self._charge(file)
        file.release()

    async def commit(self, statements: Sequence[Statement], written: Sequence[File] = ()) -> None:
        """Change the database, and in the same transaction record the new files `written`."""
        new = [file for file in written if file.is_new]
        # If the write fails, the next start-up finds these rows again.
        removed = [self._removed.popleft() for _ in range(len(self._removed))]
        await self._database.write(
            *statements,
            *((RECORD_FILE, file.name, file.checksum) for file in new),
            *(("DELETE FROM files WHERE name = ?", name) for name in removed),
            then=partial(_finish, new),
        )

    def require_space(self, nbytes: int) -> None:
        if not os.access(self._directory, os.W_OK):
            raise StorageError("the server cannot write to its data directory")
        free = max(shutil.disk_usage(self._directory).free - SPARE_BYTES, 0)
        if nbytes >= free:
            raise StorageError(f"the server's disk is full: it has {format_bytes(free)} free")

    def restore(self, name: str, owner: str, nbytes: int | None = None) -> File:
        """At start-up, `keep` a written file that the database names."""
        if name in self._files:
            return self.keep(self._files[name], owner)
        path = self._directory / name
        file = File(path.with_suffix(UNFINISHED), owner, 0, self._unrestored.pop(name, 0))
        if file.path.exists():  # The server stopped before it could rename it.
            _finish([file])
        else:
            file.path, file.is_new = path, False
            if not path.exists():
                _log.warning("a stored file is missing", extra={"fields": {"file": str(path)}})
        if nbytes is None:
            nbytes = file.path.stat().st_size if file.path.exists() else 0
        file.nbytes = nbytes
        with self._register(file):
            return self.keep(file, owner)

    def remove_unused(self) -> None:
        """Finish deletions, and remove unfinished files. Call it after every `restore`."""
        for path in self._directory.glob(STEM_PATTERN + UNFINISHED):
            file = self._files.get(path.stem + FINISHED)
            if file is None or file.is_new:
                path.unlink()
        self._unlink([self._directory / name for name in self._unrestored])
        self._unrestored.clear()

    def _charge(self, file: File) -> None:
        """A shared tensor that its owner has let go is charged to those whose jobs need it."""
        payers = [file.owner] if file.owner in file.keepers else file.keepers
        charges = [Charge(owner, file.nbytes, 1) for owner in payers]
        self.quotas.charge(file, charges or [Charge(file.owner, passing_bytes=file.nbytes)])

    def _register(self, file: File) -> File:
        self.nbytes += file.nbytes
        self._files[file.name] = file
        file.when_gone.append(self._remove)
        return file

    def _remove(self, file: File) -> None:
        self.nbytes -= file.nbytes
        self.quotas.charge(file, [])
        del self._files[file.name]
        asyncio.get_running_loop().run_in_executor(None, self._unlink, [file.path])

    def _unlink(self, paths: Sequence[Path]) -> None:
        """Remove files, and let their rows go only once a power cut cannot bring them back."""
        with suppress(OSError):  # The next start-up tries again.
            for path in paths:
                path.unlink(missing_ok=True)
            disk.sync_directory(self._directory)
            self._removed.extend(path.name for path in paths if path.suffix == FINISHED)


def _finish(files: Sequence[File]) -> None:
    """Give files that the database has recorded their lasting names. A start-up without the
    database goes by those names, so they must outlast a power cut too."""
    for file in files:
        file.is_new = False
        with suppress(OSError):  # It can be read where it is, and start-up tries again.
            file.path = file.path.rename(file.path.with_suffix(FINISHED))
            disk.sync_directory(file.path.parent)
