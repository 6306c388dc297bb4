"""Choose labels to slice, so that a tree's intermediates fit a bound and little is repeated."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf, log2

import numpy as np
from numpy.typing import NDArray

from einfold.planner.bind import Network
from einfold.planner.order.exact import splits
from einfold.planner.order.goal import RESULT, Goal, Order
from einfold.planner.order.graph import (
    MULTIPLY_ADDS_PER_ELEMENT,
    Graph,
    Tree,
    bits,
    labels_along,
    mask_of,
)
from einfold.planner.order.refine import refine

_SPLITS_TO_RESHAPE = 200_000  # A tenth of a second or two.
_MOST_OPERANDS_TO_RESTART = 12
_FIRST_LABELS_TRIED = 4
_ROUNDING = 1e-9  # Of sums of logarithms.
_LEAST_OVERHEAD = 1e-3  # Among labels that repeat next to nothing, the most useful one wins.


class SlicedGraph(Graph):
    """A graph whose steps cost what they do over all slices. Sliced labels are never summed here,
    so a tensor's labels say whether it changes from slice to slice."""

    def __init__(self, whole: Graph, sliced: int, max_size: int = 0, fine: int = 0) -> None:
        """Each element of a tensor that has more than `max_size` costs `fine`."""
        self.terms, self.constants = whole.terms, whole.constants
        self.output = whole.output | sliced
        self.cost = self._time_cost if whole.minimize == "time" else self._flops_cost
        self._whole, self._sliced = whole, sliced
        self._max_size, self._fine = max_size, fine

    def size(self, labels: int) -> int:
        """Elements over all slices."""
        return self._whole.size(labels | self._sliced if labels & self._sliced else labels)

    def _flops_cost(self, left: int, right: int, result: int) -> int:
        elements = self._whole.size(result & ~self._sliced) if self._fine else 0
        return self.size(left | right) + (elements > self._max_size) * elements * self._fine

    def _time_cost(self, left: int, right: int, result: int) -> int:
        # Neighbouring slices run together, so an input that they share is read about once.
        moved = self.size(left) + self.size(right) + self.size(result)
        return self._flops_cost(left, right, result) + MULTIPLY_ADDS_PER_ELEMENT * moved


def largest_intermediate(network: Network, order: Order, goal: Goal) -> int:
    """The most elements in a tensor that `goal.max_size` applies to."""
    return _largest(Graph(network, "flops"), order, goal)


def sliced_cost(graph: Graph, order: Order) -> int:
    """The cost of all the slices, by the graph's objective."""
    if not order.sliced:
        return graph.total(order.tree)
    return SlicedGraph(graph, mask_of(order.sliced)).total(order.tree)


def slice_further(network: Network, order: Order, goal: Goal, reshape: bool = False) -> Order:
    """Slice more labels until the intermediates fit, or as nearly as `goal.whole` allows. With
    `reshape`, the tree is improved to suit them."""
    if goal.max_size is None or network.is_empty:
        return order
    return fit(Graph(network, goal.minimize, goal.constants), order, goal, reshape)


def fit(graph: Graph, order: Order, goal: Goal, reshape: bool) -> Order:
    """`slice_further` for a graph."""
    if goal.max_size is None or _largest(graph, order, goal) <= goal.max_size:
        return order
    plain = _Slicer(graph, order, goal).finish()
    if not reshape or goal.minimize == "size" or _largest(graph, plain, goal) > goal.max_size:
        return plain
    is_small = len(graph.terms) <= _MOST_OPERANDS_TO_RESTART
    firsts = _Slicer(graph, order, goal).ranked()[: _FIRST_LABELS_TRIED if is_small else 1]
    rounds = 2 * len(firsts) * (len(plain.sliced) - len(order.sliced) + 1)
    effort = _SPLITS_TO_RESHAPE // rounds
    if effort < splits(4) * len(graph.terms):
        return plain
    found = [plain, *_reshaped(graph, order, goal, firsts, effort, sliced_cost(graph, plain))]
    return min(found, key=lambda each: (sliced_cost(graph, each), graph.size(mask_of(each.sliced))))


def _reshaped(
    graph: Graph, start: Order, goal: Goal, firsts: list[int], effort: int, fine: int
) -> Iterable[Order]:
    """Slice one label at a time. After each, improve the tree, and also try forcing it to fit."""
    assert goal.max_size is not None
    count = len(graph.terms)
    width = count if splits(count) <= effort else 6 if splits(6) * count <= effort else 4

    def forced(order: Order, max_size: int) -> Order:
        strict = SlicedGraph(graph, mask_of(order.sliced), max_size, fine)
        tree = refine(strict, order.tree, width, effort)
        return _Slicer(graph, Order(tree, order.sliced), goal).finish(keep=start.sliced)

    yield forced(start, goal.max_size)
    for first in firsts:
        order, labels = start, [first]
        while labels:
            sliced = (*order.sliced, labels[0])
            tree = refine(SlicedGraph(graph, mask_of(sliced)), order.tree, width, effort)
            order = Order(tree, sliced)
            yield forced(order, goal.max_size)
            labels = _Slicer(graph, order, goal).ranked()


def _stored(graph: Graph, tree: Tree, labels: list[int], goal: Goal) -> list[int]:
    """The labels of the tensors that must always fit, and last those of the result."""
    count = len(graph.terms)
    presummed = [term for term, given in zip(graph.terms, graph.operands) if tree and term != given]
    bounded = [graph.operands[at] for at in sorted(goal.bounded - {RESULT})]
    return [*presummed, *bounded, *labels[count:-1], graph.output]


def _bounds_result(graph: Graph, sliced: int, goal: Goal) -> bool:
    return RESULT in goal.bounded or bool(sliced & ~graph.output)


def _largest(graph: Graph, order: Order, goal: Goal) -> int:
    labels, sliced = labels_along(order.tree, graph.terms, graph.output), mask_of(order.sliced)
    stored = _stored(graph, order.tree, labels, goal)
    if not _bounds_result(graph, sliced, goal):
        stored.pop()
    return max((graph.size(tensor & ~sliced) for tensor in stored), default=0)


class _Slicer:
    """One tree's sizes and costs as logarithms, kept up to date as labels are sliced."""

    def __init__(self, graph: Graph, order: Order, goal: Goal) -> None:
        assert goal.max_size is not None
        self._graph, self._start, self._goal = graph, order, goal
        self._log_sizes = [log2(size) for size in graph.label_sizes]
        labels = labels_along(order.tree, graph.terms, graph.output)

        self._stored = _stored(graph, order.tree, labels, goal)
        self._holders = _positions(self._stored)
        bound = log2(2 * goal.max_size + 1) - 1  # The half keeps rounding from mattering.
        self._excess = np.array([log2(graph.size(tensor)) - bound for tensor in self._stored])

        # An operand counts as a step, which sums the labels that it alone has.
        self._parent = [-1] * len(labels)
        self._cost = np.zeros(len(labels))  # Of each step, if it is never repeated.
        cost = graph.cost if goal.minimize == "time" else graph.multiply_adds
        steps = list(graph.operands)
        for node, (left, right) in enumerate(order.tree, len(steps)):
            self._parent[left] = self._parent[right] = node
            self._cost[node] = log2(cost(labels[left], labels[right], labels[node]))
            steps.append(labels[left] | labels[right])
        self._steps = _positions(steps)
        self._varies = np.zeros(len(labels), bool)
        self._repeats = np.zeros(len(labels))  # How often each step would repeat if it varied.

        self._sliced: dict[int, None] = {}  # An ordered set.
        for label in order.sliced:
            self._slice(label)

    def ranked(self) -> list[int]:
        """The free labels of the largest tensor that has any and is too large, best first."""
        excess, sliced = self._excess.copy(), mask_of(self._sliced)
        if not _bounds_result(self._graph, sliced, self._goal):
            excess[-1] = -inf
        taken = sliced | mask_of(self._goal.whole)
        while excess[largest := excess.argmax()] > 0 and not self._stored[largest] & ~taken:
            excess[largest] = -inf
        if excess[largest] <= 0:
            return []

        if_varied = self._cost + self._repeats
        now = np.where(self._varies, if_varied, self._cost)
        shares = np.exp2(now - (total := np.logaddexp2.reduce(now)))
        varied = shares[self._varies].sum()

        def harm_per_gain(label: int) -> tuple[float, bool]:
            size, steps = self._log_sizes[label], self._steps[label]
            varies = self._varies[steps]
            repeated = max(varied - shares[steps[varies]].sum(), 0)
            terms = np.concatenate(
                [
                    [0, size + log2(repeated) if repeated else -inf],
                    if_varied[steps[~varies & (self._repeats[steps] > _ROUNDING)]] - total,
                    if_varied[self._fixed_above(label)] + size - total,
                ]
            )
            gain = np.clip(excess[self._holders[label]], 0, size).sum()
            harm = round(np.logaddexp2.reduce(terms), 6) + _LEAST_OVERHEAD
            return harm / gain, not self._graph.output >> label & 1  # Outputs need no adding up.

        return sorted(bits(self._stored[largest] & ~taken), key=harm_per_gain)

    def finish(self, keep: Iterable[int] | None = None) -> Order:
        """Slice until the tree fits, then restore the labels that later ones made needless."""
        while labels := self.ranked():
            self._slice(labels[0])
        kept = set(self._start.sliced if keep is None else keep)
        for label in [label for label in self._sliced if label not in kept]:
            excess = self._excess.copy()
            excess[self._holders[label]] += self._log_sizes[label]
            too_large = excess > np.maximum(self._excess, 0)
            too_large[-1] &= _bounds_result(
                self._graph, mask_of(self._sliced) ^ 1 << label, self._goal
            )
            if not too_large.any():
                self._excess = excess
                del self._sliced[label]
        return Order(self._start.tree, tuple(sorted(self._sliced)))

    def _slice(self, label: int) -> None:
        size, steps = self._log_sizes[label], self._steps[label]
        self._sliced[label] = None
        self._excess[self._holders[label]] -= size
        self._repeats += size
        self._repeats[steps] -= size
        self._varies[self._fixed_above(label)] = True
        self._varies[steps] = True

    def _fixed_above(self, label: int) -> list[int]:
        """The steps after the one that sums a label, as far as they do not vary yet."""
        nodes = []
        node = self._parent[self._steps[label][-1]]
        while node >= 0 and not self._varies[node]:
            nodes.append(node)
            node = self._parent[node]
        return nodes


def _positions(masks: Iterable[int]) -> Mapping[int, NDArray[np.intp]]:
    """For each label, which of the masks have it."""
    found = defaultdict(list)
    for position, mask in enumerate(masks):
        for label in bits(mask):
            found[label].append(position)
    arrays = {label: np.array(positions) for label, positions in found.items()}
    return defaultdict(lambda: np.zeros(0, np.intp), arrays)
