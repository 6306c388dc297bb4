"""Arguments and results are pytrees: tuples, lists and dicts of arrays, nested."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from einfold.engine.operands import Kind, kind_of
from einfold.errors import ArgumentError
from einfold.program.sparse_node import SparseNode
from einfold.program.tracer import PYTHON_NUMBERS, Packed


class PyTree(NamedTuple):
    """A container without its arrays."""

    kind: Any
    """The container's class, or None where there is an array."""
    keys: tuple[Any, ...] = ()
    children: tuple["PyTree", ...] = ()

    def filled(self, leaves: Iterator[Any]) -> Any:
        if self.kind in (None, type(None)):
            return None if self.kind else next(leaves)
        members = [child.filled(leaves) if child.kind else next(leaves) for child in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, members))
        if isinstance(self.kind, SparseNode):
            return self.kind.with_values(*members)
        if issubclass(self.kind, Packed):
            return self.kind(*self.keys, members)
        return getattr(self.kind, "_make", self.kind)(members)

    def leaves_of(self, value: Any, owner: str, spreads: bool = False) -> list[Any]:
        """What `value` holds at each array's place. None can stand for all that a container
        holds, and so can any other one value if it `spreads`."""
        if self.kind in (None, type(None)):
            return [] if self.kind else [value]
        if isinstance(self.kind, SparseNode):
            return [self.kind.values_of(value, owner)]
        if self.kind is dict and isinstance(value, dict) and set(value) == set(self.keys):
            members = [value[key] for key in self.keys]
        elif self.kind is not dict and isinstance(value, (tuple, list)):
            members = list(value)
        elif isinstance(value, Packed) and self.keys == (value.packing,):
            members = list(value.arrays)
        elif isinstance(value, Packed):
            raise ArgumentError(f"{owner} must be quantized as they were when they were traced")
        elif value is None or (spreads and not isinstance(value, (dict, tuple, list))):
            members = [value] * len(self.children)
        else:
            members = None
        if members is None or len(members) != len(self.children):
            expected = (
                f"the keys {list(self.keys)}" if self.keys else f"{len(self.children)} member(s)"
            )
            raise ArgumentError(f"{owner} must match a {self.kind.__name__} with {expected}")
        return [x for n, m in zip(self.children, members) for x in n.leaves_of(m, owner, spreads)]


LEAF, NOTHING = PyTree(None), PyTree(type(None))


def row(count: int) -> PyTree:
    """A tuple of arrays."""
    return PyTree(tuple, (), (LEAF,) * count)


def flatten(
    value: Any, leaves: list[Any], is_result: bool = False, opens_sparse: bool = False
) -> PyTree:
    """Append the arrays to `leaves`. In an argument, a nested list that holds only numbers is one
    array. In a result it is not, or the structure would depend on which members were traced.
    In a result, or if it `opens_sparse`, a sparse array is a container of its stored values."""
    inner = leaves, is_result, opens_sparse
    if value is None:
        return NOTHING
    if isinstance(value, dict):
        children = [flatten(each, *inner) for each in value.values()]
        return PyTree(dict, tuple(value), tuple(children))
    if isinstance(value, tuple) or (
        isinstance(value, list) and (is_result or not _holds_numbers(value))
    ):
        return PyTree(type(value), (), tuple([flatten(each, *inner) for each in value]))
    if isinstance(value, Packed):
        leaves += value.arrays
        return PyTree(type(value), (value.packing,), (LEAF,) * len(value.arrays))
    if (is_result or opens_sparse) and kind_of(value) is Kind.SPARSE:
        node = SparseNode(value)
        leaves.append(node.array.data)
        return PyTree(node, (), (LEAF,))
    leaves.append(value)
    return LEAF


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_holds_numbers, value))
    return isinstance(value, (*PYTHON_NUMBERS, np.generic))
