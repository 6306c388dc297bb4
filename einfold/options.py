"""The options that `einsum`, `compile`, `plan` and `tensordot` share."""

import re
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from math import inf, log10
from numbers import Integral, Real
from typing import Any, NamedTuple

from einfold.errors import ArgumentError, OptionError
from einfold.progress import Progress

CHOICES = {
    "minimize": ("time", "flops", "size"),
    "backend": ("auto", "numpy", "cpu", "cuda"),
    "precision": ("auto", "highest", "tf32", "half"),
    "order": ("K", "C", "F", "A", "any"),
    "casting": ("no", "equiv", "safe", "same_kind", "unsafe"),
    "semiring": ("sum-product", "max-plus", "min-plus", "max-times", "log"),
}
FACTORS = ("alpha", "beta")
# A larger limit counts as this one, since the searches compute in floats, which end at 2**1024.
_LARGEST_COUNT = 2**960
_LONGEST_SECONDS = 2**31 - 1  # 68 years, and the most that every system's timers take.
_BOUNDARIES = ("zero", "clamp")
_BYTES = re.compile(r"(\d+\.?\d*|\.\d+)(e\+?\d\d?)? *(?:([kmgtp])(i?))?b?", re.ASCII)


class ByLabel(dict[Any, Any]):
    """A checked option that maps labels to values. It never changes, so it can key a cache."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class Options(NamedTuple):
    """Checked options. `optimize` is checked by the order search, which knows its forms."""

    optimize: Any = "auto"
    minimize: str = "time"
    backend: str = "auto"
    precision: str = "auto"
    order: str = "K"
    casting: str = "safe"
    semiring: str = "sum-product"
    sizes: Mapping[Any, int] = ByLabel()
    boundary: str | Mapping[Any, str] = "zero"
    time_limit: float | None = None
    seed: int = 0
    memory_limit: int | None = None
    max_size: int | None = None
    executor: Any = None
    progress: Progress = False
    conjugate: tuple[int, ...] = ()

    @property
    def is_watched(self) -> bool:
        """Whether it holds a cluster or a callback, which no cache should keep alive."""
        return self.executor is not None or self.progress is not False


DEFAULTS = Options()
NO_OPTIONS = ByLabel()


def read_options(given: Mapping[str, Any]) -> Options:
    """Check keyword arguments and fill in the defaults."""
    checked = {}
    for name, value in given.items():
        if name in FACTORS:
            raise ArgumentError(f"{name} is given to each call of einsum or of a Contraction")
        if name not in Options._fields:
            raise ArgumentError(
                f"unknown option {name!r}; the options are {', '.join(Options._fields)}"
            )
        if name == "order" and (value is None or isinstance(value, str)) and value != "any":
            value = "K" if value is None else value.upper()  # NumPy takes either case, and None.
        if name in CHOICES and not (isinstance(value, str) and value in CHOICES[name]):
            choices = ", ".join(map(repr, CHOICES[name]))
            raise OptionError(f"{name} must be one of {choices}, not {shown(given[name])}")
        checked[name] = _READERS[name](value) if name in _READERS else value
    return Options(**checked)


class _Short(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python prints 4,300 digits at most."""
        return repr(x) if x.bit_length() <= 128 else f"about {'-' * (x < 0)}1e{log10(abs(x)):.0f}"


shown = _Short().repr
"""A user's value for a message, in a few dozen characters."""


def _read_sizes(sizes: Any) -> ByLabel:
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError(f"sizes must map labels to integers, not be a {type(sizes).__name__}")
    for label, size in (sizes or {}).items():
        if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= int(size) < 2**63:
            raise OptionError(
                f"sizes gives {label!r} the size {shown(size)}, which is not a length"
            )
    return ByLabel((label, int(size)) for label, size in (sizes or {}).items())


def _read_boundary(boundary: Any) -> str | ByLabel:
    if isinstance(boundary, str) and boundary in (*_BOUNDARIES, "normalize"):
        return boundary
    if not isinstance(boundary, Mapping):
        raise OptionError(
            f"boundary must be 'zero', 'clamp', 'normalize' or a mapping, not {shown(boundary)}"
        )
    for label, kind in boundary.items():
        if not isinstance(kind, str) or kind not in _BOUNDARIES:
            raise OptionError(
                f"the boundary of {label!r} must be 'zero' or 'clamp', not {shown(kind)}"
            )
    return ByLabel(boundary)


def _read_conjugate(positions: Any) -> tuple[int, ...]:
    if not isinstance(positions, list | tuple | set | frozenset) or not all(
        isinstance(at, Integral) and not isinstance(at, bool) for at in positions
    ):
        raise ArgumentError(
            f"conjugate must list operands' positions, such as [0], not be {shown(positions)}"
        )
    if len(set(positions)) < len(positions):
        raise OptionError(f"conjugate names an operand twice: {shown(positions)}")
    return tuple(sorted(map(int, positions)))


def _read_positive(name: str, unit: str, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ArgumentError(f"{name} must be a number of {unit}, not {shown(value)}")
    if value <= 0 or not value < inf:
        raise OptionError(f"{name} must be positive and finite, not {shown(value)}")
    return value


def _read_count(name: str, unit: str, value: Any) -> int | None:
    if _read_positive(name, unit, value) is None:
        return None
    return min(max(int(value), 1), _LARGEST_COUNT)


def read_seconds(name: str, seconds: Any) -> float | None:
    """A positive time, or None for no limit."""
    seconds = _read_positive(name, "seconds", seconds)
    return None if seconds is None else float(min(seconds, _LONGEST_SECONDS))


def _read_memory_limit(limit: Any) -> int | None:
    if isinstance(limit, str):
        match = _BYTES.fullmatch(limit.strip().lower())
        if not match:
            raise OptionError(
                "memory_limit must be a number of bytes, or a size such as '2GiB' or '500 MB', "
                f"not {shown(limit)}"
            )
        digits, exponent, prefix, is_binary = match.groups("")
        power = "kmgtp".index(prefix) + 1 if prefix else 0
        limit = float(digits + exponent) * (1024 if is_binary else 1000) ** power
    return _read_count("memory_limit", "bytes", limit)


def _read_seed(seed: Any) -> int:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
        raise ArgumentError(f"seed must be an integer, not {shown(seed)}")
    if int(seed or 0) < 0:
        raise OptionError(f"seed must not be negative, but is {shown(seed)}")
    return int(seed or 0)


def _read_executor(executor: Any) -> Any:
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise ArgumentError(
            "executor must be a concurrent.futures Executor or a dask.distributed Client, "
            f"not a {type(executor).__name__}"
        )
    return executor


def _read_progress(progress: Any) -> Progress:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise ArgumentError(
            f"progress must be True or a function of (done, total), not {shown(progress)}"
        )
    return False if progress is None else progress


_READERS: dict[str, Callable[[Any], Any]] = {
    "sizes": _read_sizes,
    "boundary": _read_boundary,
    "time_limit": partial(read_seconds, "time_limit"),
    "seed": _read_seed,
    "memory_limit": _read_memory_limit,
    "max_size": partial(_read_count, "max_size", "elements"),
    "executor": _read_executor,
    "progress": _read_progress,
    "conjugate": _read_conjugate,
}
