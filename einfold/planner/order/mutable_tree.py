"""A tree that knows its tensors' labels and its steps' costs, and whose steps can be changed."""

from math import log2
from typing import NamedTuple

from einfold.planner.order.graph import CONSTANT_DISCOUNT, MULTIPLY_ADDS_PER_ELEMENT, Tree
from einfold.planner.order.log_graph import (
    FLOAT_BITS,
    VARIABLE,
    LogGraph,
    holder_counts,
    is_fined,
    power,
    repeats_of,
    size_of,
)
from einfold.planner.order.paths import depth_first

# An entry is a label plus `_HOLDER` for each term under the tensor that has it. When that makes
# all its holders, the label is summed. So a step's labels follow from its inputs' alone.
_HOLDER = 1 << 32
LABEL_MASK = _HOLDER - 1


class Scored(NamedTuple):
    """A tree, and what it costs in bits."""

    tree: Tree
    widest: float
    """The largest intermediate."""
    cost: float
    """By the graph's objective. That counts only multiply-adds if it is to minimize size."""
    time: float
    """By the default objective."""


class Node:
    """A tensor, and the step that makes it. A term is its own input."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.left = self.right = self
        self.entries: list[int] = []
        self.kind = 0
        self.size = self.work = 0.0
        """The elements and the multiply-adds of one slice, in bits."""
        self.volume = self.cost = 0.0
        """The elements in all slices and the step's cost, in the tree's unit."""

    @property
    def is_step(self) -> bool:
        return self.left is not self


class MutableTree:
    def __init__(self, graph: LogGraph, tree: Tree) -> None:
        self.graph = graph
        self._complete = [n * _HOLDER + label for label, n in enumerate(holder_counts(graph))]
        self._marks = [0] * len(graph.bits)  # All 0 between calls of `join`.
        self.nodes = [Node(number) for number in range(2 * len(tree) + 1)]
        """By their numbers. The root stays last, but other steps may come before their inputs."""
        for node, term, kind in zip(self.nodes, graph.terms, graph.kinds):
            node.entries = [label + _HOLDER for label in term]
            node.size, node.kind = size_of(term, graph.bits), kind
        for number, (left, right) in enumerate(tree, len(graph.terms)):
            self.join(self.nodes[number], self.nodes[left], self.nodes[right])
        most = max(node.work for node in self.nodes) + graph.objective.slice_bits
        self.scale = max(most + graph.objective.fine_bits - FLOAT_BITS, 0.0)
        """The unit of cost, in bits. Only tensors too large to exist need one over 0."""
        self.traffic = 0.0
        self.set_traffic(graph.objective.traffic)

    def steps(self) -> list[Node]:
        return self.nodes[len(self.graph.terms) :]

    def tree(self) -> Tree:
        children = {step.number: [step.left.number, step.right.number] for step in self.steps()}
        return depth_first(children, len(self.nodes) - 1, len(self.graph.terms))

    def scored(self) -> Scored:
        cost = time = widest = 0.0
        for step in self.steps():
            cost += step.cost
            moved = step.left.volume + step.right.volume + step.volume
            time += self.step_cost(step.work, step.kind, MULTIPLY_ADDS_PER_ELEMENT * moved)
            widest = max(widest, 0.0 if step is self.nodes[-1] else step.size)
        return Scored(self.tree(), widest, self.in_bits(cost), self.in_bits(time))

    def in_bits(self, cost: float) -> float:
        return log2(max(cost, 2.0**-FLOAT_BITS)) + self.scale

    def set_traffic(self, traffic: float) -> None:
        """Price every step with this cost of reading or writing an element."""
        self.traffic = traffic
        for node in self.nodes:
            node.volume = self._in_all_slices(node.size, node.kind)
        for step in self.steps():
            self.price(step)

    def join(self, step: Node, left: Node, right: Node) -> None:
        """Make a node the product of two others. It is left to `price` it."""
        marks, entries, shared, summed = self._marks, step.entries, 0.0, 0.0
        large, small = (left, right) if len(left.entries) > len(right.entries) else (right, left)
        entries.clear()
        for entry in small.entries:
            marks[entry & LABEL_MASK] = entry
        for entry in large.entries:
            label = entry & LABEL_MASK
            if marks[label]:
                entry += marks[label] - label
                marks[label] = 0
                shared += self.graph.bits[label]
                if entry == self._complete[label]:
                    summed += self.graph.bits[label]
                    continue
            entries.append(entry)
        for entry in small.entries:
            if marks[entry & LABEL_MASK]:
                marks[entry & LABEL_MASK] = 0
                entries.append(entry)
        step.left, step.right, step.kind = left, right, left.kind | right.kind
        step.work = left.size + right.size - shared
        step.size = step.work - summed

    def price(self, step: Node) -> None:
        step.volume = self._in_all_slices(step.size, step.kind)
        overhead = self.traffic * (step.left.volume + step.right.volume + step.volume)
        step.cost = self.step_cost(step.work, step.kind, overhead + self.fine(step))

    def fine(self, step: Node) -> float:
        """What a step's result costs for being too large. The last may be any size."""
        objective = self.graph.objective
        if is_fined(step.size, step.kind, objective) and step is not self.nodes[-1]:
            return power(step.size + objective.fine_bits - self.scale)
        return 0.0

    def step_cost(self, work: float, kind: int, overhead: float) -> float:
        cost = self._in_all_slices(work, kind) + overhead
        return cost if kind & VARIABLE else cost / CONSTANT_DISCOUNT

    def _in_all_slices(self, bits: float, kind: int) -> float:
        return power(bits + repeats_of(kind, self.graph.objective.slice_bits) - self.scale)
