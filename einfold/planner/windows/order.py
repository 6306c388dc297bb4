"""The order of a network with windows, in which a tensor's size depends on what it has met."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import combinations, starmap
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

from einfold.planner.bind import Network
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import CONSTANT_DISCOUNT, MULTIPLY_ADDS_PER_ELEMENT, Tree
from einfold.planner.order.search import choose_order
from einfold.planner.pairing import Pairing
from einfold.planner.plan import SavedOrder
from einfold.planner.windows.joining import Joiner, Part

_MOST_FOR_EXACT = 8  # Operands. Some 3,000 splits, or a tenth of a second.
_MOST_FOR_GREEDY = 64  # It weighs every pair at every step.

Cost = tuple[int, int]
"""The largest intermediate, if that is what to minimize, and then the work."""


class _Subtree(NamedTuple):
    cost: Cost
    part: Part
    children: tuple["_Subtree", ...] = ()


def choose_windowed_order(network: Network, strategy: Any, goal: Goal) -> Order:
    """`choose_order` for a network that is not plain. Lowering chooses any labels to slice."""
    unbounded, count = goal._replace(max_size=None), len(network.operands)
    if isinstance(strategy, SavedOrder):
        return choose_order(network, strategy, unbounded)
    if strategy not in ("auto", "anneal") or not 2 < count <= _MOST_FOR_GREEDY:
        return choose_order(_opened(network), strategy, unbounded)
    search = _Search(network, goal)
    if count <= _MOST_FOR_EXACT:
        return Order(search.tree_of(search.exact()))
    general = search.follow(choose_order(_opened(network), strategy, unbounded).tree)
    return Order(search.tree_of(min(general, search.greedy(), key=attrgetter("cost"))))


def unsliceable(network: Network) -> frozenset[int]:
    """The labels that a slice cannot fix by an offset alone."""
    in_windows = (label for window in network.windows for label in (window.axis, *window.labels))
    return frozenset((*in_windows, *network.spread))


class _Search:
    def __init__(self, network: Network, goal: Goal) -> None:
        self._joiner, self._sizes, self._minimize = Joiner(network), network.sizes, goal.minimize
        self._constants = sum(1 << position for position in goal.constants)
        self._leaves = []
        for part in self._joiner.operands:
            while pairing := self._joiner.sum_alone(part):
                part = part._replace(labels=pairing.kept)
            self._leaves.append(_Subtree((0, 0), part))
        self._everything = (1 << len(self._leaves)) - 1

    def exact(self) -> _Subtree:
        """By dynamic programming over the subsets of the operands."""
        best = {leaf.part.members: leaf for leaf in self._leaves}
        for members in range(3, self._everything + 1):
            some = rest = members & (members - 1)  # Without its lowest, so each split is met once.
            while some:
                joined = self._join(best[members ^ some], best[some])
                if members not in best or joined.cost < best[members].cost:
                    best[members] = joined
                some = (some - 1) & rest
        return best[self._everything]

    def greedy(self) -> _Subtree:
        """Always take the step that frees the most memory."""
        alive, join = list(self._leaves), cache(self._join)

        def growth(subtree: _Subtree) -> int:
            return self._size(subtree.part) - sum(self._size(n.part) for n in subtree.children)

        while len(alive) > 1:
            joined = min(starmap(join, combinations(alive, 2)), key=growth)
            alive = [*(n for n in alive if not n.part.members & joined.part.members), joined]
        return alive[0]

    def follow(self, tree: Tree) -> _Subtree:
        nodes = list(self._leaves)
        for left, right in tree:
            nodes.append(self._join(nodes[left], nodes[right]))
        return nodes[-1]

    def tree_of(self, root: _Subtree) -> Tree:
        pairs: list[tuple[int, int]] = []

        def number(subtree: _Subtree) -> int:
            if not subtree.children:
                return subtree.part.number
            left, right = map(number, subtree.children)
            pairs.append((left, right))
            return len(self._leaves) + len(pairs) - 1

        number(root)
        return tuple(pairs)

    def _join(self, left: _Subtree, right: _Subtree) -> _Subtree:
        pairing, sizes = self._joiner.join(left.part, right.part), self._sizes
        part = Part(-1, left.part.members | right.part.members, pairing.kept)
        work = _time(pairing, sizes) if self._minimize == "time" else pairing.terms(sizes)
        work //= 1 if part.members & ~self._constants else CONSTANT_DISCOUNT
        counts = self._minimize == "size" and part.members != self._everything
        largest = max(left.cost[0], right.cost[0], self._size(part) * counts)
        return _Subtree((largest, left.cost[1] + right.cost[1] + work), part, (left, right))

    def _size(self, part: Part) -> int:
        return prod(self._sizes[label] for label in part.labels)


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
