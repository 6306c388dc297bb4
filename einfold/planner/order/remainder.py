"""What is left of a graph as pairs are contracted. Sizes are in bits."""

from collections.abc import Sequence
from heapq import heappop, heappush

from einfold.planner.order.graph import Tree
from einfold.planner.order.log_graph import LogGraph, holder_counts, log_sum, size_of

GONE = -1
# A label shared by thousands of tensors would make the candidates quadratic, so a tensor is
# paired through each label only with this many of its most recent holders.
_NEIGHBOURS_PER_LABEL = 12


class Remainder:
    """Tensors lie in slots. A result takes over the slot of the input with more labels, so only
    the other's labels change hands."""

    def __init__(self, graph: LogGraph) -> None:
        self._bits = graph.bits
        self.labels = [list(term) for term in graph.terms]
        self.sizes = [size_of(term, graph.bits) for term in graph.terms]
        self.kinds = list(graph.kinds)
        self.tensors = list(range(len(graph.terms)))
        """The tree's number for what each slot holds, or `GONE`."""
        self.counts = holder_counts(graph)
        self._holders: list[list[int]] = [[] for _ in graph.bits]  # With some that are gone.
        for slot, term in enumerate(graph.terms):
            for label in term:
                self._holders[label].append(slot)
        self.pairs: list[tuple[int, int]] = []
        self.work = 0.0
        """The multiply-adds so far."""
        self.products = [0.0] * len(graph.terms)
        """The size of a tensor's product with each slot that `neighbours` has just listed."""
        # An item is marked while it equals the stamp, so a new stamp clears all marks at once.
        self._stamp = 0
        self._label_marks, self._slot_marks = [0] * len(graph.bits), [0] * len(graph.terms)
        self._recent: list[int] = []
        self._neighbours: list[int] = []

    def slots(self) -> list[int]:
        return [slot for slot, tensor in enumerate(self.tensors) if tensor != GONE]

    def holders(self, label: int, most: int) -> list[int]:
        """The slots that have a label, the most recent first. The next call reuses the list."""
        holders, recent = self._holders[label], self._recent
        recent.clear()
        while holders and len(recent) < most:
            slot = holders.pop()
            if self.tensors[slot] != GONE:
                recent.append(slot)
        for slot in reversed(recent):
            holders.append(slot)
        return recent

    def neighbours(self, slot: int) -> list[int]:
        """The slots that share a label with this one. The next call reuses the list."""
        found, products, has_crowd = self._neighbours, self.products, False
        found.clear()
        self._stamp += 1
        for label in self.labels[slot]:
            count = self.counts[label]
            shared = self._bits[label] * (2 if count == 2 else 1)
            if count > _NEIGHBOURS_PER_LABEL:
                self._label_marks[label], has_crowd, shared = self._stamp, True, 0.0
            for other in self.holders(label, _NEIGHBOURS_PER_LABEL):
                if other != slot and self._slot_marks[other] != self._stamp:
                    self._slot_marks[other] = self._stamp
                    products[other] = self.sizes[slot] + self.sizes[other]
                    found.append(other)
                products[other] -= shared
        if has_crowd:
            for other in found:
                for label in self.labels[other]:
                    if self._label_marks[label] == self._stamp:
                        products[other] -= self._bits[label]
        return found

    def union_size(self, slots: Sequence[int]) -> float:
        """The size of all labels that these slots have."""
        self._stamp += 1
        size = 0.0
        for slot in slots:
            for label in self.labels[slot]:
                if self._label_marks[label] != self._stamp:
                    self._label_marks[label] = self._stamp
                    size += self._bits[label]
        return size

    def contract(self, first: int, second: int) -> int:
        """Take one step, and return the slot of its result."""
        self.pairs.append((self.tensors[first], self.tensors[second]))
        if len(self.labels[first]) < len(self.labels[second]):
            first, second = second, first
        labels, marks, step, summed = self.labels[first], self._label_marks, self.sizes[first], 0.0
        self._stamp += 1
        for label in self.labels[second]:
            marks[label] = self._stamp
        for at in range(len(labels) - 1, -1, -1):
            label = labels[at]
            if marks[label] == self._stamp:
                marks[label] = 0
                self.counts[label] -= 1
                if self.counts[label] == 1:
                    summed += self._bits[label]
                    labels[at] = labels[-1]
                    labels.pop()
        for label in self.labels[second]:
            if marks[label] == self._stamp:
                labels.append(label)
                self._holders[label].append(first)
                step += self._bits[label]
        self.sizes[first] = step - summed
        self.kinds[first] |= self.kinds[second]
        self.tensors[first], self.tensors[second] = len(self.tensors) + len(self.pairs) - 1, GONE
        self.work = log_sum(self.work, step)
        return first

    def follow(self, tree: Tree) -> None:
        """Take the steps of a tree, or its first steps."""
        slots = self.slots()
        for left, right in tree:
            slots.append(self.contract(slots[left], slots[right]))

    def merge(self, slots: Sequence[int]) -> None:
        """Contract these tensors into one, the smallest first."""
        waiting = sorted([(self.sizes[slot], slot) for slot in slots])
        while len(waiting) > 1:
            slot = self.contract(heappop(waiting)[1], heappop(waiting)[1])
            heappush(waiting, (self.sizes[slot], slot))

    def finish(self) -> Tree:
        """Join the parts that are left."""
        self.merge(self.slots())
        return tuple(self.pairs)


def work_of(graph: LogGraph, tree: Tree) -> float:
    """A tree's multiply-adds in bits. It takes little memory, however wide the tensors are."""
    remainder = Remainder(graph)
    remainder.follow(tree)
    return remainder.work
