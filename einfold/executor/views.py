"""Diagonals and transposes, which copy nothing. They work on NumPy and CuPy arrays alike."""

from collections.abc import Sequence

import numpy as np

from einfold.executor.backend import Array


def view_by_labels(array: Array, axes: Sequence[int], labels: Sequence[int]) -> Array:
    """A view with one axis for each of `labels`, of an array whose axes carry `axes`.

    A repeated label becomes a diagonal. A label that is left out is fixed at index 0.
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
