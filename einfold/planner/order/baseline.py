"""The tree that opt_einsum's `"greedy"` finds, so that switching from it never costs.

Its rule is to take the step that frees the most memory. It knows a tensor by its set of labels,
so two with the same set are multiplied at once, and a step that was proposed for a set is open to
a later tensor with that set. Its time is quadratic in the number of tensors that share a label.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf

from einfold.planner.order.graph import Tree
from einfold.planner.order.log_graph import FLOAT_BITS, LogGraph, holder_counts, power
from einfold.planner.order.random_stream import RandomStream
from einfold.planner.order.remainder import GONE

_LARGEST = 2.0**FLOAT_BITS


class _LabelSet:
    def __init__(self, labels: Sequence[int], elements: float) -> None:
        self.labels, self.elements = list(labels), elements
        self.tensor = GONE
        """The tensor that has these labels now."""


def baseline_tree(graph: LogGraph) -> Tree:
    """The graph's terms must still have the labels that they alone have."""
    search = _Search(graph)
    for tensor, term in enumerate(graph.terms):
        search.place(tensor, search.set_of(term))
    search.propose_first_steps()
    search.take_proposed_steps()
    search.join_parts()
    return tuple(search.pairs)


class _Search:
    def __init__(self, graph: LogGraph) -> None:
        self._count = len(graph.terms)
        # Whole numbers, so that ties are exact and break as they do in opt_einsum.
        self._sizes = [_rounded(power(bits)) for bits in graph.bits]
        # A label of every term counts as the output's, since only the last step can sum it.
        self._is_kept = [count == self._count for count in holder_counts(graph)]
        for label in graph.output:
            self._is_kept[label] = True
        random = RandomStream(0)
        self._hashes = [random.integer() << 31 | random.integer() for _ in graph.bits]
        self._sets: dict[int, _LabelSet] = {}  # By the hashes of their labels.
        self._holders: list[list[_LabelSet]] = [[] for _ in graph.bits]
        self._marks = [False] * len(graph.bits)
        self._product: list[int] = []
        self._proposed: list[tuple[_LabelSet, _LabelSet, _LabelSet]] = []
        self._waiting: list[tuple[float, int, int, int]] = []
        self.pairs: list[tuple[int, int]] = []

    def set_of(self, labels: Sequence[int]) -> _LabelSet:
        key = 0
        for label in labels:
            key ^= self._hashes[label]
        if key not in self._sets:
            self._sets[key] = _LabelSet(labels, self._elements(labels))
        return self._sets[key]

    def place(self, tensor: int, labels: _LabelSet) -> None:
        if labels.tensor != GONE:
            labels.tensor = self._step(labels.tensor, tensor)
            return
        labels.tensor = tensor
        for label in labels.labels:
            if not self._is_kept[label]:
                self._holders[label].append(labels)

    def propose_first_steps(self) -> None:
        for holders in self._holders:
            in_order = sorted(holders, key=lambda each: each.tensor)
            for first in range(len(in_order) - 1):
                self._propose(in_order[first], in_order, first + 1)

    def take_proposed_steps(self) -> None:
        neighbours: list[_LabelSet] = []
        listed_at = [0] * (2 * self._count)  # For each tensor, after how many steps.
        while self._waiting:
            first, second, product = self._proposed[heappop(self._waiting)[3]]
            if first.tensor == GONE or second.tensor == GONE:
                continue
            self.place(self._step(self._remove(first), self._remove(second)), product)
            neighbours.clear()
            listed_at[product.tensor] = len(self.pairs)
            for label in product.labels:
                for other in self._holders[label]:
                    if listed_at[other.tensor] != len(self.pairs):
                        listed_at[other.tensor] = len(self.pairs)
                        neighbours.append(other)
            if neighbours:
                self._propose(product, neighbours, 0)

    def join_parts(self) -> None:
        """Multiply the parts that share no summed label, the smallest first."""
        kept: dict[int, list[int]] = {}
        for each in self._sets.values():
            if each.tensor != GONE:
                kept[each.tensor] = [label for label in each.labels if self._is_kept[label]]
        waiting = sorted([(self._elements(labels), tensor) for tensor, labels in kept.items()])
        while len(waiting) > 1:
            first, second = heappop(waiting)[1], heappop(waiting)[1]
            tensor = self._step(first, second)
            kept[tensor] = list(self._labels_of_product(kept[first], kept[second]))
            heappush(waiting, (self._elements(kept[tensor]), tensor))

    def _propose(self, own: _LabelSet, others: list[_LabelSet], start: int) -> None:
        """Propose the best step with one of the others, from `start` on."""
        least, later, earlier, best = inf, 0, 0, own
        for at in range(start, len(others)):
            other = others[at]
            product = self._elements(self._labels_of_product(own.labels, other.labels))
            growth = product - own.elements - other.elements
            high, low = max(own.tensor, other.tensor), min(own.tensor, other.tensor)
            if (growth, high, low) < (least, later, earlier):
                least, later, earlier, best = growth, high, low, other
        heappush(self._waiting, (least, later, earlier, len(self._proposed)))
        labels = self._labels_of_product(own.labels, best.labels)
        self._proposed.append((own, best, self.set_of(labels)))

    def _labels_of_product(self, first: Sequence[int], second: Sequence[int]) -> list[int]:
        """The next call reuses the list."""
        self._product.clear()
        for label in first:
            self._marks[label] = True
        for label in second:
            if self._is_kept[label] or len(self._holders[label]) > 1 + self._marks[label]:
                self._product.append(label)
            self._marks[label] = False
        for label in first:
            if self._marks[label] and (self._is_kept[label] or len(self._holders[label]) > 1):
                self._product.append(label)
            self._marks[label] = False
        return self._product

    def _elements(self, labels: Sequence[int]) -> float:
        elements = 1.0
        for label in labels:
            elements = min(elements * self._sizes[label], _LARGEST)
        return elements

    def _remove(self, labels: _LabelSet) -> int:
        for label in labels.labels:
            holders = self._holders[label]
            for at in range(len(holders) - 1, -1, -1):
                if holders[at] is labels:
                    holders.pop(at)
        tensor, labels.tensor = labels.tensor, GONE
        return tensor

    def _step(self, first: int, second: int) -> int:
        self.pairs.append((first, second))
        return self._count + len(self.pairs) - 1


def _rounded(size: float) -> float:
    return float(int(size + 0.5)) if size < 2.0**53 else size
