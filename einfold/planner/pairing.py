"""Sort each step's labels into groups. This much is the same on every device."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.bind import Labels, Network
from einfold.planner.order.graph import Tree
from einfold.planner.windows import Condition, Window


class Windowing(NamedTuple):
    """The windows of a step. Its groups have their labels, and its tensors their axes."""

    read: tuple[Window, ...]
    written: tuple[Window, ...]
    gone: Labels
    """The labels that the result has only through its windows."""
    made: Labels
    """The axes of those windows, apart from any of length 1."""
    conditions: tuple[Condition, ...] = ()
    """Where one fails, an input's element is a sum of no terms, so the step's term is left out."""


class Pairing(NamedTuple):
    """`result[batch, rows, columns]` is the sum over `summed` of
    `left[batch, rows, summed] * right[batch, columns, summed]`.

    With one input there is no `right`, and only `rows` and `summed` have labels.
    """

    inputs: tuple[int, ...]
    """One or two tensors. The operands are tensors 0 to n - 1, and results follow on."""
    result: int
    batch: Labels
    rows: Labels
    columns: Labels
    summed: Labels
    windowing: Windowing | None = None
    """Also marks a step whose rows have labels that its input lacks."""

    @property
    def kept(self) -> Labels:
        """The labels of the result."""
        labels = (*self.batch, *self.rows, *self.columns)
        if self.windowing is None:
            return labels
        return (*(n for n in labels if n not in self.windowing.gone), *self.windowing.made)

    def terms(self, sizes: Sequence[int]) -> int:
        """How many terms the step adds up."""
        groups = self.batch, self.rows, self.columns, self.summed
        return prod(sizes[label] for group in groups for label in group)


def pair_up(network: Network, tree: Tree) -> tuple[Pairing, ...]:
    """The steps of a tree. Each label is summed as soon as nothing else needs it."""
    terms = [operand.labels for operand in network.operands]
    return tuple(pair_terms(terms, network.kept, len(network.sizes), tree))


def pair_terms(terms: Sequence[Labels], kept: Labels, labels: int, tree: Tree) -> list[Pairing]:
    """`pair_up` for the operands' and the result's labels, which are numbers below `labels`."""
    steps = _Steps(terms, kept, labels)
    if not tree:
        steps.sum_alone(0)
    for left, right in tree:
        steps.join(left, right)
    return steps.pairings


class _Steps:
    def __init__(self, terms: Sequence[Labels], kept: Labels, labels: int) -> None:
        self.pairings: list[Pairing] = []
        self._count = len(terms)
        # By the tree's numbering, which has no one-input steps: each tensor's number and labels.
        self._nodes = list(enumerate(terms))
        self._holders = [0] * labels
        for term in (*terms, kept):
            for label in term:
                self._holders[label] += 1

    def sum_alone(self, node: int) -> None:
        """Sum the labels that only this operand has."""
        number, labels = self._nodes[node]
        rows = tuple([label for label in labels if self._holders[label] > 1])
        alone = tuple([label for label in labels if self._holders[label] == 1])
        self._nodes[node] = self._add(Pairing((number,), self._next(), (), rows, (), alone))

    def join(self, left_node: int, right_node: int) -> None:
        holders = self._holders
        for node in (left_node, right_node):
            if node < self._count and any(holders[label] == 1 for label in self._nodes[node][1]):
                self.sum_alone(node)
        left, left_labels = self._nodes[left_node]
        right, right_labels = self._nodes[right_node]
        is_shared = {label: False for label in right_labels}  # noqa: C420
        shared = [label for label in left_labels if label in is_shared]
        for label in shared:
            is_shared[label] = True
            holders[label] -= 1
        step = Pairing(
            (left, right),
            self._next(),
            batch=tuple([label for label in shared if holders[label] > 1]),
            rows=tuple([label for label in left_labels if label not in is_shared]),
            columns=tuple([label for label in right_labels if not is_shared[label]]),
            summed=tuple([label for label in shared if holders[label] == 1]),
        )
        self._nodes.append(self._add(step))

    def _next(self) -> int:
        return self._count + len(self.pairings)

    def _add(self, step: Pairing) -> tuple[int, Labels]:
        self.pairings.append(step)
        return step.result, step.kept
