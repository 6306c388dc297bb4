"""Orders under a bound on their intermediates: the slicer's labels, and a tree to suit them."""

from collections.abc import Iterator
from math import inf

from einfold.planner.bind import Network
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem, Tensor, dense_strides
from einfold.planner.order.entries import refine
from einfold.planner.order.exact import exact_seconds
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import Graph, Tree, graph_of
from einfold.planner.pairing import pair_up
from einfold.planner.passes.slices.estimate import Slicing
from einfold.planner.passes.slices.slicer import Slicer
from einfold.planner.passes.slices.split import Limits, Sliceable

_SECONDS_TO_RESHAPE = 0.03  # Nominal ones, over all the trees that are tried.
_MOST_STEPS_SLICED = 6000  # Of all those trees. The slicer takes about half a second for them.
_AMPLE_SECONDS = 4  # A shorter time limit allows fewer.
_MOST_OPERANDS_TO_RESTART = 15
_FIRST_LABELS_TRIED = 4
_SUBTREE_LEAVES = (10, 8, 6, 4)  # Of the subtrees that are solved exactly, as time allows.


def with_dense_operands(network: Network, tree: Tree) -> Sliceable:
    """The problem of a tree, as far as it is known before the operands' strides are."""
    sizes, dtype = network.sizes, working_dtype(network.dtype)
    tensors = tuple(
        Tensor(number, dense_strides(operand.labels, sizes), dtype)
        for number, operand in enumerate(network.operands)
    )
    steps, result = pair_up(network, tree), dense_strides(network.kept, sizes)
    problem = Problem(sizes, tensors, steps, dtype, result, "highest", network.semiring)
    return Sliceable(problem, dtype)


class Fitter:
    """It makes the orders of one network meet a goal's `max_size`."""

    def __init__(self, network: Network, goal: Goal) -> None:
        self.graph = graph_of(network, goal.minimize, goal.constants)
        self._network, self._goal = network, goal
        self._presummed = [
            term
            for term, operand in zip(self.graph.terms, network.operands)
            if len(term) < len(operand.labels)
        ]

    def largest(self, order: Order) -> int:
        """The most elements in a slice of a tensor that is neither an operand nor the result."""
        made = self.graph.labels_along(order.tree)[len(self.graph.terms) : -1]
        stored = self._presummed + made if order.tree else []
        return max((self.graph.size(each.difference(order.sliced)) for each in stored), default=0)

    def rank(self, order: Order) -> tuple[int, int, int]:
        """A key that is lower for a better order: first to fit, then by cost, then by slices."""
        graph, max_size = self.graph, self._goal.max_size
        bound = 0 if graph.minimize == "size" and max_size is None else max_size
        excess = 0 if bound is None else max(self.largest(order) - bound, 0)
        if graph.minimize == "size":
            graph = graph._replace(minimize="flops")
        return excess, graph.slicing(order.sliced).total(order.tree), graph.size(order.sliced)

    def running_time(self, order: Order) -> int:
        """How long all of an order's slices take, counted in multiply-adds."""
        return self.graph._replace(minimize="time").slicing(order.sliced).total(order.tree)

    def strict(self, order: Order) -> Graph:
        """The graph in which each element of a tensor over `max_size` costs as much as an order."""
        return self.graph._replace(max_size=self._goal.max_size or 0, fine=self.rank(order)[1])

    def slice(self, order: Order, is_final: bool = True) -> Order:
        """The same tree with the slices that it needs, as far as `whole` allows them. Only a tree
        that `is_final` is worth the time to improve on the first choice."""
        max_size = self._goal.max_size
        if max_size is None or (not order.sliced and self.largest(order) <= max_size):
            return order
        slicer, slicing = self._slicer(order)
        slicing = slicer.restore(slicer.narrow(slicing))
        slicing = slicer.improve(slicing) if is_final and not self._goal.time_limit else slicing
        return Order(order.tree, tuple(sorted(slicing.widths)))

    def reshape(self, tree: Tree) -> Order:
        """Slice a tree, and change it to suit its slices."""
        goal, count = self._goal, len(self.graph.terms)
        if goal.max_size is None or self.largest(Order(tree)) <= goal.max_size:
            return Order(tree)
        plain = self.slice(Order(tree))
        restarts = _FIRST_LABELS_TRIED if count <= _MOST_OPERANDS_TO_RESTART else 1
        most_steps = _MOST_STEPS_SLICED * min((goal.time_limit or inf) / _AMPLE_SECONDS, 1)
        trees = 2 * restarts * len(plain.sliced) + 1
        if goal.minimize == "size" or trees * count > most_steps:
            return plain
        seconds = _SECONDS_TO_RESHAPE / trees
        leaves = next(n for n in _SUBTREE_LEAVES if exact_seconds(n) * count <= seconds)
        if count <= _MOST_OPERANDS_TO_RESTART and exact_seconds(count) <= seconds:
            leaves = count
        strict = self.strict(plain)
        found = [plain]
        for order in self._label_by_label(tree, restarts, leaves, seconds):
            forced = refine(strict.slicing(order.sliced), order.tree, leaves, seconds)
            found.append(self.slice(Order(forced, order.sliced), is_final=False))
        best = min(found, key=self.rank)
        return best if best is plain else self.slice(best)

    def _label_by_label(
        self, tree: Tree, restarts: int, leaves: int, seconds: float
    ) -> Iterator[Order]:
        """Slice one label at a time, and improve the tree after each."""
        yield Order(tree)
        for first in self._ranked(Order(tree))[:restarts]:
            order, labels = Order(tree), [first]
            while labels:
                sliced = (*order.sliced, labels[0])
                graph = self.graph.slicing(sliced)
                order = Order(refine(graph, order.tree, leaves, seconds), sliced)
                yield order
                labels = self._ranked(order)

    def _ranked(self, order: Order) -> list[int]:
        slicer, slicing = self._slicer(order)
        return slicer.ranked(slicing)

    def _slicer(self, order: Order) -> tuple[Slicer, Slicing]:
        """The slicer of an order's tree, which weighs its steps as the search does."""
        graph, goal, tree = self.graph, self._goal, order.tree
        graph = graph if graph.minimize == "time" else graph._replace(minimize="flops")
        of_pairs = iter(graph.step_costs(tree, graph.labels_along(tree))[len(graph.terms) :])
        source = with_dense_operands(self._network, tree)._replace(whole=goal.whole)
        costs = [
            next(of_pairs) + 1 if len(step.inputs) == 2 else step.terms(graph.sizes)
            for step in source.problem.pairings
        ]
        slicer = Slicer(source, Limits(None, goal.max_size, goal.time_limit), costs=costs)
        return slicer, slicer.estimator.of(dict.fromkeys(order.sliced, 1))
