"""The layout of a new result. Every way of running a call obeys this one rule."""

from collections.abc import Sequence
from typing import NamedTuple


class Strided(NamedTuple):
    """What the rule asks of an operand."""

    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes."""
    itemsize: int


def result_order(asked: str, operands: Sequence[Strided]) -> str:
    """From the option `order` to `"C"`, `"F"`, or `"any"` if the lowering may choose."""
    if asked == "A":
        return "F" if all(_is_contiguous(each, "F") for each in operands) else "C"
    if asked != "K":
        return asked
    order = "C"
    for each in operands:
        if len(each.shape) > 1:
            if _is_contiguous(each, "C") or not _is_contiguous(each, "F"):
                return "C"
            order = "F"
    return order


def keeps_views(asked: str) -> bool:
    """Whether a transpose or a diagonal of one operand is a view whatever its strides are."""
    return asked in ("K", "any")


def _is_contiguous(array: Strided, order: str) -> bool:
    """As NumPy's flags have it: an axis of length 1 may have any stride, and so may any axis of an
    empty array."""
    shape, strides, expected = array
    for step in range(len(shape)):
        axis = step if order == "F" else len(shape) - 1 - step
        if shape[axis] != 1 and strides[axis] != expected:
            return 0 in shape
        expected *= shape[axis]
    return True
