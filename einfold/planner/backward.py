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

_HEAVIER = 4  # A reader with this many times the terms of its input's own step decides the layout.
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
    builder = _Builder(product, wanted, costs)
    values = builder.forward()
    split = len(builder.steps)
    gradients = builder.backward(values) if wanted else {}
    forward, backward = tuple(builder.steps[:split]), tuple(builder.steps[split:])
    read = {number for step in backward for number in step.inputs}
    kept = tuple(step.result for step in forward if step.result in read)
    return BackwardPlan(forward, kept, backward, gradients)


def steps_for(results: Collection[int], steps: Sequence[Einsum]) -> list[Einsum]:
    """Those of the steps that these results need."""
    needed, found = set(results), []
    for step in reversed(steps):
        if step.result in needed:
            needed.update(step.inputs)
            found.append(step)
    return found[::-1]


class _Builder:
    """A node is a tensor of the tree: an operand, or after those the result of a pair."""

    def __init__(self, product: Product, wanted: Collection[int], costs: Costs | None) -> None:
        self.steps: list[Einsum] = []
        self._product, self._costs, self._count = product, costs, len(product.terms)
        self._axes = [*product.terms, product.output]
        self._varies = [at in wanted for at in range(self._count)]
        self._siblings: dict[int, int] = {}
        self._parents: dict[int, int] = {}
        for parent, (left, right) in enumerate(product.tree, self._count):
            self._varies.append(self._varies[left] or self._varies[right])
            self._siblings |= {left: right, right: left}
            self._parents |= {left: parent, right: parent}

    def forward(self) -> list[_Value]:
        """Add the steps for the result. Returns each node's value."""
        product, labels = self._product, _labels_along(self._product)
        values = [_Value((at,), layout) for at, layout in enumerate(product.layouts)]
        for node, (left, right) in enumerate(product.tree[:-1], self._count):
            layout = _layout(values[left], values[right], labels[node], product.sizes)
            sibling = self._siblings[node]
            reading = self._size(labels[node] | labels[sibling])
            if reading > _HEAVIER * self._size(labels[left] | labels[right]):
                beside = values[sibling].labels if sibling < node else sorted(labels[sibling])
                layout = _as_matrices(layout, beside, labels[self._parents[node]], product.output)
            value = self._join(values[left], values[right], layout)
            values.append(self._share(value, self._varies[sibling]))
        last = product.tree[-1] if product.tree else (0,)
        self._add(_Value(tuple(n for node in last for n in values[node].inputs), product.output))
        return values

    def backward(self, values: Sequence[_Value]) -> dict[int, Einsum]:
        """Add the steps for the gradients. Returns, by operand, the one that gives its gradient."""
        count, tree, output = self._count, self._product.tree, self._product.output
        if not tree:
            return {
                0: self._add(_Value((count,), tuple(n for n in values[0].labels if n in output)))
            }
        cotangents, gradients = {len(values): _Value((count,), output)}, {}
        for parent in range(len(values), count - 1, -1):
            # An operand's gradient comes first, since that may free its sibling's memory.
            for node in sorted(n for n in tree[parent - count] if self._varies[n]):
                above, beside = cotangents[parent], values[self._siblings[node]]
                labels = tuple(n for n in values[node].labels if n in above.labels + beside.labels)
                value = self._join(above, beside, labels)
                if node < count:
                    gradients[node] = self._add(value)
                else:
                    is_shared = all(self._varies[child] for child in tree[node - count])
                    cotangents[node] = self._share(value, is_shared)
        return gradients

    def _join(self, left: _Value, right: _Value, labels: Labels) -> _Value:
        cost = left.cost + right.cost + self._size({*left.labels, *right.labels})
        if self._costs:
            stored = [side.labels for side in (left, right) if len(side.inputs) == 1]
            cost += self._costs.read * sum(map(self._size, stored))
        return _Value(left.inputs + right.inputs, labels, cost)

    def _share(self, value: _Value, has_two_readers: bool) -> _Value:
        """The value as its readers get it: stored, or still to be computed."""
        if (costs := self._costs) and len(value.inputs) <= _MOST_INPUTS:
            storing = costs.store * self._size(value.labels) + costs.call
            if not has_two_readers or value.cost < storing:
                return value
        return _Value((self._add(value).result,), value.labels)

    def _add(self, value: _Value) -> Einsum:
        terms = tuple(self._axes[number] for number in value.inputs)
        self.steps.append(Einsum(value.inputs, terms, len(self._axes), value.labels))
        self._axes.append(value.labels)
        return self.steps[-1]

    def _size(self, labels: Collection[int]) -> int:
        return size_of(labels, self._product.sizes)


def _labels_along(product: Product) -> list[set[int]]:
    """The labels of each tensor of the tree: the operands, and then each pair's result."""
    labels = list(map(set, product.terms))
    holders = Counter(chain(product.output, *product.terms))
    for left, right in product.tree:
        holders.subtract(labels[left] & labels[right])
        labels.append({n for n in labels[left] | labels[right] if holders[n] > 1})
    return labels


def _layout(left: _Value, right: _Value, labels: set[int], sizes: Sequence[int]) -> Labels:
    """The larger input's order, with the other's labels in the place of the summed ones. Applying
    a small matrix to one axis of a large tensor then moves no other axis."""
    large, small = sorted((left.labels, right.labels), key=lambda each: -size_of(each, sizes))
    place = next((at for at, label in enumerate(large) if label not in labels), len(large))
    order = (*large[:place], *(n for n in small if n not in large), *large[place:])
    return tuple(label for label in order if label in labels)


def _as_matrices(layout: Labels, beside: Sequence[int], kept: set[int], output: Labels) -> Labels:
    """The layout in which a reader needs no copy: the batch, the labels that it keeps, and those
    that it sums, in the order of its other input, which has the labels `beside`."""
    ordered = [n for n in layout if n not in output] + [n for n in output if n in layout]
    batch = [n for n in ordered if n in kept and n in beside]
    own = [n for n in ordered if n not in beside]
    return (*batch, *own, *(n for n in beside if n in layout and n not in kept))
