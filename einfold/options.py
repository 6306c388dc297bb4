"""The options that `einsum`, `compile`, `plan` and `tensordot` share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from einfold.errors import ArgumentError, OptionError

CHOICES = {
    "minimize": ("time", "flops", "size"),
    "backend": ("auto", "numpy", "cpu", "cuda"),
    "precision": ("highest", "tf32"),
    "order": ("K", "C", "F", "A"),
    "casting": ("no", "equiv", "safe", "same_kind", "unsafe"),
}


class Options(NamedTuple):
    """Checked options. `optimize` is checked by the order search, which knows its forms."""

    optimize: Any = "auto"
    minimize: str = "time"
    backend: str = "auto"
    precision: str = "highest"
    order: str = "K"
    casting: str = "safe"


def read_options(given: Mapping[str, Any]) -> Options:
    """Check keyword arguments and fill in the defaults."""
    checked = {}
    for name, value in given.items():
        if name not in Options._fields:
            raise ArgumentError(
                f"unknown option {name!r}; the options are {', '.join(Options._fields)}"
            )
        if name == "order":  # NumPy takes either case, and None.
            value = value.upper() if isinstance(value, str) else "K" if value is None else value
        if name in CHOICES and not (isinstance(value, str) and value in CHOICES[name]):
            choices = ", ".join(map(repr, CHOICES[name]))
            raise OptionError(f"{name} must be one of {choices}, not {given[name]!r}")
        checked[name] = value
    return Options(**checked)
