"""Any library's arrays as the plain NumPy or CuPy arrays that the engine takes, or as forms."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from einfold.engine.factors import Factors
from einfold.engine.operands import Kind, as_plain, is_stored, kind_of, read_form, require_plain
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.executor.backend import Array
from einfold.executor.stored import StoredArray
from einfold.lazy import loading
from einfold.planner.form import Form

_MOST_BYTES_READ_WHOLE = 2**16
_UNBLOCKED_BYTES = (
    2**16
)  # HDF5 reads this much of a dataset that has no chunks, however few it needs.


def as_array(value: Any, owner: str) -> Array:
    """The elements, in place where they are in memory. It raises if they would lose their meaning,
    such as a mask or units. `owner` is what the error calls the value."""
    if (kind := kind_of(value)) is Kind.DASK:  # Its blocks may have a mask, or be sparse.
        return as_array(value.compute(), owner)
    if kind is not Kind.TORCH:
        return as_plain(value, owner)
    with loading():
        from einfold.adapters.torch.memory import to_array

    return to_array(value)


def as_arrays(operands: Sequence[Any]) -> list[Array]:
    """`as_array` for each operand. One that is given twice is read or computed once."""
    arrays: dict[int, Array] = {}
    for at, x in enumerate(operands):
        if type(x) is not np.ndarray and id(x) not in arrays:
            arrays[id(x)] = as_array(x, f"operand {at}")
    return [arrays.get(id(x), x) for x in operands]


def on_disk(operands: Sequence[Any]) -> list[Any]:
    """The operands, with each large stored one as an array that the engine reads piece by piece."""
    return [_left_on_disk(x, f"operand {at}") or x for at, x in enumerate(operands)]


def in_pieces(array: Any) -> Iterable[Array]:
    """All the elements, in arrays that are small if they come from a disk."""
    stored = _left_on_disk(array, "the array")
    return stored.read_in_pieces() if stored else [as_array(array, "the array")]


def _left_on_disk(value: Any, owner: str) -> StoredArray | None:
    # A pandas object is in memory already, and does not take every slice by position.
    if type(value) in (np.ndarray, tuple) or not is_stored(value) or hasattr(value, "iloc"):
        return None
    shape, dtype = value.shape or (), value.dtype
    if (
        dtype.kind not in "biufc"
        or not shape
        or prod(shape) * dtype.itemsize <= _MOST_BYTES_READ_WHOLE
    ):
        return None
    block = getattr(value, "chunks", None)
    if not (isinstance(block, tuple) and all(type(length) is int for length in block)):
        block = (*[1] * (len(shape) - 1), _UNBLOCKED_BYTES // dtype.itemsize)
    mode = getattr(getattr(value, "file", None), "mode", None)
    is_writeable = mode != "r" and not getattr(value, "read_only", False)
    return StoredArray(value, block, partial(as_plain, owner=owner), is_writeable)


def as_constant(value: Any, owner: str) -> Array:
    """`as_array`, for a value that is kept, and so can get no gradient."""
    require_constant(value, owner)
    return as_array(value, owner)


def require_constant(value: Any, owner: str) -> None:
    if kind_of(value) is Kind.TORCH and value.requires_grad:
        raise ArgumentError(
            f"{owner} requires a gradient, which a constant cannot get; "
            "pass it at each call, or detach() it"
        )


def unread_forms(operands: Sequence[Any]) -> dict[int, Form]:
    """The forms, by position, of the operands that planning must not turn into arrays."""
    return {
        at: read_form(x)
        for at, x in enumerate(operands)
        if kind_of(x) not in (Kind.PLAIN, Kind.SPARSE, Kind.TORCH) or is_stored(x)
    }


def contract_into(
    out: Any, template: Template, arrays: Sequence[Array], factors: Factors | None = None
) -> Any:
    """`template.contract`, whose `out` may also be stored, as an HDF5 dataset is."""
    if stored := out is not None and _left_on_disk(out, "out"):
        template.contract(arrays, stored, factors)
        return out
    if out is not None and is_stored(out):
        is_read = factors and factors[1]
        held = np.array(as_plain(out, "out")) if is_read else np.empty(out.shape, out.dtype)
        out[...] = template.contract(arrays, held, factors)
        return out
    if isinstance(out, np.ndarray):
        require_plain(out, "out")
    return template.contract(arrays, out, factors)
