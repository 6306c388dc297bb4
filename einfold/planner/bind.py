"""Bind: an equation meets shapes and dtypes. Every shape error is raised here."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from einfold.errors import ShapeError
from einfold.planner.dtypes import DType, result_dtype
from einfold.planner.parse import Equation, Term, spell

Shape = tuple[int, ...]
Labels = tuple[int, ...]
"""From here on a label is a number, counted in order of first appearance."""


class EllipsisAxis(NamedTuple):
    """The name of one axis under an ellipsis. Ellipses align at their right ends."""

    from_right: int

    def __str__(self) -> str:
        return f"...{self.from_right}"


class Operand(NamedTuple):
    """One operand of a network."""

    shape: Shape
    dtype: DType
    axes: Labels
    """The label of each axis. A repeat is a diagonal."""
    labels: Labels
    """The distinct labels that vary along it. An axis of length 1 has none, so it broadcasts."""


class Network(NamedTuple):
    """An equation with the size of every label and the dtype of the result."""

    equation: Equation
    names: tuple[Hashable, ...]
    """Each label's name in the equation."""
    sizes: tuple[int, ...]
    """Each label's size."""
    operands: tuple[Operand, ...]
    output: Labels
    """The label of each axis of the result. A repeat writes a diagonal."""
    dtype: DType

    @property
    def shape(self) -> Shape:
        """The shape of the result."""
        return tuple(self.sizes[label] for label in self.output)

    @property
    def kept(self) -> Labels:
        """The distinct labels that vary along the result."""
        return tuple(label for label in dict.fromkeys(self.output) if self.sizes[label] != 1)

    @property
    def is_empty(self) -> bool:
        """Whether a label has size 0, which leaves no terms to sum."""
        return 0 in self.sizes


def bind(
    equation: Equation,
    shapes: Sequence[Shape],
    dtypes: Sequence[DType],
    dtype: DType | None = None,
    casting: str = "safe",
) -> Network:
    """Give every label a size, and the result a dtype."""
    if len(shapes) != len(equation.terms):
        raise ShapeError(
            f"the equation has {len(equation.terms)} operand(s), but {len(shapes)} were given"
        )
    numbers: dict[Hashable, int] = {}
    sizes: list[int] = []
    sized_by: list[int] = []  # The operand that gave each label its size.
    operands = []
    for position, (term, shape) in enumerate(zip(equation.terms, shapes)):
        names = _name_axes(term, shape, position)
        lengths = _label_lengths(names, shape, position)
        for name, length in lengths.items():
            label = numbers.setdefault(name, len(numbers))
            if label == len(sizes):
                sizes.append(length)
                sized_by.append(position)
            elif sizes[label] == 1:
                sizes[label], sized_by[label] = length, position
            elif length not in (1, sizes[label]):
                raise ShapeError(
                    f"{_describe(name)} has size {sizes[label]} in operand {sized_by[label]} "
                    f"but size {length} in operand {position}"
                )
        axes = tuple(numbers[name] for name in names)
        labels = tuple(numbers[name] for name, length in lengths.items() if length != 1)
        operands.append(Operand(shape, dtypes[position], axes, labels))
    ellipsis_rank = sum(isinstance(name, EllipsisAxis) for name in numbers)
    output = tuple(numbers[name] for name in _expand(equation.output, ellipsis_rank))
    promoted = result_dtype(dtypes, dtype, casting)
    if dtype is None and len(operands) == 1 and sorted(output) == list(range(len(sizes))):
        promoted = dtypes[0]  # A view keeps its operand's byte order.
    return Network(equation, tuple(numbers), tuple(sizes), tuple(operands), output, promoted)


def _name_axes(term: Term, shape: Shape, position: int) -> Term:
    has_ellipsis = ... in term
    named = len(term) - has_ellipsis
    if len(shape) < named or (len(shape) > named and not has_ellipsis):
        raise ShapeError(
            f"operand {position} has shape {shape}, but its term {spell(term)!r} "
            f"needs {'at least ' * has_ellipsis}{named} {'axis' if named == 1 else 'axes'}"
        )
    return _expand(term, len(shape) - named)


def _expand(term: Term, ellipsis_rank: int) -> Term:
    if ... not in term:
        return term
    at = term.index(...)
    return (*term[:at], *map(EllipsisAxis, range(ellipsis_rank, 0, -1)), *term[at + 1 :])


def _label_lengths(names: Term, shape: Shape, position: int) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for name, length in zip(names, shape):
        if lengths.setdefault(name, length) != length:
            raise ShapeError(
                f"{_describe(name)} takes a diagonal of operand {position}, "
                f"whose axes have sizes {lengths[name]} and {length}"
            )
    return lengths


def _describe(name: Hashable) -> str:
    if isinstance(name, EllipsisAxis):
        return f"axis -{name.from_right} of the ellipsis"
    return f"label {name!r}"
