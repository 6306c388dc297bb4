"""The options that `einsum`, `compile`, `plan` and `tensordot` share."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from einfold.errors import ArgumentError, OptionError

CHOICES = {
    "minimize": ("time", "flops", "size"),
    "backend": ("auto", "numpy", "cpu", "cuda"),
    "precision": ("highest", "tf32"),
    "order": ("K", "C", "F", "A"),
    "casting": ("no", "equiv", "safe", "same_kind", "unsafe"),
    "semiring": ("sum-product", "max-plus", "min-plus", "max-times", "log"),
}
_BOUNDARIES = ("zero", "clamp")


class ByLabel(dict[Any, Any]):
    """A checked option that maps labels to values. It never changes, so it can key a cache."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class Options(NamedTuple):
    """Checked options. `optimize` is checked by the order search, which knows its forms."""

    optimize: Any = "auto"
    minimize: str = "time"
    backend: str = "auto"
    precision: str = "highest"
    order: str = "K"
    casting: str = "safe"
    semiring: str = "sum-product"
    sizes: Mapping[Any, int] = ByLabel()
    boundary: str | Mapping[Any, str] = "zero"


DEFAULTS = Options()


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
        checked[name] = _READERS[name](value) if name in _READERS else value
    return Options(**checked)


def _read_sizes(sizes: Any) -> ByLabel:
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError(f"sizes must map labels to integers, not be a {type(sizes).__name__}")
    for label, size in (sizes or {}).items():
        if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= int(size) < 2**63:
            raise OptionError(f"sizes gives {label!r} the size {size!r}, which is not a length")
    return ByLabel((label, int(size)) for label, size in (sizes or {}).items())


def _read_boundary(boundary: Any) -> str | ByLabel:
    if isinstance(boundary, str) and boundary in (*_BOUNDARIES, "normalize"):
        return boundary
    if not isinstance(boundary, Mapping):
        raise OptionError(
            f"boundary must be 'zero', 'clamp', 'normalize' or a mapping, not {boundary!r}"
        )
    for label, kind in boundary.items():
        if not isinstance(kind, str) or kind not in _BOUNDARIES:
            raise OptionError(f"the boundary of {label!r} must be 'zero' or 'clamp', not {kind!r}")
    return ByLabel(boundary)


_READERS: dict[str, Callable[[Any], Any]] = {"sizes": _read_sizes, "boundary": _read_boundary}
