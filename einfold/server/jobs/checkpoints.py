"""Checkpoints: what a job has done so far, from which it goes on after a restart.

Each is a safetensors file. The job's worker writes it and tells the server, which records its
checksum and only then removes the one before. So a kill at any moment leaves one whole.
"""

import asyncio
import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from secrets import token_hex
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from einfold.errors import DTypeError, StorageError
from einfold.executor.backend import Array
from einfold.executor.devices import move
from einfold.schemas.binary import decode, encode
from einfold.server import disk
from einfold.server.files import SPARE_BYTES

_log = logging.getLogger("einfold.jobs")
_VERSION = 1
_RUN_PER_SAVE = 20  # Saving takes at most about a twentieth of a job's time.


class Checkpoint(NamedTuple):
    """What the database says of a checkpoint. It has only JSON's types."""

    file: str
    nbytes: int
    checksum: int
    fraction: str
    """The share of the job's work that it holds, exactly, as in `"23/275"`."""


class Saved(NamedTuple):
    """What a checkpoint holds."""

    facts: dict[str, Any]
    """In JSON's types."""
    arrays: dict[str, Array]


class JournalSetup(NamedTuple):
    """What the server tells a worker about its job's checkpoints."""

    folder: Path
    job_id: str
    last: Checkpoint | None
    seconds: float
    """The time between checkpoints, unless they are slow to write."""
    result_bytes: int
    """Disk space that a checkpoint must leave."""


class Journal:
    """A worker's way to report on its job, and to save and restore its state."""

    def __init__(self, setup: JournalSetup, send: Callable[[Fraction | Checkpoint], None]) -> None:
        self._setup, self._send = setup, send
        self._due = monotonic() + setup.seconds
        self.report(Fraction(setup.last.fraction if setup.last else 0))

    def report(self, fraction: Fraction) -> None:
        self._fraction = fraction
        self._send(fraction)

    def restore(self) -> Saved:
        """What the last checkpoint holds, or else nothing. The arrays are mapped, and read-only."""
        if last := self._setup.last:
            arrays, content = decode(np.memmap(self._setup.folder / last.file, mode="r").data)
            if content.get("checkpoint") == _VERSION:
                return Saved(content["facts"], arrays)
        return Saved({}, {})

    def is_due(self) -> bool:
        return monotonic() >= self._due

    def save(self, saved: Saved) -> None:
        """Write a checkpoint of the work that was last reported. If it cannot be written, the job
        goes on without it."""
        folder, job_id, _, seconds, result_bytes = self._setup
        began, path = monotonic(), folder / f"{job_id}-{token_hex(8)}.safetensors"
        try:
            on_host = {key: move(array, None) for key, array in saved.arrays.items()}
            file = encode(on_host, {"checkpoint": _VERSION, "facts": saved.facts})
            if file.nbytes + result_bytes + SPARE_BYTES < shutil.disk_usage(folder).free:
                checksum = disk.append(path, file.chunks(), True)
                self._send(Checkpoint(path.name, file.nbytes, checksum, str(self._fraction)))
        except (OSError, DTypeError):
            path.unlink(missing_ok=True)
        self._due = monotonic() + max(seconds, _RUN_PER_SAVE * (monotonic() - began))


class CheckpointFolder:
    """The server's side: the folder, and which files in it are still of use."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir.absolute() / "checkpoints"
        self.path.mkdir(mode=0o700, exist_ok=True)

    async def if_sound(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """The checkpoint, unless its file is missing or damaged."""
        if checkpoint:
            name, nbytes, checksum, _ = checkpoint
            try:
                record = disk.FileRecord(self.path / name, nbytes, checksum, None)
                await asyncio.to_thread(disk.verify, record)
            except StorageError as error:
                fields = {"file": name, "cause": str(error)}
                _log.warning(
                    "a checkpoint is lost, so its job starts again", extra={"fields": fields}
                )
                return None
        return checkpoint

    def remove(self, prefix: str, keep: Iterable[Checkpoint | None] = ()) -> None:
        """Remove the files whose names start so. A job's start with its id."""
        kept = {each.file for each in keep if each}
        with suppress(OSError):  # The next start-up tries again.
            for path in self.path.glob(f"{prefix}*"):
                if path.name not in kept:
                    path.unlink(missing_ok=True)
