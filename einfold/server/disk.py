"""Reading and writing the server's safetensors files. Everything here blocks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from einfold.errors import EinfoldError, StorageError
from einfold.schemas.binary import PREFIX_BYTES, header_length, read_header
from einfold.schemas.forms import CHUNK_BYTES, Chunk, HostArray, bytes_of, clean_bools


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    """Name the cause to the client, but not the server's paths."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"the server cannot {action} its disk: {error.strerror}") from None


def append(path: Path, chunks: Iterable[Chunk], is_last: bool) -> None:
    """After the last chunks, the file and its name would survive a power cut."""
    with _reporting("write to"):
        with path.open("ab") as file:
            file.writelines(chunks)
            if is_last:
                file.flush()
                os.fsync(file.fileno())
        if is_last:
            directory = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)


def require_size(path: Path, nbytes: int) -> None:
    with _reporting("read"):
        size = path.stat().st_size
    if size != nbytes:
        raise _damaged(path)


def load(path: Path) -> list[HostArray]:
    """Every tensor of a file, each read straight into its array."""
    with _reporting("read"), path.open("rb") as file:
        length = min(header_length(file.read(PREFIX_BYTES)), path.stat().st_size)
        try:
            forms = read_header(file.read(length)).forms.values()
        except EinfoldError:
            raise _damaged(path) from None
        require_size(path, PREFIX_BYTES + length + sum(form.nbytes for form in forms))
        arrays = [np.empty(*form) for form in forms]
        for array in arrays:
            file.readinto(bytes_of(array))
    return list(map(clean_bools, arrays))


def read_chunk(path: Path, offset: int) -> bytes:
    with _reporting("read"), path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), CHUNK_BYTES, offset)


def _damaged(path: Path) -> StorageError:
    return StorageError(f"the server's file {path.name} is damaged")
