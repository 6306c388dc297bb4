"""Split axes, diagonals and transposes as PyTorch's own views, which autograd knows."""

from collections.abc import Callable
from typing import Any

from einfold.adapters.templates import letter_for
from einfold.adapters.torch.shapes import Bound
from einfold.engine.template import Template
from einfold.executor.views import diagonals_and_order
from einfold.options import Options
from einfold.planner.bind import Labels
from einfold.planner.parse import Equation

View = Callable[[Any], Any]


def is_view(template: Template, bound: Bound) -> bool:
    """Whether the call computes nothing, and has no option that asks for a copy."""
    network, options = bound.network, template.options
    first, *others = network.operands
    if others or template.dtype is not None or options != Options(sizes=options.sizes):
        return False
    return network.is_plain and sorted(set(first.axes)) == sorted(network.output)


def viewer(bound: Bound) -> View:
    """The result of a call that `is_view`."""
    view_of, shape = _viewer(bound, 0, bound.network.output), bound.shape
    return (lambda x: view_of(x).reshape(shape)) if bound.network.equation.groups else view_of


def rearranged(bound: Bound) -> tuple[Equation, list[View]]:
    """The equation for views of the operands that have one axis for each label, and those views."""
    network = bound.network
    labels = [tuple(dict.fromkeys(operand.axes)) for operand in network.operands]
    *terms, output = (tuple(map(letter_for, term)) for term in (*labels, network.output))
    return Equation(tuple(terms), output), [_viewer(bound, *each) for each in enumerate(labels)]


def _viewer(bound: Bound, position: int, labels: Labels) -> View:
    network = bound.network
    operand, groups = network.operands[position], network.equation.groups
    diagonals, order = diagonals_and_order(operand.axes, labels)
    split = [bound.sizes[n] if length != 1 else 1 for n, length in zip(operand.axes, operand.shape)]

    def view_of(tensor: Any) -> Any:
        if groups and groups[position]:
            tensor = tensor.view(split)
        for first, second in diagonals:
            tensor = tensor.diagonal(0, first, second)
        return tensor if len(network.operands) > 1 and not diagonals else tensor.permute(order)

    return view_of
