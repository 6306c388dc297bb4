"""The order of a network with windows, in which a tensor's size depends on what it has met."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

from einfold.planner.bind import Network
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import CONSTANT_DISCOUNT, MULTIPLY_ADDS_PER_ELEMENT, Tree
from einfold.planner.order.paths import depth_first
from einfold.planner.order.search import choose_order
from einfold.planner.pairing import Pairing
from einfold.planner.plan import SavedOrder
from einfold.planner.windows.joining import Joiner, Part

_MOST_OPERANDS = 8  # Some 3,000 splits, or a tenth of a second.


def choose_windowed_order(network: Network, strategy: Any, goal: Goal) -> Order:
    """`choose_order` for a network that is not plain. Lowering chooses any labels to slice."""
    unbounded = goal._replace(max_size=None)
    if isinstance(strategy, SavedOrder):
        return choose_order(network, strategy, unbounded)
    if strategy in ("auto", "anneal") and 2 < len(network.operands) <= _MOST_OPERANDS:
        return Order(_cheapest_tree(network, goal.minimize, goal.constants))
    return choose_order(_opened(network), strategy, unbounded)


def unsliceable(network: Network) -> frozenset[int]:
    """The labels that a slice cannot fix by an offset alone."""
    in_windows = (label for window in network.windows for label in (window.axis, *window.labels))
    return frozenset((*in_windows, *network.spread))


def _cheapest_tree(network: Network, minimize: str, constants: Collection[int]) -> Tree:
    """The best tree, by dynamic programming over the subsets of the operands."""
    joiner, sizes = Joiner(network), network.sizes
    fixed = sum(1 << position for position in constants)
    best: dict[int, tuple[tuple[int, int], Part]] = {}  # The largest result counts first, or is 0.
    for part in joiner.operands:
        while pairing := joiner.sum_alone(part):
            part = part._replace(labels=pairing.kept)
        best[part.members] = (0, 0), part

    count = len(joiner.operands)
    everything = (1 << count) - 1
    children: dict[int, tuple[int, int]] = {}
    for members in range(3, everything + 1):
        some = rest = members & (members - 1)  # Without its lowest, so each split is met once.
        while some:
            (left_cost, left), (right_cost, right) = best[members ^ some], best[some]
            pairing = joiner.join(left, right)
            work = _time(pairing, sizes) if minimize == "time" else pairing.terms(sizes)
            work //= 1 if members & ~fixed else CONSTANT_DISCOUNT
            largest = max(left_cost[0], right_cost[0])
            if minimize == "size" and members != everything:
                largest = max(largest, prod(sizes[label] for label in pairing.kept))
            cost = largest, left_cost[1] + right_cost[1] + work
            if members not in best or cost < best[members][0]:
                best[members] = cost, Part(count + members, members, pairing.kept)
                children[count + members] = left.number, right.number
            some = (some - 1) & rest
    return depth_first(children, best[everything][1].number, count)


def _time(pairing: Pairing, sizes: Sequence[int]) -> int:
    """In multiply-adds. An element under a window is loaded once for each tap that meets it."""
    sides = pairing.rows, pairing.columns
    moved = (*(pairing.batch + side + pairing.summed for side in sides), pairing.kept)
    elements = sum(prod(sizes[label] for label in labels) for labels in moved)
    return pairing.terms(sizes) + MULTIPLY_ADDS_PER_ELEMENT * elements


def _opened(network: Network) -> Network:
    """The plain network in which each window is its labels, for searches that know no windows."""
    under = {window.axis: window.labels for window in network.windows}

    def labels(axes: Collection[int]) -> tuple[int, ...]:
        every = dict.fromkeys(n for axis in axes for n in under.get(axis, (axis,)))
        return tuple(n for n in every if network.sizes[n] != 1 and n not in network.spread)

    operands = tuple(
        operand._replace(labels=labels([n for n in operand.axes if n in (*operand.labels, *under)]))
        for operand in network.operands
    )
    return network._replace(operands=operands, output=labels(network.output), windows=(), spread=())
