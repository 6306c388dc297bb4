"""NumPy's indexing and joining functions, alike on every library's arrays and on traced values.

Each returns new arrays. A negative index counts from the end. One that is still out of range is
an error, or is clamped with `mode="clip"`, or wraps around with `mode="wrap"`.
"""

from typing import Any

import numpy as np

from einfold.adapters.indexing import apply_function, into_out, join_arrays, with_values
from einfold.program.checks import integers
from einfold.program.primitives import indexing, joining


def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    """The slices of `a` at `indices` along `axis`, or its elements if that is None."""
    return into_out(
        out, "same_kind", *apply_function(indexing.take, (a, indices), axis=axis, mode=mode)
    )


def take_along_axis(arr: Any, indices: Any, axis: Any = -1, *, mode: str = "raise") -> Any:
    """In each lane along `axis`, the elements at that lane's indices."""
    return apply_function(indexing.take_along_axis, (arr, indices), axis=axis, mode=mode)[0]


def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any, *, mode: str = "raise") -> Any:
    """A copy of `arr` with `values` at `indices`. The last of repeated indices wins."""
    return apply_function(
        indexing.put_along_axis, with_values(arr, indices, values), axis=axis, mode=mode
    )[0]


def scatter_add(arr: Any, indices: Any, values: Any, axis: Any, *, mode: str = "raise") -> Any:
    """A copy of `arr` with `values` added at `indices`. Repeated indices all count."""
    return apply_function(
        indexing.scatter_add, with_values(arr, indices, values), axis=axis, mode=mode
    )[0]


def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    """The arrays joined along an axis that they have, or flattened and joined if that is None."""
    return join_arrays(joining.concatenate, arrays, axis, out, dtype, casting)


def stack(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    """Arrays of one shape, joined along a new axis."""
    return join_arrays(joining.stack, arrays, axis, out, dtype, casting)


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    """The parts between the given positions along `axis`, or so many equal parts."""
    cuts = integers(indices_or_sections, "indices_or_sections")
    given = cuts if np.ndim(indices_or_sections) else cuts[0]
    return apply_function(joining.split, (ary,), indices_or_sections=given, axis=axis)
