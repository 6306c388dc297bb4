"""The names of resident tensors and of jobs."""

import reprlib
from typing import Any, NamedTuple

from einfold.errors import RequestError

LONGEST_NAME = 200
KEY_HEADER = "idempotency-key"
"""Names one submission of a job, so that sending it twice makes one job."""


class Reference(NamedTuple):
    """A resident tensor, as a request names it."""

    name: str
    owner: str | None = None
    """None stands for whoever sends the request."""

    def as_json(self) -> dict[str, str]:
        return {"ref": self.name} | ({} if self.owner is None else {"owner": self.owner})


def checked_name(name: Any, named: str = "a tensor") -> str:
    """The name, if it is printable text that a URL can carry unchanged."""
    if not (
        isinstance(name, str)
        and 0 < len(name) <= LONGEST_NAME
        and name.isprintable()
        and "\N{REPLACEMENT CHARACTER}" not in name
        and {".", ".."}.isdisjoint(name.split("/"))
    ):
        raise RequestError(
            f"{reprlib.repr(name)} cannot name {named}: a name is 1 to {LONGEST_NAME} printable "
            "characters, with no '.' or '..' alone or between slashes"
        )
    return name
