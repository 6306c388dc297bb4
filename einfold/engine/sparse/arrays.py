"""The sparse arrays of SciPy, CuPy and pydata as entries, and entries as such arrays."""

import sys
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from einfold.errors import ArgumentError, DTypeError, IndexingError
from einfold.executor.devices import Device
from einfold.executor.sparse.checks import entries_of
from einfold.executor.sparse.entries import Entries, coalesced
from einfold.lazy import loading
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, is_half
from einfold.planner.semiring import SUM_PRODUCT, Semiring

SCIPY, SCIPY_MATRIX, CUPY, PYDATA, TORCH = "scipy", "scipy matrix", "cupy", "pydata", "torch"
BARE = "einfold"
"""The library of an array that stays a `SparseArray`, as on a server, which may lack SciPy."""
FORMATS = ("csr", "csc", "coo")
"""The first two compress the axis of their own number."""


@dataclass(frozen=True, eq=False)
class SparseArray:
    """Entries, with what it takes to give a result of the same kind."""

    entries: Entries
    library: str
    format: str
    """One of `FORMATS`."""

    @property
    def shape(self) -> Shape:
        return self.entries.shape

    @property
    def dtype(self) -> DType:
        return self.entries.values.dtype  # type: ignore[no-any-return]

    @property
    def data(self) -> Any:
        """The stored values, under SciPy's name for them. A traced function sees this class."""
        return self.entries.values

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.entries.values, *self.entries.indices))

    def moved(self, device: Device) -> "SparseArray":
        return replace(self, entries=self.entries.moved(device))

    def with_values(self, values: Any) -> "SparseArray":
        return replace(self, entries=self.entries._replace(values=values))


def read_sparse(array: Any, owner: str, semiring: Semiring = SUM_PRODUCT) -> SparseArray:
    """It copies nothing where the format allows. The indices' ranges are not yet checked."""
    if isinstance(array, SparseArray):
        return array
    try:
        if isinstance(array, getattr(sys.modules.get("sparse"), "SparseArray", ())):
            return _from_pydata(array, owner, semiring)
        return _from_scipy(array, owner)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise IndexingError(f"{owner} is not a valid sparse array: {error}") from None


def _from_scipy(array: Any, owner: str) -> SparseArray:
    """CuPy's arrays are laid out as SciPy's are."""
    if array.format not in FORMATS:
        return replace(_from_scipy(array.tocoo(), owner), format="csr")
    values, compressed = array.data, None
    if array.format == "coo":
        indices = array.coords if hasattr(array, "coords") else (array.row, array.col)
    else:
        indices = (array.indices,)
        if isinstance(values, np.ndarray) and len(array.indptr):  # There may be spare room.
            values, indices = values[: array.indptr[-1]], (array.indices[: array.indptr[-1]],)
        if len(array.shape) == 2:
            compressed = FORMATS.index(array.format)
            indices = (*indices, array.indptr) if compressed else (array.indptr, *indices)
    library = SCIPY if isinstance(values, np.ndarray) else CUPY
    if library == SCIPY and isinstance(array, sys.modules["scipy.sparse"].spmatrix):
        library = SCIPY_MATRIX
    entries = entries_of(array.shape, values, indices, compressed, owner)
    return SparseArray(entries, library, array.format)


def _from_pydata(array: Any, owner: str, semiring: Semiring) -> SparseArray:
    if not array.ndim:  # A scalar is often kept as its fill value.
        return SparseArray(Entries((), array.todense().reshape(1), ()), PYDATA, "coo")
    if array.fill_value not in (0, semiring.zero):
        raise ArgumentError(
            f"{owner} has fill_value {array.fill_value}, but an absent entry counts as "
            f"{semiring.zero} in {semiring.name}"
        )
    if array.ndim == 2 and getattr(array, "compressed_axes", None):
        axis = int(array.compressed_axes[0])
        indices = (array.indices, array.indptr) if axis else (array.indptr, array.indices)
        entries = entries_of(array.shape, array.data, indices, axis, owner)
        return SparseArray(entries, PYDATA, FORMATS[axis])
    listed = array if hasattr(array, "coords") else array.asformat("coo")
    entries = entries_of(array.shape, listed.data, tuple(listed.coords), None, owner)
    return SparseArray(entries, PYDATA, "coo")


def write_sparse(array: SparseArray, semiring: Semiring = SUM_PRODUCT) -> Any:
    """An array of its library, which takes over the entries' memory. One of two axes has its
    format, and any other is COO."""
    if array.library == BARE:
        return array
    entries, name = array.entries, array.format if len(array.shape) == 2 else "coo"
    if array.library == PYDATA:
        with loading():
            sparse = import_module("sparse")
        entries = coalesced(entries, semiring).expanded()
        zero = array.dtype.type(semiring.zero)
        listed = sparse.COO(
            np.stack(entries.indices), entries.values, array.shape, False, True, fill_value=zero
        )
        return (
            listed
            if name == "coo"
            else listed.asformat("gcxs", compressed_axes=[FORMATS.index(name)])
        )
    is_on_gpu = entries.arrays is not np
    if is_half(array.dtype) or array.dtype.kind in ("Oiu" if is_on_gpu else "O"):
        raise DTypeError(f"the library of the sparse result has no {array.dtype}; give dtype=")
    if is_on_gpu and (len(array.shape) != 2 or max(array.shape) >= 2**31):
        raise ArgumentError(f"CuPy has no sparse array of shape {array.shape}; give a dense out=")
    with loading():
        module = import_module("cupyx.scipy.sparse" if is_on_gpu else "scipy.sparse")
    is_matrix = is_on_gpu or (array.library == SCIPY_MATRIX and len(array.shape) == 2)
    if entries.compressed is None or len(array.shape) != 2:
        own, held = "coo", (entries.expanded().indices,)
    else:
        own, held = FORMATS[entries.compressed], entries.indices[:: 1 if entries.compressed else -1]
    kind = getattr(module, f"{own}_{'matrix' if is_matrix else 'array'}")
    return kind((entries.values, *held), shape=array.shape).asformat(name)


def unshared(entries: Entries, operands: list[Entries]) -> Entries:
    """The entries, with a copy of each array that is an operand's, or is used twice."""
    held = [array for each in operands for array in (each.values, *each.indices)]
    for array in (entries.values, *entries.indices):
        is_shared = any(entries.arrays.may_share_memory(array, other) for other in held)
        held.append(array.copy() if is_shared else array)
    values, *indices = held[-1 - len(entries.indices) :]
    return entries._replace(values=values, indices=tuple(indices))
