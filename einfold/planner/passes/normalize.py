"""What `boundary="normalize"` divides by: the contraction with its windowed operand all ones.

Ones are a product of a vector of ones for each axis. So that contraction falls apart into small
ones wherever the other operands do, and a separable filter has one vector for each axis.
"""

from collections.abc import Hashable
from typing import NamedTuple

from einfold.planner.bind import Labels, Network, Shape
from einfold.planner.parse import Equation
from einfold.planner.windows import WindowAxis


class Divisor(NamedTuple):
    """One factor of the denominator."""

    equation: Equation
    operands: tuple[int | Shape, ...]
    """Each is the position of an operand of the network, or the shape of an array of ones."""
    sizes: dict[Hashable, int]
    shape: Shape
    """In which it broadcasts against the result."""


class _Group(NamedTuple):
    labels: set[int]
    operands: list[tuple[int | Shape, Labels]]
    output: list[int]
    """Positions among the result's axes."""


def divisors(network: Network) -> list[Divisor]:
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

    return [_divisor(network, group) for group in groups if not is_ones(group)]


def _labels_under(network: Network, axis: int) -> Labels:
    """Those of size 1 too, since the equation names them."""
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
    return Divisor(
        Equation(tuple(map(term, terms)), term(output)),
        sources,
        {name: network.sizes[label] for name, label in zip(term(sized), sized)},
        tuple(n if at in group.output else 1 for at, n in enumerate(network.shape)),
    )
