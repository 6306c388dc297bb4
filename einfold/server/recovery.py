"""At start-up, compare the files with the database, and bring an earlier format up to date.

A file is named `*.partial` until the database records it. So one named `*.safetensors` that the
database lacks was once acknowledged to a client, and it is the database that has lost something.
"""

import json
import logging
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any

from einfold.errors import StorageError
from einfold.server import disk

FILES = "files"
FINISHED = ".safetensors"
UNFINISHED = ".partial"
STEM_PATTERN = "[0-9a-f]" * 32

_log = logging.getLogger("einfold")
_Read = Callable[[str], Iterator[Any]]


def require_recorded(directory: Path, recorded: Set[str]) -> None:
    """Refuse to start if there is a finished file that is not among those `recorded`."""
    paths, listing = _unrecorded(directory, recorded), directory / "unrecorded.txt"
    if not paths:
        return listing.unlink(missing_ok=True)
    with open(listing, "w", opener=disk.open_private) as file:
        file.writelines(f"{path.absolute()}\n" for path in paths)
    raise StorageError(
        f"{directory / 'einfold.sqlite'} has no record of {len(paths):,} file(s) in "
        f"{directory / FILES}, so it is missing, empty or out of date, as when einfold.sqlite-wal "
        "is lost. Nothing was deleted. Restore the database from a backup, or start without those "
        f"files by moving them elsewhere: {listing} lists them, and each is a safetensors file"
    )


def set_aside_leftovers(directory: Path, read: _Read, has_log: bool) -> None:
    """Move what version 1 left of interrupted uploads and deletions to `unclaimed/`.

    That version has no record of them. A file that it does not name is taken for one if the server
    was killed and its `-wal` log is still there, or else if the file is plainly unfinished.
    """
    named, unfinished = _named_files(read)
    for path in _unrecorded(directory, named):
        if has_log or path.name in unfinished or disk.is_cut_short(path):
            (aside := directory / "unclaimed").mkdir(mode=0o700, exist_ok=True)
            disk.make_private(path)
            fields = {"file": str(path.rename(aside / path.name))}
            disk.sync_directory(path.parent)
            _log.warning("set aside a file that no tensor or job names", extra={"fields": fields})


def missing_checksums(directory: Path, read: _Read, recorded: Set[str]) -> dict[str, int]:
    """The checksums of the files that version 1 wrote, by name. A file that was absent at the
    upgrade gets its checksum at the first start after it is restored."""
    paths = _unrecorded(directory, recorded)
    require_recorded(directory, recorded | _named_files(read)[0] if paths else recorded)
    if paths:
        _log.info("taking checksums of files", extra={"fields": {"files": len(paths)}})
    for path in paths:
        disk.make_private(path)
    return {path.name: disk.checksum_of(path) for path in paths}


def _named_files(read: _Read) -> tuple[set[str], set[str]]:
    """The files that tensors and jobs hold, and the results that jobs never finished or gave up."""
    named, unfinished = {name for (name,) in read("SELECT file FROM tensors")}, set[str]()
    for status_json, work_json in read("SELECT status, work FROM jobs"):
        status = json.loads(status_json)
        (named if status["state"] == "done" else unfinished).add(status["result_file"])
        named.update(dict(json.loads(work_json)["operands"] if work_json else ()))
    return named, unfinished


def _unrecorded(directory: Path, recorded: Set[str]) -> list[Path]:
    paths = (directory / FILES).glob(STEM_PATTERN + FINISHED)
    return sorted(path for path in paths if path.name not in recorded)
