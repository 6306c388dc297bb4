"""Choose labels to slice, so that a tree's intermediates fit a bound and little is repeated."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf, log2

import numpy as np
from numpy.typing import NDArray

from einfold.planner.bind import Network
from einfold.planner.order.exact import exact_effort
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import Graph, LabelSet, Tree, graph_of
from einfold.planner.order.refine import refine

_EFFORT_TO_RESHAPE = 2_000_000  # Splits weighed: a tenth of a second or two.
_MOST_OPERANDS_TO_RESTART = 15
_FIRST_LABELS_TRIED = 4
_WIDTHS = (8, 6, 4)
_ROUNDING = 1e-9  # Of sums of logarithms.
_LEAST_HARM = 1e-3  # Among labels that repeat next to nothing, the most useful one wins.


def largest_intermediate(network: Network, order: Order) -> int:
    """The most elements in a slice of a tensor that is neither an operand nor the result."""
    return Fitter(network, Goal()).largest(order)


class Fitter:
    """Makes orders of one network meet a goal's `max_size`."""

    def __init__(self, network: Network, goal: Goal) -> None:
        self.graph, self._goal = graph_of(network, goal.minimize, goal.constants), goal
        self._presummed = [
            term
            for term, operand in zip(self.graph.terms, network.operands)
            if len(term) < len(operand.labels)
        ]

    def largest(self, order: Order) -> int:
        """The most elements in a slice of an intermediate."""
        stored = self._stored(order.tree, self.graph.labels_along(order.tree))
        return max((self.graph.size(each.difference(order.sliced)) for each in stored), default=0)

    def rank(self, order: Order) -> tuple[int, int, int]:
        """Lower is better: first to fit, then by cost, then with few slices."""
        graph, max_size = self.graph, self._goal.max_size
        bound = 0 if graph.minimize == "size" and max_size is None else max_size
        excess = 0 if bound is None else max(self.largest(order) - bound, 0)
        if graph.minimize == "size":
            graph = graph._replace(minimize="flops")
        return excess, graph.slicing(order.sliced).total(order.tree), graph.size(order.sliced)

    def slice(self, order: Order) -> Order:
        """The same tree with the slices that it needs, as far as `whole` allows them."""
        max_size = self._goal.max_size
        if max_size is None or (not order.sliced and self.largest(order) <= max_size):
            return order
        return Order(order.tree, self._ledger(order).finish())

    def reshape(self, tree: Tree) -> Order:
        """Slice a tree, and change it to suit its slices."""
        goal, count = self._goal, len(self.graph.terms)
        if goal.max_size is None or self.largest(Order(tree)) <= goal.max_size:
            return Order(tree)
        plain = self.slice(Order(tree))
        restarts = _FIRST_LABELS_TRIED if count <= _MOST_OPERANDS_TO_RESTART else 1
        effort = _EFFORT_TO_RESHAPE // (2 * restarts * len(plain.sliced) + 1)
        widths = [width for width in _WIDTHS if exact_effort(width) * count <= effort]
        if count <= _MOST_OPERANDS_TO_RESTART and exact_effort(count) <= effort:
            widths = [count]
        if goal.minimize == "size" or not widths:
            return plain
        strict = self.graph._replace(max_size=goal.max_size, fine=self.rank(plain)[1])
        found = [plain]
        for order in self._stages(tree, restarts, widths[0], effort):
            forced = refine(strict.slicing(order.sliced), order.tree, widths[0], effort)
            found.append(self.slice(Order(forced, order.sliced)))
        return min(found, key=self.rank)

    def _stages(self, tree: Tree, restarts: int, width: int, effort: int) -> Iterator[Order]:
        """Slice one label at a time, and improve the tree after each."""
        yield Order(tree)
        for first in self._ledger(Order(tree)).ranked()[:restarts]:
            order, labels = Order(tree), [first]
            while labels:
                sliced = (*order.sliced, labels[0])
                order = Order(refine(self.graph.slicing(sliced), order.tree, width, effort), sliced)
                yield order
                labels = self._ledger(order).ranked()

    def _stored(self, tree: Tree, labels: list[LabelSet]) -> list[LabelSet]:
        return self._presummed + labels[len(self.graph.terms) : -1] if tree else []

    def _ledger(self, order: Order) -> "_Ledger":
        labels = self.graph.labels_along(order.tree)
        return _Ledger(self.graph, order, labels, self._stored(order.tree, labels), self._goal)


class _Ledger:
    """One tree's sizes and costs as logarithms, kept up to date as labels are sliced."""

    def __init__(
        self,
        graph: Graph,
        order: Order,
        labels: Sequence[LabelSet],
        stored: Sequence[LabelSet],
        goal: Goal,
    ) -> None:
        assert goal.max_size is not None
        self._output, self._whole = graph.output, goal.whole
        self._log_sizes = [log2(size) for size in graph.sizes]
        self._stored, self._holders = stored, _positions(stored)
        bound = log2(2 * goal.max_size + 1) - 1  # The half keeps rounding from mattering.
        self._excess = np.array([log2(graph.size(tensor)) - bound for tensor in stored] + [-inf])

        count = len(graph.terms)
        timed = graph if graph.minimize == "time" else graph._replace(minimize="flops")
        self._cost = np.array([log2(n + 1) for n in timed.step_costs(order.tree, labels)[count:]])
        self._steps = _positions(labels[left] | labels[right] for left, right in order.tree)
        self._next = {node - count: at for at, pair in enumerate(order.tree) for node in pair}
        self._varies = np.zeros(len(order.tree), bool)
        self._repeats = np.zeros(len(order.tree))  # How often each step would run if it varied.

        self._sliced: dict[int, None] = {}  # An ordered set.
        for label in order.sliced:
            self._slice(label)

    def ranked(self) -> list[int]:
        """The free labels of the largest tensor that has any and is too large, best first."""
        excess = self._excess.copy()
        free: LabelSet = frozenset()
        while not free and excess[largest := int(excess.argmax())] > 0:
            free = self._stored[largest].difference(self._sliced, self._whole)
            excess[largest] = -inf
        if not free:
            return []
        if_varied = self._cost + self._repeats
        now = np.where(self._varies, if_varied, self._cost)
        shares = np.exp2(now - (total := np.logaddexp2.reduce(now)))
        varied = shares[self._varies].sum()

        def harm_per_gain(label: int) -> tuple[float, bool]:
            size, steps = self._log_sizes[label], self._steps[label]
            varies = self._varies[steps]
            repeated = varied - shares[steps[varies]].sum()
            terms = np.concatenate(
                [
                    [0, size + log2(repeated) if repeated > _ROUNDING else -inf],
                    if_varied[steps[~varies & (self._repeats[steps] > _ROUNDING)]] - total,
                    if_varied[self._fixed_after(label)] + size - total,
                ]
            )
            harm = round(np.logaddexp2.reduce(terms), 6) + _LEAST_HARM
            gain = np.clip(self._excess[self._holders[label]], 0, size).sum()
            return harm / gain, label not in self._output  # An output's slices need no adding up.

        return sorted(sorted(free), key=harm_per_gain)

    def finish(self) -> tuple[int, ...]:
        """Slice until the tree fits, then restore the labels that later ones made needless."""
        while labels := self.ranked():
            self._slice(labels[0])
        for label in list(self._sliced):
            holders, size = self._holders[label], self._log_sizes[label]
            if (self._excess[holders] + size <= 0).all():
                self._excess[holders] += size
                del self._sliced[label]
        return tuple(sorted(self._sliced))

    def _slice(self, label: int) -> None:
        size, steps = self._log_sizes[label], self._steps[label]
        self._sliced[label] = None
        self._excess[self._holders[label]] -= size
        self._repeats += size
        self._repeats[steps] -= size
        self._varies[self._fixed_after(label)] = True
        self._varies[steps] = True

    def _fixed_after(self, label: int) -> list[int]:
        """The steps after the one that sums a label, as far as they do not vary yet."""
        steps = []
        step = self._next.get(self._steps[label][-1])
        while step is not None and not self._varies[step]:
            steps.append(step)
            step = self._next.get(step)
        return steps


def _positions(sets: Iterable[LabelSet]) -> Mapping[int, NDArray[np.intp]]:
    """For each label, which of the sets have it."""
    found = defaultdict(list)
    for position, labels in enumerate(sets):
        for label in labels:
            found[label].append(position)
    arrays = {label: np.array(positions) for label, positions in found.items()}
    return defaultdict(lambda: np.zeros(0, np.intp), arrays)
