"""A contraction and the gradients of its operands, planned together as one list of einsums.

The cotangent flows down the contraction's tree: a tensor's cotangent is its parent's, contracted
with its sibling. So the gradients of two operands share every step above their common ancestor.

An intermediate with two readers is either stored, or computed again inside each reader's einsum.
One with a single reader is always part of that reader's einsum, which the engine may reorder and
fuse.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

from einfold.planner.arithmetic import size_of
from einfold.planner.bind import Labels
from einfold.planner.order.graph import Tree

_MOST_INPUTS = 5
"""Of an intermediate that is not stored. Its reader then has ten at most, for the exact search."""


class Costs(NamedTuple):
    """What things cost on a device, in multiply-adds."""

    read: float
    """Reading an element of an input again."""
    store: float
    """Writing an element to memory of its own, holding it there and reading it back."""
    call: float
    """Starting one more einsum."""


class Product(NamedTuple):
    """A sum of products in which no tensor repeats a label, and no axis broadcasts."""

    terms: Sequence[Labels]
    output: Labels
    sizes: Sequence[int]
    layouts: Sequence[Labels]
    """Each operand's labels, from the slowest in memory to the fastest."""
    tree: Tree


class Einsum(NamedTuple):
    """One step. Tensors are numbered: the operands, then the cotangent, then the steps' results."""

    inputs: tuple[int, ...]
    terms: tuple[Labels, ...]
    result: int
    output: Labels


class BackwardPlan(NamedTuple):
    forward: tuple[Einsum, ...]
    """The last one gives the result."""
    kept: tuple[int, ...]
    """The results of `forward` that `backward` reads."""
    backward: tuple[Einsum, ...]
    gradients: dict[int, Einsum]
    """By operand, the step that gives its gradient. That is laid out as the operand is, but lacks
    the labels that only the operand has, along which it is constant."""


class _Value(NamedTuple):
    """The product of some stored tensors, summed down to `labels`."""

    inputs: tuple[int, ...]
    labels: Labels
    """From the slowest in memory to the fastest."""
    cost: float = 0.0


def plan_backward(product: Product, wanted: Collection[int], costs: Costs | None) -> BackwardPlan:
    """The steps for the gradients of the `wanted` operands. Without `costs` every intermediate is
    stored, so each step is one pair of the tree."""
    count, builder = len(product.terms), _Builder(product, costs)
    values = [_Value((at,), layout) for at, layout in enumerate(product.layouts)]
    varies = [at in wanted for at in range(count)]
    for left, right in product.tree:
        varies.append(varies[left] or varies[right])
    siblings = {node: sibling for pair in product.tree for node, sibling in (pair, pair[::-1])}
    root = len(varies) - 1

    for (left, right), own in zip(product.tree, _labels_along(product)):
        node, layout = len(values), _layout(values[left], values[right], own, product.sizes)
        value = builder.join(values[left], values[right], layout)
        values.append(value if node == root else builder.share(value, varies[siblings[node]]))
    builder.add(values[root]._replace(labels=product.output))
    forward, builder.steps = builder.steps, []

    cotangents, gradients = {root: _Value((count,), product.output)}, {}
    if not product.tree and wanted:
        labels = tuple(n for n in product.layouts[0] if n in product.output)
        gradients[0] = builder.add(_Value((count,), labels))
    for parent in range(root, count - 1, -1):
        # An operand's gradient comes first, since that may free its sibling's memory.
        for node in sorted(n for n in product.tree[parent - count] if varies[n]):
            above, sibling = cotangents[parent], values[siblings[node]]
            labels = tuple(n for n in values[node].labels if n in above.labels + sibling.labels)
            value = builder.join(above, sibling, labels)
            if node < count:
                gradients[node] = builder.add(value)
            else:
                has_two_readers = all(varies[child] for child in product.tree[node - count])
                cotangents[node] = builder.share(value, has_two_readers)

    read = {number for step in builder.steps for number in step.inputs}
    kept = tuple(step.result for step in forward if step.result in read)
    return BackwardPlan(tuple(forward), kept, tuple(builder.steps), gradients)


def steps_for(results: Collection[int], steps: Sequence[Einsum]) -> list[Einsum]:
    """Those of the steps that these results need."""
    needed, found = set(results), []
    for step in reversed(steps):
        if step.result in needed:
            needed.update(step.inputs)
            found.append(step)
    return found[::-1]


class _Builder:
    def __init__(self, product: Product, costs: Costs | None) -> None:
        self.steps: list[Einsum] = []
        self._axes = [*product.terms, product.output]
        self._sizes, self._costs = product.sizes, costs

    def join(self, left: _Value, right: _Value, labels: Labels) -> _Value:
        cost = left.cost + right.cost + size_of([*{*left.labels, *right.labels}], self._sizes)
        if self._costs:
            read = [side.labels for side in (left, right) if len(side.inputs) == 1]
            cost += self._costs.read * sum(size_of(each, self._sizes) for each in read)
        return _Value(left.inputs + right.inputs, labels, cost)

    def share(self, value: _Value, has_two_readers: bool) -> _Value:
        """The value as its readers get it: stored, or still to be computed."""
        if (costs := self._costs) and len(value.inputs) <= _MOST_INPUTS:
            storing = costs.store * size_of(value.labels, self._sizes) + costs.call
            if not has_two_readers or value.cost < storing:
                return value
        return _Value((self.add(value).result,), value.labels)

    def add(self, value: _Value) -> Einsum:
        terms = tuple(self._axes[number] for number in value.inputs)
        self.steps.append(Einsum(value.inputs, terms, len(self._axes), value.labels))
        self._axes.append(value.labels)
        return self.steps[-1]


def _labels_along(product: Product) -> list[set[int]]:
    """The labels of each pair's result."""
    labels = list(map(set, product.terms))
    holders = Counter(chain(product.output, *product.terms))
    for left, right in product.tree:
        holders.subtract(labels[left] & labels[right])
        labels.append({n for n in labels[left] | labels[right] if holders[n] > 1})
    return labels[len(product.terms) :]


def _layout(left: _Value, right: _Value, labels: set[int], sizes: Sequence[int]) -> Labels:
    """The larger input's order, with the other's labels in the place of the summed ones. Applying
    a small matrix to one axis of a large tensor then moves no other axis."""
    large, small = sorted((left.labels, right.labels), key=lambda each: -size_of(each, sizes))
    place = next((at for at, label in enumerate(large) if label not in labels), len(large))
    order = (*large[:place], *(n for n in small if n not in large), *large[place:])
    return tuple(label for label in order if label in labels)
