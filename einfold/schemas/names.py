"""The names of resident tensors."""

import reprlib
from typing import Any

from einfold.errors import RequestError

LONGEST_NAME = 200


def checked_name(name: Any) -> str:
    """The name, if it is printable text that a URL can carry unchanged."""
    if not (
        isinstance(name, str)
        and 0 < len(name) <= LONGEST_NAME
        and name.isprintable()
        and "\N{REPLACEMENT CHARACTER}" not in name
        and {".", ".."}.isdisjoint(name.split("/"))
    ):
        raise RequestError(
            f"{reprlib.repr(name)} cannot name a tensor: a name is 1 to {LONGEST_NAME} printable "
            "characters, with no '.' or '..' alone or between slashes"
        )
    return name
