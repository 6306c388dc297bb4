"""Reading and writing the server's safetensors files. Everything here blocks."""

import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple
from zlib import crc32

import numpy as np

from einfold.errors import EinfoldError, StorageError
from einfold.schemas.binary import LONGEST_HEADER, PREFIX_BYTES, header_length, read_header
from einfold.schemas.forms import (
    CHUNK_BYTES,
    Chunk,
    HostTensor,
    TensorForm,
    bytes_of,
    clean_bools,
    dense_forms,
    tensor_of,
)

open_private = partial(os.open, mode=0o600)
"""An `opener` for `open`. Only the server's user can read a file that it creates."""


class FileRecord(NamedTuple):
    """What the database says of a file. Every read compares the file with it."""

    path: Path
    nbytes: int
    checksum: int
    """The CRC-32 of the whole file."""
    form: TensorForm | None
    """The form of a resident tensor. The database has none for a job's own files."""


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    """Name the cause to the client, but not the server's paths."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"the server cannot {action} its disk: {error.strerror}") from None


def make_private(path: Path) -> None:
    """Take away whatever access other users have to a file or a directory, if it exists."""
    with suppress(FileNotFoundError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & 0o700)


def sync(descriptor: int) -> None:
    """Return once what was written would survive a power cut."""
    # On macOS, fsync leaves the data in the drive's cache. Its network file systems have no more.
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def append(path: Path, chunks: Iterable[Chunk], is_last: bool, checksum: int = 0) -> int:
    """Append the chunks, and return the file's checksum, given the one so far. After the last
    chunks, the file and its name would survive a power cut."""
    with _reporting("write to"):
        with open(path, "ab", opener=open_private) as file:
            for chunk in chunks:
                file.write(chunk)
                checksum = crc32(chunk, checksum)
            if is_last:
                file.flush()
                sync(file.fileno())
        if is_last:
            sync_directory(path.parent)
    return checksum


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = crc32(chunk, checksum)
    return checksum


def is_cut_short(path: Path) -> bool:
    """Whether the file ends before its header does, or before the tensors that this describes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header, forms = _read_header(file, size)
    return forms is None or size < len(header) + sum(form.nbytes for form in forms)


def load(record: FileRecord) -> list[HostTensor]:
    """Every tensor of a file, each read straight into its array."""
    with _reporting("read"), record.path.open("rb") as file:
        header, forms = _checked_header(file, record)
        parts = [[np.empty(*each) for each in dense_forms(form)] for form in forms]
        checksum = crc32(header)
        for memory in map(bytes_of, chain(*parts)):
            for start in range(0, len(memory), CHUNK_BYTES):  # Summed while it is in cache.
                file.readinto(piece := memory[start : start + CHUNK_BYTES])
                checksum = crc32(piece, checksum)
    _require_checksum(record, checksum)
    return [tensor_of(form, list(map(clean_bools, own))) for form, own in zip(forms, parts)]


def chunks(record: FileRecord) -> Iterator[bytes]:
    """A file's bytes. If it is damaged, an error comes before the last chunk does."""
    with _reporting("read"), record.path.open("rb") as file:
        _checked_header(file, record)
        file.seek(0)
        checksum = 0
        for start in range(0, record.nbytes, CHUNK_BYTES):
            chunk = file.read(CHUNK_BYTES)
            checksum = crc32(chunk, checksum)
            if start + CHUNK_BYTES >= record.nbytes:
                _require_checksum(record, checksum)
            yield chunk


def verify(record: FileRecord) -> None:
    for _ in chunks(record):
        pass


def _read_header(file: IO[bytes], size: int) -> tuple[bytes, list[TensorForm] | None]:
    """The bytes before the data, and the forms that they give, if they can be read."""
    prefix = file.read(PREFIX_BYTES)
    length = header_length(prefix)
    text = file.read(length) if length < min(size, LONGEST_HEADER) else b""
    try:
        return prefix + text, list(read_header(text).forms.values())
    except EinfoldError:
        return prefix + text, None


def _checked_header(file: IO[bytes], record: FileRecord) -> tuple[bytes, list[TensorForm]]:
    size = os.fstat(file.fileno()).st_size
    if size != record.nbytes:
        raise _damaged(record, f"it has {size:,} bytes, not {record.nbytes:,}")
    header, forms = _read_header(file, size)
    if forms is None or len(header) + sum(form.nbytes for form in forms) != size:
        raise _damaged(record, "its header does not describe it")
    if record.form is not None and forms != [record.form]:
        raise _damaged(record, "its header and the database differ on its shape or dtype")
    return header, forms


def _require_checksum(record: FileRecord, checksum: int) -> None:
    if checksum != record.checksum:
        raise _damaged(record, "its checksum is not the one that it was written with")


def _damaged(record: FileRecord, cause: str) -> StorageError:
    return StorageError(f"the server's file {record.path.name} is damaged: {cause}")
