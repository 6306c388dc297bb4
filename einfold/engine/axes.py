"""Counted axes as equations. These depend on ranks and axes alone, never on sizes."""

from collections.abc import Callable, Sequence
from operator import index, itemgetter
from typing import Any, NamedTuple

import numpy as np

from einfold.cache import MIB, Cache, on_release
from einfold.errors import ArgumentError, ShapeError
from einfold.options import shown
from einfold.planner.bind import MOST_AXES, Shape

_FIRST_LETTER = 0x100  # From here on every code point is a label.
_PAIRING_BYTES, _AXIS_BYTES = 1024, 64


class PairedAxes(NamedTuple):
    equation: str
    axes: tuple[list[int], list[int]]
    a_sizes: Callable[[Shape], Any]
    """This picks the paired axes' lengths from the first operand's shape."""
    b_sizes: Callable[[Shape], Any]

    def equation_for(self, a_shape: Shape, b_shape: Shape) -> str:
        """It raises unless the paired axes have equal sizes. Unlike einsum's, none broadcasts."""
        if self.a_sizes(a_shape) != self.b_sizes(b_shape):
            sizes = [[shape[n] for n in own] for shape, own in zip((a_shape, b_shape), self.axes)]
            raise ShapeError(
                f"axes {self.axes[0]} of operand 0 have sizes {sizes[0]}, "
                f"but axes {self.axes[1]} of operand 1 have sizes {sizes[1]}"
            )
        return self.equation


_known: Cache[Any, PairedAxes] = Cache(4 * MIB)
on_release(_known.clear)


def pair_axes(a_rank: int, b_rank: int, axes: Any) -> PairedAxes:
    """What `tensordot` does with operands of these ranks."""
    key = (a_rank, b_rank, axes, type(axes))  # By its type, 2.0 is not taken for 2.
    try:
        paired = _known.get(key)
    except TypeError:  # Lists cannot key the cache.
        return pair_axes(a_rank, b_rank, _read_pair(axes))
    if paired is None:
        paired = _paired(a_rank, b_rank, axes)
        _known.put(key, paired, _PAIRING_BYTES + _AXIS_BYTES * (a_rank + b_rank))
    return paired


def read_order(axes: Any, rank: int) -> Sequence[int]:
    """The permutation that `transpose` is asked for."""
    order = range(rank)[::-1] if axes is None else _in_range(_read_axes(axes), rank)
    if len(order) != rank:
        raise ShapeError(f"axes {order} do not name all {rank} axes of the operand")
    return order


def letters(labels: Sequence[int]) -> str:
    return "".join([chr(_FIRST_LETTER + label) for label in labels])


def _paired(a_rank: int, b_rank: int, axes: Any) -> PairedAxes:
    a_given, b_given = _read_pair(axes)
    a_axes, b_axes = _in_range(a_given, a_rank), _in_range(b_given, b_rank)
    if len(a_axes) != len(b_axes):
        raise ShapeError(f"axes {a_axes} of operand 0 cannot pair with axes {b_axes} of operand 1")
    shared = dict(zip(b_axes, a_axes))
    left, right = range(a_rank), [shared.get(n, a_rank + n) for n in range(b_rank)]
    output = [label for label in (*left, *right) if label not in a_axes]
    equation = f"{letters(left)},{letters(right)}->{letters(output)}"
    # The empty slice gives `itemgetter` an argument where no axis is paired.
    a_sizes, b_sizes = (itemgetter(slice(0), *own) for own in (a_axes, b_axes))
    return PairedAxes(equation, (a_axes, b_axes), a_sizes, b_sizes)


def _read_pair(axes: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not hasattr(axes, "__index__") or np.ndim(axes):
        try:
            a_axes, b_axes = axes
        except (TypeError, ValueError):
            raise ArgumentError("axes must be a count, or a pair of sequences of axes") from None
        return _read_axes(a_axes), _read_axes(b_axes)
    (count,) = _read_axes([axes])
    if not 0 <= count <= MOST_AXES:
        fault = "negative" if count < 0 else "more than an operand can have"
        raise ShapeError(f"axes={shown(count)} is {fault}")
    return tuple(range(-count, 0)), tuple(range(count))


def _read_axes(axes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(index, axes)) if hasattr(axes, "__iter__") else (index(axes),)
    except TypeError:
        raise ArgumentError(f"axes must be integers, not {shown(axes)}") from None


def _in_range(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(set(found)) < len(axes):
        given = shown(list(axes))
        raise ShapeError(f"axes {given} are not distinct axes of an operand with {rank}")
    return found
