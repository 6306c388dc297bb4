"""The limits on memory and processor time that Linux's control groups put on this process.

Containers, Slurm and systemd set them, in version 1 or 2 of the interface, and on the process's
own group or on any above it. The tightest one holds.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path("/")
"""Where `proc` and `sys` are."""

_OCTAL = re.compile(r"\\([0-7]{3})")  # As mountinfo writes a space in a path.
_UNLIMITED = 2**62  # Version 1 writes "no limit" as a number near 2**63.


class MemoryLimit(NamedTuple):
    """One group's limit and its use, in bytes."""

    limit: int
    used: int
    """The memory of the group's processes, without the page cache, which is given up as needed."""


def memory_limits() -> list[MemoryLimit]:
    """The limit and the use of each group that has a limit."""
    limits = []
    for group in _groups(ROOT, "memory"):
        stat = _words(group / "memory.stat")
        counts = dict(zip(stat[::2], stat[1::2]))
        used = sum(int(counts.get(key, 0)) for key in ("anon", "total_rss"))
        # Past memory.high a process is slowed to a crawl. The last number covers groups above the
        # mount, which a container under version 1 cannot see.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        given = [word for name in names for word in _words(group / name)]
        given.append(counts.get("hierarchical_memory_limit", ""))
        limit = min((int(word) for word in given if word.isdecimal()), default=_UNLIMITED)
        if limit < _UNLIMITED:
            limits.append(MemoryLimit(limit, used))
    return limits


def core_limits() -> list[int]:
    """The cores' worth of time, rounded up, for each group that has a quota."""
    limits = []
    for group in _groups(ROOT, "cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        with suppress(ValueError):  # Without a quota, version 2 says "max" and version 1 says -1.
            quota, period = (int(word) for name in names for word in _words(group / name))
            if quota > 0 and period > 0:
                limits.append(-(-quota // period))
    return limits


@cache
def _groups(root: Path, controller: str) -> list[Path]:
    """The folders of the process's group and of those above it, as far as they are mounted."""
    own: dict[str, PurePosixPath] = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    groups = []
    for key, top, mount in _mounts(root, controller):
        if key in own:
            # The group is outside the mount if the process has moved to another namespace.
            is_inside = own[key].is_relative_to(top) and ".." not in own[key].parts
            below = own[key].relative_to(top) if is_inside else PurePosixPath()
            groups += [mount / each for each in (below, *below.parents)]
    return groups


def _mounts(root: Path, controller: str) -> Iterator[tuple[str, str, Path]]:
    """Each mount's key in /proc/self/cgroup, the group at its top, and its folder."""
    for line in _text(root / "proc/self/mountinfo").splitlines():
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] == "cgroup2" or (system[0] == "cgroup" and controller in system[2].split(",")):
            top, folder = (_OCTAL.sub(lambda m: chr(int(m[1], 8)), each) for each in place[3:5])
            yield "" if system[0] == "cgroup2" else controller, top, root / folder.lstrip("/")


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
