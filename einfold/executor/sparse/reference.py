"""A gather in NumPy's own operations, for the `numpy` backend and the dtypes without kernels."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.sparse.entries import Entries
from einfold.executor.views import view_by_strides
from einfold.planner.semiring import Semiring
from einfold.planner.sparse.loops import Gather, Loop

_TERMS_AT_ONCE = 2**16


class ReferenceGather:
    def __init__(self, gather: Gather, semiring: Semiring) -> None:
        self._gather, self._semiring = gather, semiring

    def run(self, entries: Entries, factors: Sequence[Array], result: Array) -> bool:
        """The indices must be in range, so it returns True."""
        gather, semiring = self._gather, self._semiring
        add, multiply = getattr(np, semiring.add), getattr(np, semiring.multiply)
        result.fill(semiring.zero)
        loops, indices = (*gather.outer, *gather.axes), entries.expanded().indices
        *views, sums = (
            _view(x, at, loops, gather.columns) for at, x in enumerate((*factors, result))
        )
        count = max(_TERMS_AT_ONCE // gather.columns.size, 1)
        positions = product(*(range(loop.size) for loop in gather.outer))
        for position, first in product(positions, range(0, len(entries.values), count)):
            chunk = slice(first, first + count)
            key, terms = (*position, *(n[chunk] for n in indices)), entries.values[chunk, None]
            with np.errstate(all="ignore"):
                for view in views:
                    terms = multiply(terms, view[_within(view, key)])
                terms = np.broadcast_to(terms, (len(terms), gather.columns.size))
                if gather.columns.is_summed:
                    terms = add.reduce(terms, 1, terms.dtype, keepdims=True)
                if gather.is_sampled:
                    add(result[chunk], terms[:, 0], out=result[chunk])
                else:
                    rows = np.zeros(len(terms), int)  # There may be no index to give their number.
                    add.at(sums[..., None, : terms.shape[1]], (*_within(sums, key), rows), terms)
        return True


def _view(array: Array, at: int, loops: Sequence[Loop], columns: Loop) -> Array:
    """An axis for each loop, and one for the columns. A loop that does not move the tensor gets the
    length 1, since a sparse operand's whole shape may be too large for any array."""
    sizes = [loop.size if loop.strides[at] else 1 for loop in loops]
    strides = dict(enumerate(loop.strides[at] for loop in (*loops, columns)))
    return view_by_strides(array, strides, [*sizes, columns.size])


def _within(view: Array, key: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(index if length > 1 else 0 for index, length in zip(key, view.shape))
