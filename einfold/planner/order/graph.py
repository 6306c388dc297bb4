"""A network as the searches see it: sets of labels, and what a step costs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from math import log2, prod
from typing import NamedTuple

from einfold.planner.bind import Network

LabelSet = frozenset[int]
Tree = tuple[tuple[int, int], ...]
"""Pairs of tensors in the order they are contracted. The operands are tensors 0 to n - 1, and
each pair's result takes the next number."""

# Moving an element through memory takes as long as about this many multiply-adds: some 4 within
# a CPU's caches, 16 from its main memory and 30 on a GPU.
MULTIPLY_ADDS_PER_ELEMENT = 12
# A step on constants runs once. It keeps a little of its cost, so that it cannot be any size.
CONSTANT_DISCOUNT = 1024
# No search brings 2**128 multiply-adds within the reach of any machine.
HOPELESS_BITS = 128
# A sum of sizes to this power is all but their maximum, and still adds up step by step.
_SIZE_POWER = 32


class Graph(NamedTuple):
    """Tensors to contract, and the objective. Costs are exact integers, summed over all slices."""

    terms: Sequence[LabelSet]
    """Each label is in two terms or more, or else in the output."""
    output: LabelSet
    sizes: Sequence[int]
    minimize: str
    constants: frozenset[int] = frozenset()
    sliced: LabelSet = frozenset()
    """These are in the output too, so a tensor's labels say whether it varies between slices."""
    max_size: int = 0
    fine: int = 0
    """What each element costs in a slice of a tensor that has more than `max_size`."""

    @property
    def traffic(self) -> int:
        """What it costs to read or write one element."""
        return MULTIPLY_ADDS_PER_ELEMENT if self.minimize == "time" else 0

    def slicing(self, labels: Iterable[int]) -> "Graph":
        """The same graph with these labels sliced."""
        sliced = frozenset(labels)
        return self._replace(output=self.output | sliced, sliced=sliced)

    def size(self, labels: Iterable[int]) -> int:
        """The product of the labels' sizes."""
        return prod(map(self.sizes.__getitem__, labels))

    def grain(self) -> float:
        """The mean of log2 of the labels' sizes: about what a small change does to a cost."""
        labels = sorted(frozenset().union(*self.terms))
        return sum(log2(self.sizes[label]) for label in labels) / len(labels) if labels else 1

    def volume(self, labels: LabelSet) -> int:
        """The elements of a tensor in all slices together. One that never varies counts once:
        it is computed once, and neighbouring slices run together and share their reads of it."""
        return self.size(labels if self.sliced.isdisjoint(labels) else labels | self.sliced)

    def surcharge(self, elements: int) -> int:
        """What a result of this size per slice costs, beyond arithmetic and traffic."""
        if self.minimize == "size":
            return int(elements**_SIZE_POWER)
        return elements * self.fine if elements > self.max_size else 0

    def cost(self, left: LabelSet, right: LabelSet, result: LabelSet) -> int:
        """The cost of one step."""
        cost = self.volume(left | right)
        if self.minimize == "time":
            cost += MULTIPLY_ADDS_PER_ELEMENT * sum(map(self.volume, (left, right, result)))
        if self.fine or self.minimize == "size":
            cost += self.surcharge(self.size(result - self.sliced))
        return cost

    def labels_along(self, tree: Tree) -> list[LabelSet]:
        """The labels of every tensor of a tree: the terms, then each pair's result."""
        labels = list(self.terms)
        holders = Counter(chain(self.output, *labels))
        for left, right in tree:
            shared = labels[left] & labels[right]
            for label in shared:
                holders[label] -= 1
            summed = [label for label in shared if holders[label] == 1]
            labels.append((labels[left] | labels[right]).difference(summed))
        return labels

    def multiply_adds(self, tree: Tree) -> int:
        """Those of a tree without slices. Each step changes the larger input's set of labels, so
        this takes little time and memory however many the tensors have."""
        holders, total = Counter(chain(self.output, *self.terms)), 0
        alive = {at: (set(term), self.size(term)) for at, term in enumerate(self.terms)}
        for result, pair in enumerate(tree, len(self.terms)):
            (few, _), (labels, size) = sorted(map(alive.pop, pair), key=lambda each: len(each[0]))
            shared, work = few & labels, size * self.size(few - labels)
            holders.subtract(shared)
            summed = {label for label in shared if holders[label] == 1}
            labels |= few
            labels -= summed
            alive[result], total = (labels, work // self.size(summed)), total + work
        return total

    def constant_along(self, tree: Tree) -> list[bool]:
        """Which tensors of a tree are made of constants alone."""
        constant = [term in self.constants for term in range(len(self.terms))]
        for left, right in tree:
            constant.append(constant[left] and constant[right])
        return constant

    def step_costs(self, tree: Tree, labels: Sequence[LabelSet]) -> list[int]:
        """The cost of making each tensor of a tree, which for a term is 0."""
        costs, constant = [0] * len(self.terms), self.constant_along(tree)
        for node, (left, right) in enumerate(tree, len(self.terms)):
            cost = self.cost(labels[left], labels[right], labels[node])
            costs.append(cost // CONSTANT_DISCOUNT if constant[node] else cost)
        return costs

    def total(self, tree: Tree) -> int:
        """The cost of a whole tree."""
        return sum(self.step_costs(tree, self.labels_along(tree)))


def graph_of(network: Network, minimize: str, constants: Collection[int] = ()) -> Graph:
    """A label of one operand alone is left out: it is summed before any pair is contracted."""
    output = frozenset(network.kept)
    seen, live = set(output), set(output)
    for operand in network.operands:
        live.update(seen.intersection(operand.labels))
        seen.update(operand.labels)
    terms = [frozenset(live.intersection(operand.labels)) for operand in network.operands]
    return Graph(terms, output, network.sizes, minimize, frozenset(constants))
