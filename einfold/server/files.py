"""Files that never change once written, and go when nothing holds them any more.

A tensor's name, a job and a running request each hold the file they use. So replacing a tensor is
writing a new file and changing one row, and it disturbs nobody. Names never reach the file system.
"""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from uuid import uuid4

from einfold.errors import StorageError
from einfold.planner.render import format_bytes
from einfold.schemas.forms import CHUNK_BYTES, Chunk
from einfold.server import disk
from einfold.server.settings import Settings

_SPARE_BYTES = 2**20  # Kept free for the database.
_BYTES_PER_WRITE = 4 * CHUNK_BYTES
_PATTERN = "[0-9a-f]" * 32 + ".safetensors"


@dataclass(eq=False)
class File:
    """A `with` block gives up, at its end, a hold that was taken before it."""

    path: Path
    owner: str
    nbytes: int
    when_gone: list[Callable[["File"], None]] = field(default_factory=list)
    holds: int = 1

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
                    writing = loop.run_in_executor(None, disk.append, self.path, batch, False)
                    batch, batched = [], 0
        finally:
            if writing:
                await writing
        chunks = (chunk for part in (batch, rest) for chunk in part)
        await asyncio.to_thread(disk.append, self.path, chunks, True)


class Files:
    """The directory of files, and each owner's use of it."""

    def __init__(self, settings: Settings) -> None:
        self.bytes_of: Counter[str] = Counter()
        self._count_of: Counter[str] = Counter()
        self._settings = settings
        self._directory = settings.data_dir.absolute() / "files"
        self._directory.mkdir(exist_ok=True)
        self._files: dict[str, File] = {}

    def allot(self, owner: str, nbytes: int, replacing: File | None = None) -> File:
        """Room for a new file, held once, if the owner's limits and the disk allow."""
        total = self.bytes_of[owner] + nbytes - (replacing.nbytes if replacing else 0)
        count = self._count_of[owner] + (replacing is None)
        self._settings.require("max_storage_bytes", total, "your tensors and jobs would take {}")
        self._settings.require("max_stored_files", count, "your tensors and jobs would be {} files")
        self.require_space(nbytes)
        return self._enter(f"{uuid4().hex}.safetensors", owner, nbytes)

    def require_space(self, nbytes: int) -> None:
        if not os.access(self._directory, os.W_OK):
            raise StorageError("the server cannot write to its data directory")
        free = max(shutil.disk_usage(self._directory).free - _SPARE_BYTES, 0)
        if nbytes >= free:
            raise StorageError(f"the server's disk is full: it has {format_bytes(free)} free")

    def adopt(self, name: str, owner: str, nbytes: int | None = None) -> File:
        """At start-up, hold a file that the database names. It may not be written yet."""
        if name in self._files:
            return self._files[name].hold()
        if nbytes is None:
            path = self._directory / name
            nbytes = path.stat().st_size if path.exists() else 0
        return self._enter(name, owner, nbytes)

    def sweep(self) -> None:
        """Once all are adopted, remove what interrupted uploads and deletions left behind."""
        for path in self._directory.glob(_PATTERN):
            if path.name not in self._files:
                path.unlink()

    def _enter(self, name: str, owner: str, nbytes: int) -> File:
        self.bytes_of[owner] += nbytes
        self._count_of[owner] += 1
        file = self._files[name] = File(self._directory / name, owner, nbytes, [self._remove])
        return file

    def _remove(self, file: File) -> None:
        self.bytes_of[file.owner] -= file.nbytes
        self._count_of[file.owner] -= 1
        del self._files[file.path.name]
        asyncio.get_running_loop().run_in_executor(None, _unlink, file.path)


def _unlink(path: Path) -> None:
    with suppress(OSError):  # It was never written, or else the next sweep removes it.
        path.unlink()
