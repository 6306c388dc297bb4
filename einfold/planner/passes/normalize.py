"""The pass for `boundary="normalize"`, which turns a network into a quotient of other networks.

The denominator is the contraction with its windowed operand all ones. Ones are a product of a
vector of ones for each axis. So the denominator falls apart into small factors wherever the other
operands do, and a separable filter has one vector for each axis.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from einfold.options import Options
from einfold.planner.bind import Labels, Network, Shape, bind
from einfold.planner.dtypes import working_dtype
from einfold.planner.parse import Equation
from einfold.planner.windows import WindowAxis


class Divisor(NamedTuple):
    """One factor of the denominator."""

    network: Network
    sources: tuple[int | None, ...]
    """Each of its operands is the one at this position in the original, or else is all ones."""
    shape: Shape
    """In this shape it broadcasts against the result."""


class Quotient(NamedTuple):
    """The result is the sums over each of the divisors, or 0 where one of those is 0."""

    sums: Network
    divisors: tuple[Divisor, ...]
    unrounded_bytes: int
    """What the sums take beside the result, if they are in a wider dtype."""

    def peak_bytes(self, for_sums: int, for_divisors: Sequence[int]) -> int:
        """Its working memory, given that of its networks."""
        # A byte more for each weight says whether it is zero.
        weights = sum(prod(each.shape) * (self.sums.dtype.itemsize + 1) for each in self.divisors)
        return max(for_sums, weights + max(for_divisors, default=0)) + self.unrounded_bytes


def quotient_of(network: Network) -> Quotient:
    """Half precision is rounded after the division, because the sums may pass its range."""
    wide = working_dtype(network.dtype)
    sums = network._replace(dtype=wide, normalizes=False)
    unrounded = prod(network.shape) * wide.itemsize * (wide != network.dtype)
    return Quotient(sums, () if network.is_empty else _divisors(sums), unrounded)


class _Group(NamedTuple):
    """Operands and axes of the result that share labels, and so belong to one factor."""

    labels: set[int]
    operands: list[tuple[int | Shape, Labels]]
    """Each is a position in the network or the shape of an array of ones, with its axes."""
    output: list[int]
    """Positions among the result's axes."""


def _divisors(network: Network) -> tuple[Divisor, ...]:
    """The factors, apart from those that are all ones."""
    under = {window.axis: _labels_under(network, window.axis) for window in network.windows}
    groups: list[_Group] = []

    def join(axes: Labels, operands: list[tuple[int | Shape, Labels]], output: list[int]) -> None:
        group = _Group({n for axis in axes for n in (axis, *under.get(axis, ()))}, operands, output)
        for other in [other for other in groups if other.labels & group.labels]:
            groups.remove(other)
            group.labels.update(other.labels)
            operands += other.operands
            output += other.output
        groups.append(group)

    for position, operand in enumerate(network.operands):
        if under.keys().isdisjoint(operand.axes):
            join(operand.axes, [(position, operand.axes)], [])
        else:
            for axis, length in dict(zip(operand.axes, operand.shape)).items():
                join((axis,), [((length,), (axis,))], [])
    for position, axis in enumerate(network.output):
        join((axis,), [], [position])

    def is_ones(group: _Group) -> bool:
        has_values = any(isinstance(source, int) for source, _ in group.operands)
        return bool(group.output) and not has_values and under.keys().isdisjoint(group.labels)

    return tuple(_divisor(network, group) for group in groups if not is_ones(group))


def _labels_under(network: Network, axis: int) -> Labels:
    """A window's labels. Those of size 1 are among them, since the equation names them."""
    name = network.names[axis]
    assert isinstance(name, WindowAxis)
    return tuple(map(network.names.index, name.affine.names))


def _divisor(network: Network, group: _Group) -> Divisor:
    def term(axes: Labels) -> tuple[Hashable, ...]:
        names = (network.names[axis] for axis in axes)
        return tuple(name.affine if isinstance(name, WindowAxis) else name for name in names)

    sources, terms = zip(*group.operands or [((), ())])
    output = tuple(network.output[position] for position in sorted(group.output))
    read = {window.axis for window in network.windows} - set(output)
    sized = tuple(group.labels - read)
    sizes = {name: network.sizes[label] for name, label in zip(term(sized), sized)}
    shapes = [network.operands[n].shape if isinstance(n, int) else n for n in sources]
    dtypes = [network.operands[n].dtype if isinstance(n, int) else network.dtype for n in sources]
    equation = Equation(tuple(map(term, terms)), term(output))
    conjugate = tuple(at for at, n in enumerate(sources) if n in network.conjugated)
    options = Options(casting="unsafe", sizes=sizes, conjugate=conjugate)
    return Divisor(
        bind(equation, shapes, dtypes, network.dtype, options),
        tuple(n if isinstance(n, int) else None for n in sources),
        tuple(n if at in group.output else 1 for at, n in enumerate(network.shape)),
    )
