"""Compiled kernels on disk, shared by a user's processes, within a bound."""

import zlib
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from einfold.native.store import cache_folder, keep, read_kept

# A name's first digit picks one of 16 folders, so a write has only a part of the files to sort.
_BYTES_PER_FOLDER = 2**22  # Some 700 kernels.


def path_for(key: str) -> Path:
    """The path of a kernel's file. `key` must hold everything that its code depends on."""
    name = sha256(key.encode()).hexdigest()
    return cache_folder() / "cuda-1" / name[0] / name


def read(path: Path) -> bytes | None:
    """Returns None if the file is missing or damaged."""
    with suppress(OSError, zlib.error):
        return zlib.decompress(read_kept(path))
    return None


def write(path: Path, code: bytes) -> None:
    """Keep the code, at the expense of the files that were used longest ago."""
    with suppress(OSError):  # With nowhere to write, each process compiles for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        keep(path, zlib.compress(code), _BYTES_PER_FOLDER)
