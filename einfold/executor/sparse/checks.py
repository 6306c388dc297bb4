"""A sparse operand's arrays can hold anything, so every call checks them before it uses them."""

from collections.abc import Sequence

import numpy as np

from einfold.errors import IndexingError, ShapeError
from einfold.executor.backend import Array
from einfold.executor.backends import open_gpu
from einfold.executor.sparse.entries import Entries
from einfold.lazy import loading
from einfold.planner.bind import Shape

_MOST_INT32 = 2**31 - 1


def entries_of(
    shape: Shape, values: Array, indices: Sequence[Array], compressed: int | None, owner: str
) -> Entries:
    """The arrays as kernels read them. It raises unless their lengths and dtypes fit together."""
    if values.ndim != 1 or len(indices) != len(shape):
        raise ShapeError(f"{owner} must have a list of values, and of indices for each axis")
    for axis, index in enumerate(indices):
        length = shape[axis] + 1 if axis == compressed else len(values)
        if index.shape != (length,) or index.dtype.kind not in "iu":
            raise ShapeError(
                f"{owner} needs {length} integers for its axis {axis}, "
                f"but has {index.dtype} of shape {index.shape}"
            )
    entries = Entries(tuple(map(int, shape)), values, (), compressed)
    is_narrow = all(index.dtype == np.int32 for index in indices)
    dtype = np.int32 if is_narrow and max(len(values), *shape, 0) <= _MOST_INT32 else np.int64
    return entries._replace(indices=tuple(as_list(index, dtype) for index in indices))


def as_list(array: Array, dtype: object) -> Array:
    """The array, or a copy of it, as contiguous and aligned elements of a dtype."""
    is_ready = array.flags.c_contiguous and getattr(array.flags, "aligned", True)
    return array.astype(dtype, copy=not is_ready)


def require_in_range(entries: Entries, owner: str) -> None:
    if entries.arrays is not np:
        with loading():
            from einfold.executor.sparse.cuda_check import are_in_range

        if are_in_range(entries, open_gpu(entries.values.device.id)):
            return
        entries = entries.moved(None)
    count = len(entries.values)
    for axis, (index, length) in enumerate(zip(entries.indices, entries.shape)):
        if axis == entries.compressed:
            if index[0] != 0 or index[-1] != count or (index[1:] < index[:-1]).any():
                raise IndexingError(
                    f"the pointers of {owner} must start at 0, never fall, and end at the number "
                    f"of its entries, {count}"
                )
        elif count and int(index.view(f"u{index.itemsize}").max()) >= length:  # Negatives too.
            wrong = index[(index < 0) | (index >= length)][0]
            raise IndexingError(
                f"{owner} has an entry at index {wrong} of axis {axis}, whose length is {length}"
            )
