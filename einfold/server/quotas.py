"""How much of the disk each owner has used, and whether they may have more."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from einfold.errors import OverloadError
from einfold.planner.render import format_bytes
from einfold.server.settings import Settings


class Charge(NamedTuple):
    """What one file costs one owner."""

    owner: str
    nbytes: int = 0
    files: int = 0
    passing_bytes: int = 0
    """Bytes that are on disk only until some work ends, as when a replacement is being written
    beside the old value, or a request still reads a tensor that was deleted."""


class Quotas:
    """Owners are charged for what will stay. What is passing has as much room again."""

    def __init__(self, settings: Settings) -> None:
        self.bytes_of: Counter[str] = Counter()
        self._files_of: Counter[str] = Counter()
        self._passing_of: Counter[str] = Counter()
        self._charges: dict[Hashable, Sequence[Charge]] = {}
        self._settings = settings

    def require(self, charge: Charge) -> None:
        """Raise unless the owner can take this on."""
        settings, (owner, nbytes, files, passing_bytes) = self._settings, charge
        if nbytes:
            total = self.bytes_of[owner] + nbytes
            settings.require("max_storage_bytes", total, "your tensors and jobs would take {}")
        if files:
            count = self._files_of[owner] + files
            settings.require("max_stored_files", count, "your tensors and jobs would be {} files")
        passing = self._passing_of[owner]
        if passing and passing + passing_bytes > settings.max_storage_bytes:
            raise OverloadError(
                f"your requests and jobs have {format_bytes(passing)} of tensors that are being "
                "replaced or were deleted, and max_storage_bytes leaves no room until they end",
                "max_storage_bytes",
            )

    def charge(self, file: Hashable, charges: Sequence[Charge]) -> None:
        """Replace what a file costs."""
        for sign, listed in ((-1, self._charges.pop(file, ())), (1, charges)):
            for owner, nbytes, files, passing_bytes in listed:
                self.bytes_of[owner] += sign * nbytes
                self._files_of[owner] += sign * files
                self._passing_of[owner] += sign * passing_bytes
        if charges:
            self._charges[file] = charges


def claim(owner: str, nbytes: int, replaced_bytes: int | None) -> Charge:
    """The charge for a file that is being written. A replacement costs only what it adds."""
    freed = min(nbytes, replaced_bytes or 0)
    return Charge(owner, nbytes - freed, int(replaced_bytes is None), freed)
