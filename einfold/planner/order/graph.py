"""A network as the searches see it: sets of labels as bit masks, and what a step costs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from math import prod

from einfold.planner.bind import Network

Tree = tuple[tuple[int, int], ...]
"""Pairs of tensors in the order they are contracted. The operands are tensors 0 to n - 1, and
each pair's result takes the next number."""

# Moving an element through memory takes as long as about this many multiply-adds: some 4 within
# a CPU's caches, 16 from its main memory and 30 on a GPU.
MULTIPLY_ADDS_PER_ELEMENT = 12
# A sum of sizes to this power is all but their maximum, and still adds up step by step.
_SIZE_POWER = 32


def bits(mask: int) -> Iterator[int]:
    """The positions of the set bits."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def mask_of(labels: Iterable[int]) -> int:
    """The mask with these distinct positions set."""
    return sum(1 << label for label in labels)


def labels_along(tree: Tree, terms: Sequence[int], output: int) -> list[int]:
    """The labels of every tensor of a tree: the terms, then each pair's result."""
    below = list(terms)
    for left, right in tree:
        below.append(below[left] | below[right])
    outside = [output] * len(below)
    for node, (left, right) in reversed(list(enumerate(tree, len(terms)))):
        outside[left] = outside[node] | below[right]
        outside[right] = outside[node] | below[left]
    return [inner & outer for inner, outer in zip(below, outside)]


class Graph:
    """The operands' label sets, and the cost of contracting any two sets."""

    def __init__(self, network: Network, minimize: str, constants: Collection[int] = ()) -> None:
        self.output = mask_of(network.kept)
        holders = Counter(label for operand in network.operands for label in operand.labels)
        # A label of one operand alone is summed before any pair is contracted.
        live = self.output | mask_of(label for label, count in holders.items() if count > 1)
        self.operands = [mask_of(operand.labels) for operand in network.operands]
        self.terms = [labels & live for labels in self.operands]
        self.constants = frozenset(constants)
        self.minimize = minimize
        self.cost: Callable[[int, int, int], int] = getattr(self, f"_{minimize}_cost")
        self.label_sizes = network.sizes
        self._labels_by_size: dict[int, int] = {}
        for label, size in enumerate(network.sizes):
            self._labels_by_size[size] = self._labels_by_size.get(size, 0) | 1 << label
        self._known_sizes: dict[int, int] = {}

    def size(self, labels: int) -> int:
        """How many elements a tensor with these labels has."""
        size = self._known_sizes.get(labels)
        if size is None:
            groups = self._labels_by_size
            if len(groups) < labels.bit_count():
                size = prod([n ** (labels & group).bit_count() for n, group in groups.items()])
            else:
                size = prod([self.label_sizes[label] for label in bits(labels)])
            self._known_sizes[labels] = size
        return size

    def total(self, tree: Tree, cost: Callable[[int, int, int], int] | None = None) -> int:
        """The cost of a whole tree, by the objective or else by `cost`."""
        labels, cost = labels_along(tree, self.terms, self.output), cost or self.cost
        return sum(
            cost(labels[left], labels[right], labels[node])
            for node, (left, right) in enumerate(tree, len(self.terms))
        )

    def running_time(self, tree: Tree) -> int:
        """How long a tree takes to run, counted in multiply-adds."""
        return self.total(tree, self._time_cost)

    def multiply_adds(self, left: int, right: int, result: int) -> int:
        """A step's arithmetic, whatever the objective."""
        return self._flops_cost(left, right, result)

    def _flops_cost(self, left: int, right: int, result: int) -> int:
        return self.size(left | right)

    def _time_cost(self, left: int, right: int, result: int) -> int:
        size = self.size
        moved = size(left) + size(right) + size(result)
        return size(left | right) + MULTIPLY_ADDS_PER_ELEMENT * moved

    def _size_cost(self, left: int, right: int, result: int) -> int:
        return int(self.size(result) ** _SIZE_POWER) + self.size(left | right)
