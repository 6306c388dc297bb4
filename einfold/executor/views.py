"""Diagonals and transposes, which copy nothing."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import methodcaller

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfold.executor.backend import Array, ArrayForm
from einfold.planner.bind import Labels
from einfold.planner.lowering import Sizes, Strides


@lru_cache(maxsize=256)
def viewer(axes: Labels, labels: Labels) -> Callable[[Array], Array]:
    """From a NumPy or CuPy array whose axes carry `axes` to a view with one axis for each of
    `labels`. A repeated label becomes a diagonal, and one that is left out is fixed at index 0."""
    remaining = [label for label in axes if label in labels]
    index = (*(slice(None) if label in labels else 0 for label in axes), ...)
    drops = len(remaining) < len(axes)
    diagonals, order = diagonals_and_order(remaining, labels)
    if not drops and not diagonals:
        return methodcaller("transpose", order)

    def view_of(array: Array) -> Array:
        view = array[index] if drops else array
        for first, second in diagonals:
            view = view.diagonal(0, first, second)
        if diagonals and isinstance(array, np.ndarray) and array.flags.writeable:
            view.setflags(True)  # NumPy's diagonals start out read-only.
        return view.transpose(order)

    return view_of


def diagonals_and_order(
    axes: Sequence[int], labels: Labels
) -> tuple[list[tuple[int, int]], Labels]:
    """The pairs of axes whose diagonals to take, one after another, and then how to transpose."""
    remaining = list(axes)
    diagonals = []
    for label in labels:
        while remaining.count(label) > 1:
            first = remaining.index(label)
            second = remaining.index(label, first + 1)
            diagonals.append((first, second))
            del remaining[second], remaining[first]
            remaining.append(label)
    return diagonals, tuple(map(remaining.index, labels))


def view_by_strides(array: Array, strides: Strides, sizes: Sizes) -> Array:
    """A view from a NumPy array's address, with one axis for each label of `strides`."""
    shape = [sizes[label] for label in strides]
    return as_strided(array, shape, [stride * array.itemsize for stride in strides.values()])


def view_at(array: Array, offset: int, form: ArrayForm) -> Array:
    """A view that starts `offset` bytes from the address of a NumPy or CuPy array."""
    shape, strides, dtype = form
    if not isinstance(array, np.ndarray):
        return sys.modules["cupy"].ndarray(shape, dtype, array.data + offset, strides)
    if array.flags.forc and dtype.kind != "O":  # Ten times as quick.
        return np.ndarray(shape, dtype, array, offset, strides)
    return as_strided(as_strided(array, (2,), (offset,))[1:], shape, strides)
