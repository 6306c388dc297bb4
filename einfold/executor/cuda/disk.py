"""Compiled kernels on disk, shared by a user's processes, within a bound."""

import os
import zlib
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from einfold.native.store import cache_folder, write_whole

# A name's first digit picks one of 16 folders, so a write has only a part of the files to sort.
_BYTES_PER_FOLDER = 2**22  # Some 700 kernels.


def path_for(key: str) -> Path:
    """The path of a kernel's file. `key` must hold everything that its code depends on."""
    name = sha256(key.encode()).hexdigest()
    return cache_folder() / "cuda-1" / name[0] / name


def read(path: Path) -> bytes | None:
    """Returns None if the file is missing or damaged."""
    code = None
    with suppress(OSError, zlib.error):
        code = zlib.decompress(path.read_bytes())
        os.utime(path)
    return code


def write(path: Path, code: bytes) -> None:
    """Keep the code, at the expense of the files that were used longest ago."""
    with suppress(OSError):  # With nowhere to write, each process compiles for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, zlib.compress(code))
        facts = {other: other.stat() for other in path.parent.iterdir()}
        total = 0
        for other in sorted(facts, key=lambda other: -facts[other].st_mtime_ns):
            total += facts[other].st_size
            if total > _BYTES_PER_FOLDER:
                other.unlink(missing_ok=True)
