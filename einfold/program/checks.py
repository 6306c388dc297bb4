"""Checks of the axes, shapes and dtypes that primitives and traced functions are given."""

from operator import index
from typing import Any

from einfold.errors import ArgumentError, AxisError, ShapeError, TraceError
from einfold.options import shown
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, require_cast
from einfold.planner.form import Form


def same_dtype(first: Form, *others: Form) -> DType:
    for form in others:
        require_cast(form.dtype, first.dtype, "no", "an operand")
    return first.dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's own takes only 32 axes."""
    rank = max(map(len, shapes))
    lengths = [set(n) - {1} for n in zip(*((1,) * (rank - len(s)) + s for s in shapes))]
    if any(len(each) > 1 for each in lengths):
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
    return tuple(max(each, default=1) for each in lengths)


def integers(given: Any, owner: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    try:
        is_several = hasattr(given, "__iter__") and getattr(given, "ndim", None) != 0
        return tuple(map(index, given if is_several else [given]))
    except TraceError:
        raise
    except TypeError:
        raise ArgumentError(f"{owner} must be given in integers, not as {shown(given)}") from None


def read_axes(given: Any, rank: int) -> tuple[int, ...]:
    axes = integers(given, "an axis")
    for axis in axes:
        if not -rank <= axis < rank:
            raise AxisError(f"axis {axis} is out of range for an array with {rank} axes")
    return tuple(axis % rank for axis in axes)


def read_axis(given: Any, rank: int) -> int:
    if type(given) is int and 0 <= given < rank:
        return given
    if isinstance(given, tuple | list):
        raise ArgumentError(f"axis must be one integer, not {shown(given)}")
    return read_axes(given, rank)[0]


def require_axis(axis: int, shape: Shape) -> int:
    if not 0 <= axis < len(shape):
        raise AxisError(f"shape {shape} has no axis {axis}")
    return axis
