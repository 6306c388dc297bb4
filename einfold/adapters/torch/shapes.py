"""An equation bound to tensors, whose sizes are symbolic while PyTorch traces with dynamic shapes.

Planning takes each symbol for the size that it had in the example. That adds no guard, and so
causes no recompilation, and a plan is right for any sizes.
"""

from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from einfold.adapters.torch.dtypes import numpy_dtype
from einfold.adapters.torch.state import Size, example, is_one
from einfold.engine.ordering import find_order, steps_of
from einfold.engine.template import Template
from einfold.errors import DeviceError
from einfold.executor.devices import slowest_first
from einfold.options import DEFAULTS, Options
from einfold.planner.backward import Product
from einfold.planner.bind import Labels, Network, bind, counts_of
from einfold.planner.groups import by_axis, merge_shape
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import Tree
from einfold.planner.pairing import Pairing
from einfold.planner.windows import sizes_by_name

# An order serves a symbolic size if it is the best one from 2 up to this many times the example.
_MOST_GROWTH = 1024
_FREE_OPTIONS = ("optimize", "minimize", "time_limit", "seed", "precision", "casting", "sizes")
_fixed_options = attrgetter(*sorted({*Options._fields} - {*_FREE_OPTIONS, "order"}))


class Bound(NamedTuple):
    network: Network
    """It has the example's sizes."""
    sizes: Sequence[Size]
    """Each label's size."""
    options: Options

    @property
    def shape(self) -> tuple[Size, ...]:
        """The shape of the result."""
        equation, output = self.network.equation, self.network.output
        return merge_shape([self.sizes[n] for n in output], counts_of(equation, -1, len(output)))

    @property
    def is_stepwise(self) -> bool:
        """Whether it is a sum of products in one inexact dtype, which no option keeps from being
        run as separate einsums."""
        network = self.network
        return (
            _fixed_options(self.options) == _fixed_options(DEFAULTS)
            and self.options.order in ("K", "C", "any")
            and network.is_plain
            and not network.writes_diagonal
            and network.dtype.kind not in "biu"
            and all(operand.dtype == network.dtype for operand in network.operands)
        )

    @property
    def is_rearranged(self) -> bool:
        """Whether it splits an axis or takes a diagonal."""
        repeats = any(len(set(each.axes)) < len(each.axes) for each in self.network.operands)
        return repeats or bool(self.network.equation.groups)

    def order(self) -> tuple[Tree, Sequence[Pairing]]:
        options = self.options
        goal = Goal(options.minimize, time_limit=options.time_limit, seed=options.seed)
        tree = find_order(self.network, options, goal).tree
        return tree, steps_of(self.network, tree)[1]


def bind_tensors(template: Template, tensors: Sequence[Any]) -> Bound:
    """It raises if the tensors do not fit the equation."""
    if len(devices := {x.device: at for at, x in enumerate(tensors)}) > 1:
        places = " and ".join(f"operand {at} is on {device}" for device, at in devices.items())
        raise DeviceError(f"the operands must be on one device, but {places}")
    shapes = [tuple(map(example, x.shape)) for x in tensors]
    dtypes = [numpy_dtype(x.dtype) for x in tensors]
    network = bind(template.equation, shapes, dtypes, template.dtype, template.options)
    if all(type(length) is int for x in tensors for length in x.shape):
        return Bound(network, network.sizes, template.options)
    return Bound(network, _symbolic_sizes(network, tensors, template.options), template.options)


def _symbolic_sizes(network: Network, tensors: Sequence[Any], options: Options) -> list[Size]:
    axes: list[tuple[Sequence[int], Size]] = []
    for at, (operand, tensor) in enumerate(zip(network.operands, tensors)):
        groups = by_axis(operand.axes, counts_of(network.equation, at, len(operand.axes)))
        axes += [(own, length) for own, length in zip(groups, tensor.shape) if not is_one(length)]
    # What is given, and whatever decides a window's extent, has to stay as it is in the example.
    fixed = {label for window in network.windows for label in (window.axis, *window.labels)}
    given = sizes_by_name(network.equation, options.sizes)
    fixed.update(label for label, name in enumerate(network.names) if name in given)
    sizes: dict[int, Size] = {label: network.sizes[label] for label in fixed}
    while axes:
        axes.sort(key=lambda axis: (sum(n not in sizes for n in axis[0]), len(axis[0])))
        (labels, length), *axes = axes
        unknown = [label for label in labels if label not in sizes]
        if len(unknown) == 1:
            sizes[unknown[0]] = length // prod(sizes.get(n, 1) for n in labels)
        torch._check(prod(sizes.setdefault(n, network.sizes[n]) for n in labels) == length)
    return [sizes.get(label, size) for label, size in enumerate(network.sizes)]


def product_of(bound: Bound, tensors: Sequence[Any]) -> Product | None:
    """The call as separate einsums can run it. None if they cannot, or if the order has to wait
    for the true sizes. Each axis that broadcasts gets a label of its own."""
    if not bound.is_stepwise or bound.is_rearranged or bound.network.is_empty:
        return None
    tree, _ = bound.order()
    if len(tree) > 1 and not _holds_for_other_sizes(bound, tree):
        return None
    sizes, terms, layouts = list(bound.network.sizes), [], []
    for operand, tensor in zip(bound.network.operands, tensors):
        term = list(operand.axes)
        for axis, length in enumerate(tensor.shape):
            if is_one(length) and not is_one(bound.sizes[term[axis]]):
                term[axis] = len(sizes)
                sizes.append(1)
        terms.append(tuple(term))
        layouts.append(_layout(term, tensor))
    return Product(terms, bound.network.output, sizes, layouts, tree)


def _layout(term: Sequence[int], tensor: Any) -> Labels:
    strides = list(map(example, tensor.stride()))
    if 0 in strides:  # It was expanded, so its memory suggests no order.
        return tuple(term)
    return tuple(term[axis] for axis in slowest_first(strides))


def _holds_for_other_sizes(bound: Bound, tree: Tree) -> bool:
    network = bound.network
    for label, size in enumerate(bound.sizes):
        if type(size) is int:
            continue
        if size.node.hint is None:
            return False
        for other in (2, network.sizes[label] * _MOST_GROWTH):
            sizes = (*network.sizes[:label], other, *network.sizes[label + 1 :])
            if bound._replace(network=network._replace(sizes=sizes)).order()[0] != tree:
                return False
    return True
