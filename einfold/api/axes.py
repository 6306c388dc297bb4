"""`tensordot` and `transpose`: einsum for callers who count axes, as other libraries do."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import index, itemgetter
from typing import Any, NamedTuple

import numpy as np

from einfold.adapters.dispatch import stand_in_for, with_shapes
from einfold.api.einsum import einsum
from einfold.errors import ArgumentError, ShapeError

_FIRST_LETTER = 0x100  # From here on every code point is a label.


class _Pairing(NamedTuple):
    equation: str
    axes: tuple[list[int], list[int]]
    a_sizes: Callable[[tuple[int, ...]], Any]
    b_sizes: Callable[[tuple[int, ...]], Any]


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """Sum products over paired axes, as `numpy.tensordot` does. It takes `einsum`'s options."""
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        a, b = with_shapes((a, b))
    try:
        equation, paired, a_sizes, b_sizes = _pairing(a.ndim, b.ndim, axes)
    except TypeError:  # Lists cannot key the cache.
        equation, paired, a_sizes, b_sizes = _pairing(a.ndim, b.ndim, _read_pair(axes))
    if a_sizes(a.shape) != b_sizes(b.shape):  # Unlike einsum, it does not broadcast.
        sizes = [[array.shape[n] for n in own] for array, own in zip((a, b), paired)]
        raise ShapeError(
            f"axes {paired[0]} of operand 0 have sizes {sizes[0]}, "
            f"but axes {paired[1]} of operand 1 have sizes {sizes[1]}"
        )
    result = einsum(equation, a, b, **options)
    return np.asarray(result) if isinstance(result, np.generic) else result


def transpose(a: Any, axes: Any = None) -> Any:
    """A view with its axes permuted, as `numpy.transpose` gives."""
    if type(a) is np.ndarray:
        try:
            return a.transpose(axes)
        except (TypeError, ValueError):
            pass  # What follows names the mistake.
    array = a if isinstance(a, np.ndarray) else with_shapes((a,))[0]  # A subclass stays one.
    order = range(array.ndim)[::-1] if axes is None else _in_range(_read_axes(axes), array.ndim)
    if len(order) != array.ndim:
        raise ShapeError(f"axes {order} do not name all {array.ndim} axes of the operand")
    if not isinstance(a, np.ndarray) and stand_in_for([a]):
        return einsum(f"{_letters(range(a.ndim))}->{_letters(order)}", a)
    return array.transpose(tuple(order))


@lru_cache(maxsize=2048, typed=True)
def _pairing(a_rank: int, b_rank: int, axes: Any) -> _Pairing:
    a_given, b_given = _read_pair(axes)
    a_axes, b_axes = _in_range(a_given, a_rank), _in_range(b_given, b_rank)
    if len(a_axes) != len(b_axes):
        raise ShapeError(f"axes {a_axes} of operand 0 cannot pair with axes {b_axes} of operand 1")
    shared = dict(zip(b_axes, a_axes))
    left, right = range(a_rank), [shared.get(n, a_rank + n) for n in range(b_rank)]
    output = [label for label in (*left, *right) if label not in a_axes]
    equation = f"{_letters(left)},{_letters(right)}->{_letters(output)}"
    # The empty slice stands in where no axis is paired.
    a_sizes, b_sizes = (itemgetter(slice(0), *own) for own in (a_axes, b_axes))
    return _Pairing(equation, (a_axes, b_axes), a_sizes, b_sizes)


def _read_pair(axes: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    try:
        count = index(axes)
    except TypeError:
        try:
            a_axes, b_axes = axes
        except (TypeError, ValueError):
            raise ArgumentError("axes must be a count, or a pair of sequences of axes") from None
        return _read_axes(a_axes), _read_axes(b_axes)
    if count < 0:
        raise ShapeError(f"axes={count} is negative")
    return tuple(range(-count, 0)), tuple(range(count))


def _read_axes(axes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(index, axes)) if hasattr(axes, "__iter__") else (index(axes),)
    except TypeError:
        raise ArgumentError(f"axes must be integers, not {axes!r}") from None


def _in_range(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(set(found)) < len(axes):
        raise ShapeError(f"axes {list(axes)} are not distinct axes of an operand with {rank}")
    return found


def _letters(labels: Sequence[int]) -> str:
    return "".join([chr(_FIRST_LETTER + label) for label in labels])
