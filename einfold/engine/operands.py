"""What kind of array an operand is, and how one with no meaning of its own becomes a NumPy array.

No library is imported here: one that was never imported has no arrays.
"""

import sys
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from einfold.cache import MIB, cached
from einfold.errors import ArgumentError, DTypeError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.executor.devices import is_cupy
from einfold.executor.stored import StoredArray
from einfold.planner.bind import MOST_AXES
from einfold.planner.dtypes import read_dtype
from einfold.planner.form import Form


class Kind(IntEnum):
    """The highest kind among a call's operands decides which adapter takes the call."""

    PLAIN = 0
    """NumPy's and CuPy's arrays, and whatever is no more than its elements, such as a list."""
    SPARSE = 1
    JAX = 2
    DASK = 3
    DISPATCHING = 4
    """Arrays that run NumPy's functions in their own way, such as those with units."""
    TORCH = 5
    TRACED = 6
    """The values that einfold's own tracing gives to a function."""


_CLASSES = (
    ("einfold.program.tracer", "Tracer", Kind.TRACED),
    ("einfold.client.handles", "Handle", Kind.TRACED),
    ("torch", "Tensor", Kind.TORCH),
    ("cupy", "ndarray", Kind.PLAIN),
    ("numpy", "generic", Kind.PLAIN),
    ("dask.array", "Array", Kind.DASK),
    ("jax", "Array", Kind.JAX),
    ("jax.core", "Tracer", Kind.JAX),
    ("scipy.sparse", "sparray", Kind.SPARSE),
    ("scipy.sparse", "spmatrix", Kind.SPARSE),
    ("sparse", "SparseArray", Kind.SPARSE),
    ("cupyx.scipy.sparse", "spmatrix", Kind.SPARSE),
    ("cupyx.scipy.sparse", "sparray", Kind.SPARSE),
    ("einfold.engine.sparse.arrays", "SparseArray", Kind.SPARSE),
)
_NUMBERS = {bool, int, float, complex}
_CLASS_BYTES = 2048


@cached(MIB, lambda *_: _CLASS_BYTES)
def _kind_of_class(cls: type) -> Kind:
    for module, name, kind in _CLASSES:
        if issubclass(cls, getattr(sys.modules.get(module), name, ())):
            return kind
    protocol = getattr(cls, "__array_function__", None)
    if protocol is np.ndarray.__array_function__:
        return Kind.PLAIN
    return Kind.DISPATCHING if protocol or hasattr(cls, "__array_namespace__") else Kind.PLAIN


def kind_of(value: Any) -> Kind:
    return _kind_of_class(type(value))


def leading_kind(values: Iterable[Any]) -> Kind:
    return max([Kind.PLAIN, *map(_kind_of_class, set(map(type, values)))])


def is_foreign(value: Any) -> bool:
    """Whether an adapter, and not the engine alone, has to compute with this."""
    return _kind_of_class(type(value)) > Kind.SPARSE


def is_sparse(value: Any) -> bool:
    kind = _kind_of_class(type(value))
    return kind is Kind.SPARSE or (kind is Kind.TORCH and "sparse" in str(value.layout))


def is_stored(value: Any) -> bool:
    """Whether this has a shape, a dtype and slicing without being an array, as an HDF5 dataset."""
    return (
        not isinstance(value, np.ndarray | np.generic | StoredArray)
        and kind_of(value) is Kind.PLAIN
        and not is_cupy(value)
        and isinstance(getattr(value, "dtype", None), np.dtype)
        and hasattr(value, "shape")
        and hasattr(value, "__getitem__")
    )


def read_form(array: Any) -> Form:
    """The shape and dtype of any library's array. It reads none of the elements."""
    if not hasattr(array, "dtype"):  # It is a Python number, perhaps with units.
        return Form(np.shape(array), np.result_type(array))
    if any(length != length for length in array.shape):
        raise ShapeError(f"shape {array.shape} is not known yet; call compute_chunk_sizes() first")
    return Form(tuple(array.shape), read_dtype(array.dtype))


def as_plain(value: Any, owner: str) -> Array:
    """The elements as a NumPy or CuPy array. It raises if they would lose their meaning."""
    if type(value) in (np.ndarray, StoredArray) or is_cupy(value):
        return value
    require_plain(value, owner)
    if not hasattr(value, "__array__") and is_stored(value):
        value = value[(slice(None),) * len(value.shape)]
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{owner} is not an array: {error}") from None


def require_plain(value: Any, owner: str, depth: int = 0) -> None:
    """Raise if the value, or a member of a nested list, means more than its elements."""
    if isinstance(value, list | tuple):
        if depth > MOST_AXES:  # A list that holds itself ends here too.
            raise ShapeError(f"{owner} is not an array: it is nested more than {MOST_AXES} deep")
        if not set(map(type, value)) <= _NUMBERS:
            for member in value:
                require_plain(member, owner, depth + 1)
        return
    kind, name = kind_of(value), type(value).__name__
    if kind is Kind.SPARSE:
        raise ArgumentError(f"{owner} is sparse ({name}), but here only a dense array will do")
    if kind is Kind.DISPATCHING:
        raise DTypeError(
            f"{owner} would lose what its type {name} means, such as units; pass its bare numbers"
        )
    if kind is Kind.TORCH and value.requires_grad:
        raise ArgumentError(f"{owner} holds a tensor that would lose its gradient; use torch.stack")
    if kind is Kind.JAX and isinstance(value, sys.modules["jax.core"].Tracer):
        raise TraceError(f"{owner} is traced by JAX, but its values are needed here")
    masked: Any = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
    if isinstance(value, masked) and np.any(value.mask):
        raise DTypeError(f"{owner} has masked elements; say what they count as, with .filled(0)")
