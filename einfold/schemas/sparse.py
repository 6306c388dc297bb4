"""A sparse tensor on the wire and on the server's disk: a list of indices for each axis, and then
the list of values. Those lists are its *parts*."""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from einfold.engine.sparse.arrays import BARE, FORMATS, SparseArray
from einfold.errors import DTypeError, ShapeError
from einfold.executor.sparse.checks import entries_of
from einfold.executor.sparse.entries import Entries
from einfold.planner.bind import MOST_AXES, Shape
from einfold.planner.dtypes import DType
from einfold.planner.form import Form


class SparseForm(NamedTuple):
    shape: Shape
    dtype: DType
    entries: int
    format: str = "coo"
    """One of `FORMATS`."""
    index_dtype: DType = np.dtype(np.int64)

    @property
    def compressed(self) -> int | None:
        """The axis that has pointers in place of indices."""
        return None if self.format == "coo" else FORMATS.index(self.format)

    @property
    def parts(self) -> list[Form]:
        indices = [
            Form((length + 1 if axis == self.compressed else self.entries,), self.index_dtype)
            for axis, length in enumerate(self.shape)
        ]
        return [*indices, Form((self.entries,), self.dtype)]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def array_of(self, parts: Sequence[Any]) -> SparseArray:
        *indices, values = parts
        entries = Entries(self.shape, values, tuple(indices), self.compressed)
        return SparseArray(entries, BARE, self.format)

    def placeholder(self) -> SparseArray:
        """An array that can be planned for, and takes no memory."""
        return self.array_of([np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in self.parts])


def sparse_form_of(array: SparseArray) -> SparseForm:
    """The array must be as `for_wire` gives it."""
    index_dtype = array.entries.indices[0].dtype
    return SparseForm(array.shape, array.dtype, len(array.data), array.format, index_dtype)


def parts_of(array: SparseArray) -> list[Any]:
    return [*array.entries.indices, array.data]


def for_wire(array: SparseArray) -> SparseArray:
    """The array on the host, with its entries kept as its format says. Its indices must be in
    range."""
    name, entries = array.format if len(array.shape) == 2 else "coo", array.entries.moved(None)
    entries = entries.expanded() if name == "coo" else entries.sorted_along(FORMATS.index(name))
    return SparseArray(entries_of(*entries, "a sparse array"), BARE, name)


def checked_sparse_form(shape: Shape, name: str, parts: Sequence[Form], owner: str) -> SparseForm:
    """The form of a tensor in the format `name` that has these parts, if they fit together."""
    if not 0 < len(shape) <= MOST_AXES or not all(0 <= length < 2**63 - 1 for length in shape):
        raise ShapeError(f"{owner} is sparse, so it needs 1 to {MOST_AXES} axes of valid lengths")
    if name not in FORMATS or (name != "coo" and len(shape) != 2):
        raise ShapeError(
            f"{owner} has format {reprlib.repr(name)}; a sparse tensor's is 'coo', "
            "or with two axes 'csr' or 'csc'"
        )
    values, index_dtype = parts[-1], parts[0].dtype
    form = SparseForm(shape, values.dtype, sum(values.shape), name, index_dtype)
    if [part.shape for part in parts] != [part.shape for part in form.parts]:
        raise ShapeError(
            f"{owner} has {form.entries:,} values, so in the format {name!r} it needs flat lists "
            f"of {', '.join(f'{part.shape[0]:,}' for part in form.parts[:-1])} indices"
        )
    is_wide_enough = index_dtype == np.int64 or (
        index_dtype == np.int32 and max(form.entries, *shape) < 2**31
    )
    if list(parts) != form.parts or not is_wide_enough:
        raise DTypeError(f"the indices of {owner} must all be int64, or int32 if that is enough")
    return form
