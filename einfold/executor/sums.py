"""A semiring's sums of NumPy and CuPy arrays."""

from types import ModuleType

import numpy as np

from einfold.executor.backend import Array
from einfold.planner.semiring import Semiring


def add_up(semiring: Semiring, array: Array, axis: int, arrays: ModuleType = np) -> Array:
    """The sum along an axis that is not empty."""
    if semiring.add == "add":
        return array.sum(axis, dtype=array.dtype)
    if semiring.add != "logaddexp":
        return array.max(axis) if semiring.add == "maximum" else array.min(axis)
    largest = array.max(axis, keepdims=True)
    shift = arrays.where(arrays.isfinite(largest), largest, 0)
    return arrays.log(arrays.exp(array - shift).sum(axis)) + shift.squeeze(axis)
