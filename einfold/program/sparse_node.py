"""A sparse array in a pytree."""

from typing import TYPE_CHECKING, Any

from einfold.engine.operands import Kind, is_foreign, kind_of
from einfold.errors import ArgumentError, TraceError
from einfold.lazy import loading

if TYPE_CHECKING:
    from einfold.engine.sparse.arrays import SparseArray


class SparseNode:
    """It takes the place of a container's class. The one member is the vector of stored values."""

    def __init__(self, array: Any) -> None:
        self.array = _read(array)

    def with_values(self, values: Any) -> Any:
        """An array with the same indices and these values, in its own library unless traced."""
        with loading():
            from einfold.engine.sparse.arrays import TORCH, unshared, write_sparse

        entries = self.array.entries
        if values is None:  # Integers have no derivative.
            return None
        if kind_of(values) is Kind.TRACED:
            return self.array.with_values(values)
        if is_foreign(values) or self.array.library == TORCH or values.ndim != 1:
            raise TraceError("this sparse result cannot leave a traced function; return its data")
        own = unshared(entries._replace(values=values), [entries._replace(values=values[:0])])
        return write_sparse(type(self.array)(own, self.array.library, self.array.format))

    def values_of(self, given: Any, owner: str) -> Any:
        """A tangent or a cotangent is a sparse array with the same indices, or just its values."""
        if kind_of(given) is not Kind.SPARSE:
            return given
        own, other = self.array.entries.expanded(), _read(given).entries.expanded()
        pairs = zip(own.indices, other.indices)
        if own.shape != other.shape or not all(own.arrays.array_equal(*pair) for pair in pairs):
            raise ArgumentError(f"{owner} must have the same entries, in the same order")
        return other.values


def _read(array: Any) -> "SparseArray":
    with loading():
        from einfold.engine.sparse.arrays import read_sparse

    return read_sparse(array, "a sparse array")
