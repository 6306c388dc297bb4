"""Diagonals and transposes, which copy nothing."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfold.executor.backend import Array
from einfold.planner.lowering import Sizes, Strides


def view_by_labels(array: Array, axes: Sequence[int], labels: Sequence[int]) -> Array:
    """A view with one axis for each of `labels`, of an array whose axes carry `axes`.

    A repeated label becomes a diagonal. A label that is left out is fixed at index 0. It works
    on NumPy and CuPy arrays alike.
    """
    view = array[(*(slice(None) if label in labels else 0 for label in axes), ...)]
    remaining = [label for label in axes if label in labels]
    for label in labels:
        while remaining.count(label) > 1:
            first = remaining.index(label)
            second = remaining.index(label, first + 1)
            view = view.diagonal(0, first, second)
            del remaining[second], remaining[first]
            remaining.append(label)
    if isinstance(array, np.ndarray) and array.flags.writeable:
        view.flags.writeable = True  # NumPy's diagonals start out read-only.
    return view.transpose([remaining.index(label) for label in labels])


def view_by_strides(array: Array, strides: Strides, sizes: Sizes) -> Array:
    """A view from a NumPy array's address, with one axis for each label of `strides`."""
    shape = [sizes[label] for label in strides]
    return as_strided(array, shape, [stride * array.itemsize for stride in strides.values()])
