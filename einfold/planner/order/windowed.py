"""The order of a network with windows, in which a tensor's size depends on what it has met."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import combinations, starmap
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

from einfold.planner.bind import Network
from einfold.planner.order.auto import LEAST_TO_ANNEAL, short_search
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import CONSTANT_DISCOUNT, MULTIPLY_ADDS_PER_ELEMENT, Tree
from einfold.planner.order.log_graph import log_graph_of_network
from einfold.planner.order.paths import depth_first, one_by_one
from einfold.planner.order.search import choose_order
from einfold.planner.pairing import Pairing
from einfold.planner.passes.windows.pairing import Node, Pairer
from einfold.planner.plan import SavedOrder

_MOST_FOR_EXACT = 8  # Operands. Some 3,000 splits, or a tenth of a second.
_MOST_FOR_GREEDY = 64  # It weighs every pair at every step.

Cost = tuple[int, int]
"""The largest intermediate, if that is what to minimize, and then the work."""


class _Subtree(NamedTuple):
    cost: Cost
    tensor: Node
    children: tuple["_Subtree", ...] = ()


def choose_windowed_order(network: Network, strategy: Any, goal: Goal) -> Order:
    """`choose_order` for a network that is not plain. Lowering chooses any labels to slice."""
    unbounded, count = goal._replace(max_size=None), len(network.operands)
    if isinstance(strategy, SavedOrder):
        return choose_order(network, strategy, unbounded)
    if not isinstance(strategy, str) or count < 3:
        return choose_order(_unfolded(network), strategy, unbounded)
    search = _Search(network, goal)
    own = search.exact() if count <= _MOST_FOR_EXACT else search.follow(_windows_first(network))
    if _MOST_FOR_EXACT < count <= _MOST_FOR_GREEDY:
        own = min(search.greedy(), own, key=attrgetter("cost"))
    if count <= _MOST_FOR_EXACT and strategy in ("auto", "anneal"):
        return Order(search.tree_of(own))
    # Any other search takes a separable filter for one that is not, so it gets a rival.
    if strategy == "auto" and own.cost[1] < LEAST_TO_ANNEAL:  # Unfolded, it may seem far longer.
        tree = short_search(log_graph_of_network(_unfolded(network), unbounded), unbounded)[0].tree
    else:
        tree = choose_order(_unfolded(network), strategy, unbounded).tree
    general = search.follow(tree)
    return Order(search.tree_of(min(general, own, key=attrgetter("cost"))))


class _Search:
    def __init__(self, network: Network, goal: Goal) -> None:
        self._pairer, self._minimize = Pairer(network), goal.minimize
        self._sizes = self._pairer.sizes
        self._constants = sum(1 << position for position in goal.constants)
        self._leaves = []
        for tensor in self._pairer.operands:
            while step := self._pairer.sum_alone(tensor):
                tensor = step[1]._replace(number=tensor.number)
            self._leaves.append(_Subtree((0, 0), tensor))
        self._everything = (1 << len(self._leaves)) - 1

    def exact(self) -> _Subtree:
        """The best tree, by dynamic programming over the subsets of the operands."""
        best = {leaf.tensor.members: leaf for leaf in self._leaves}
        for members in range(3, self._everything + 1):
            some = rest = members & (members - 1)  # Without its lowest, so each split is met once.
            while some:
                joined = self._join(best[members ^ some], best[some])
                if members not in best or joined.cost < best[members].cost:
                    best[members] = joined
                some = (some - 1) & rest
        return best[self._everything]

    def greedy(self) -> _Subtree:
        """The tree that always takes the step that frees the most memory."""
        alive, join = list(self._leaves), cache(self._join)

        def growth(subtree: _Subtree) -> int:
            return self._size(subtree.tensor) - sum(self._size(n.tensor) for n in subtree.children)

        while len(alive) > 1:
            joined = min(starmap(join, combinations(alive, 2)), key=growth)
            alive = [*(n for n in alive if not n.tensor.members & joined.tensor.members), joined]
        return alive[0]

    def follow(self, tree: Tree) -> _Subtree:
        nodes = list(self._leaves)
        for left, right in tree:
            nodes.append(self._join(nodes[left], nodes[right]))
        return nodes[-1]

    def tree_of(self, root: _Subtree) -> Tree:
        count, children, pending = len(self._leaves), {}, [root]

        def key(subtree: _Subtree) -> int:
            return count + subtree.tensor.members if subtree.children else subtree.tensor.number

        for subtree in pending:
            if subtree.children:
                children[key(subtree)] = list(map(key, subtree.children))
                pending += subtree.children
        return depth_first(children, key(root), count)

    def _join(self, left: _Subtree, right: _Subtree) -> _Subtree:
        (pairing, tensor), sizes = self._pairer.pair(left.tensor, right.tensor), self._sizes
        work = _time(pairing, sizes) if self._minimize == "time" else pairing.terms(sizes)
        work //= 1 if tensor.members & ~self._constants else CONSTANT_DISCOUNT
        counts = self._minimize == "size" and tensor.members != self._everything
        largest = max(left.cost[0], right.cost[0], self._size(tensor) * counts)
        return _Subtree((largest, left.cost[1] + right.cost[1] + work), tensor, (left, right))

    def _size(self, tensor: Node) -> int:
        return prod(self._sizes[label] for label in tensor.labels)


def _time(pairing: Pairing, sizes: Sequence[int]) -> int:
    """In multiply-adds. An element under a window is loaded once for each tap that meets it."""
    sides = pairing.rows, pairing.columns
    moved = (*(pairing.batch + side + pairing.summed for side in sides), pairing.kept)
    elements = sum(prod(sizes[label] for label in labels) for labels in moved)
    return pairing.terms(sizes) + MULTIPLY_ADDS_PER_ELEMENT * elements


def _windows_first(network: Network) -> Tree:
    """The operands that have windows, and then the others in turn, as filters are applied."""
    axes, operands = {window.axis for window in network.windows}, network.operands
    return one_by_one(
        sorted(range(len(operands)), key=lambda at: axes.isdisjoint(operands[at].axes))
    )


def _unfolded(network: Network) -> Network:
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
