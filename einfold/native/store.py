"""Object files: built once per machine, in this process or another, and kept on disk."""

import fcntl
import os
import re
import sys
import zlib
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import BinaryIO, NamedTuple

import llvmlite

from einfold.lazy import loading
from einfold.log import log

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"\nfrom (einfold[\w.]*) import (\([^)]*|.*)")
_CHECKSUM_BYTES = 4
_MOST_BYTES = 2**26  # Every kernel and planner of several versions.
_BLOCK_BYTES = 2**12  # The least that a file counts for, so that empty locks are bounded too.
_IN_BACKGROUND = """
import gc, os, sys
gc.disable()
os.nice(10)
from einfold.native.store import ObjectFile
ObjectFile(sys.argv[1], tuple(sys.argv[2:])).build()
"""


def cache_folder() -> Path:
    """Where compiled code is kept between processes."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("EINFOLD_CACHE_DIR") or Path(user_cache, "einfold"))


def read_kept(path: Path) -> bytes:
    """Read a file of a cache, and mark it as used if the folder can be written."""
    with suppress(OSError):
        os.utime(path)
    return path.read_bytes()


def keep(path: Path, data: bytes, most_bytes: int) -> None:
    """Add a file to a folder of at most so many bytes, where those used longest ago make room.
    No reader sees the file in part, and a failure, as on a full disk, leaves nothing of it."""
    unfinished = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    facts, total = {other: other.stat() for other in path.parent.iterdir()}, 0
    for other in sorted(facts, key=lambda other: -facts[other].st_mtime_ns):
        total += max(facts[other].st_size, _BLOCK_BYTES)
        if total > most_bytes:
            other.unlink(missing_ok=True)


class ObjectFile(NamedTuple):
    """The machine code that `build(*arguments)` in the module `builder` returns."""

    builder: str
    arguments: tuple[str, ...] = ()
    """One that names a module of einfold counts among the sources."""

    def stored(self) -> bytes | None:
        """The code, if an earlier build has left it whole. LLVM aborts on a damaged file."""
        with suppress(OSError):
            data = read_kept(self._path())
            code = data[_CHECKSUM_BYTES:]
            return code if code and data[:_CHECKSUM_BYTES] == _checksum(code) else None
        return None

    def build(self) -> bytes:
        """Build it in this process. With nowhere to write, each process must."""
        began = perf_counter()
        with loading():
            code: bytes = import_module(self.builder).build(*self.arguments)
        log("compiled", perf_counter() - began, self)
        with suppress(OSError):
            keep(self._path(), _checksum(code) + code, _MOST_BYTES)
        return code

    def wait(self) -> bytes:
        """The code: from the disk, from the process that is building it, or else built here."""
        if (code := self.stored()) is None:
            with loading(), suppress(OSError), self._lock() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                code = self.stored() or self.build()
        return code or self.build()

    def build_in_background(self) -> bool:
        """Start a process that builds it, unless one is at it, and return whether one is now.
        That may outlive this one, so that a machine that only runs short scripts gets the code."""
        if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name:
            return False  # The executable is some application, which must not be started again.
        command = [sys.executable, "-P", "-c", _IN_BACKGROUND, self.builder, *self.arguments]
        try:
            with loading(), self._lock() as lock:
                import subprocess

                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                subprocess.run(
                    ["/bin/sh", "-c", '"$@" &', "sh", *command],  # It is no child to wait for.
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [_ROOT, *sys.path]))},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def wait_for_builder(self) -> None:
        with suppress(OSError), self._lock() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do if a fork has copied the file.

    def __str__(self) -> str:
        return "-".join([self.builder.split(".")[-2], *self.arguments])

    def _path(self) -> Path:
        modules = (name for name in (self.builder, *self.arguments) if name.startswith("einfold."))
        return cache_folder() / "cpu" / f"{self}-{_digest(*modules)}.o"

    def _lock(self) -> BinaryIO:
        self._path().parent.mkdir(parents=True, exist_ok=True)
        return self._path().with_suffix(".lock").open("ab")


@cache
def _digest(*modules: str) -> str:
    """It stands for the versions, and for every source from which a constant could come."""
    seen, checksums = set(modules), []
    waiting = list(modules)
    while waiting:
        checksum, imported = _read(waiting.pop())
        checksums.append(checksum)
        waiting += sorted(imported - seen)
        seen |= imported
    versions = f"{llvmlite.__version__} {sys.version} {sys.platform} {os.uname().machine}"
    return _checksum(b"".join([versions.encode(), *checksums])).hex()


@cache
def _read(module: str) -> tuple[bytes, frozenset[str]]:
    """The checksum of a module's source, and the modules of einfold that it imports."""
    with open(f"{_ROOT}/{module.replace('.', '/')}.py", "rb") as file:
        source = file.read()
    imported = set()
    # The imports come before the first gap of two lines, as the formatter lays a file out.
    for owner, names in _IMPORT.findall(source.partition(b"\n\n\n")[0]):
        if _is_package(owner):
            imported |= {b"%s.%s" % (owner, name) for name in re.findall(rb"\w+", names)}
        else:
            imported.add(owner)
    return _checksum(source), frozenset(name.decode() for name in imported)


@cache
def _is_package(name: bytes) -> bool:
    """A folder alone is not one: a package that became a module can leave its bytecode behind."""
    return os.path.isfile(f"{_ROOT}/{name.decode().replace('.', '/')}/__init__.py")


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
