"""Sort each step's labels into groups. This much is the same on every device."""

from collections import Counter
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
        labels = self.batch + self.rows + self.columns
        if self.windowing is None:
            return labels
        return (*(n for n in labels if n not in self.windowing.gone), *self.windowing.made)

    def terms(self, sizes: Sequence[int]) -> int:
        """How many terms the step adds up."""
        return prod([sizes[label] for label in self.batch + self.rows + self.columns + self.summed])


def pair_up(network: Network, tree: Tree) -> tuple[Pairing, ...]:
    """The steps of a tree. Each label is summed as soon as nothing else needs it."""
    count = len(network.operands)
    holders = Counter(label for operand in network.operands for label in operand.labels)
    holders.update(network.kept)
    pairings: list[Pairing] = []
    made: dict[int, Pairing] = {}  # By the tree's numbering, which has no one-input steps.

    def add(inputs: tuple[int, ...], *groups: Labels) -> Pairing:
        batch, rows, columns, summed = groups
        pairings.append(Pairing(inputs, count + len(pairings), batch, rows, columns, summed))
        return pairings[-1]

    def take(node: int) -> tuple[int, Labels]:
        if node in made:
            return made[node].result, made[node].kept
        labels = network.operands[node].labels
        alone = tuple(label for label in labels if holders[label] == 1)
        if tree and not alone:
            return node, labels
        rows = tuple(label for label in labels if holders[label] > 1)
        return add((node,), (), rows, (), alone).result, rows

    if not tree:
        take(0)
    for node, pair in enumerate(tree, count):
        (left, left_labels), (right, right_labels) = map(take, pair)
        shared = set(left_labels).intersection(right_labels)
        holders.subtract(shared)
        made[node] = add(
            (left, right),
            tuple(label for label in left_labels if label in shared and holders[label] > 1),
            tuple(label for label in left_labels if label not in shared),
            tuple(label for label in right_labels if label not in shared),
            tuple(label for label in left_labels if label in shared and holders[label] == 1),
        )
    return tuple(pairings)
