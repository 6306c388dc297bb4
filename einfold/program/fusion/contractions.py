"""An einsum as an operation, which waits until its factor and its result's place are known."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfold.executor.graphs import Fuser
from einfold.planner.bind import Labels
from einfold.planner.form import Form
from einfold.planner.graphs.operations import Access, Contraction, Operation
from einfold.planner.order.paths import tree_from_path
from einfold.planner.pairing import Pairing, pair_terms
from einfold.planner.semiring import SEMIRINGS
from einfold.program.fusion.arrays import SMALL_ELEMENTS, Listing, Order, Strided
from einfold.program.primitives.einsum import Einsum
from einfold.program.subscripts import labels_of

_LEAST_GROWTH = 16  # From the operands to the result, so that they stay in a cache.


class Product(NamedTuple):
    operation: Operation
    """Its result has no buffer and no strides."""
    labels: tuple[int | None, ...]
    """Of each axis, unless that has length 1."""

    @classmethod
    def of(cls, einsum: Einsum, operands: Sequence[Strided], form: Form, origin: int) -> "Product":
        """The operands' factors become its alpha."""
        terms, output, sizes = einsum.subscripts
        labels, own, pairings = paired(einsum)
        accesses = []
        for x, term in zip(operands, terms):
            strides = x.by_label(term)
            along = tuple([strides.get(label, 0) for label in labels])
            accesses.append(Access(x.buffer, x.offset, along, x.dtype))
        alpha, precision = prod(x.factor for x in operands), einsum.options.get("precision", "auto")
        operation = Operation(
            Contraction(own, pairings, SEMIRINGS[einsum.semiring], alpha, False, precision),
            tuple(sizes[label] for label in labels),
            tuple(accesses),
            Access(0, 0, (), form.dtype),
            origin,
        )
        return cls(operation, tuple(map(labels.get, output)))

    @property
    def form(self) -> Form:
        sizes = self.operation.sizes
        shape = tuple(1 if label is None else sizes[label] for label in self.labels)
        return Form(shape, self.operation.result.dtype)

    def transposed(self, axes: Sequence[int]) -> "Product":
        return self._replace(labels=tuple(self.labels[axis] for axis in axes))

    def scaled(self, factor: float) -> "Product | None":
        """None if its dtype could not hold the new alpha."""
        function, limits = self.operation.function, np.finfo(self.operation.result.dtype)
        if not float(limits.tiny) < abs(alpha := function.alpha * factor) < float(limits.max):
            return None
        operation = self.operation._replace(function=function._replace(alpha=alpha))
        return self._replace(operation=operation)

    def best_order(self, fuser: Fuser) -> Order:
        axes = range(len(self.labels))
        if prod(self.form.shape) <= SMALL_ELEMENTS or len(set(self.labels) - {None}) < 2:
            return axes
        layout = [None, *fuser.best_layout(self.operation)]
        return sorted(axes, key=lambda axis: layout.index(self.labels[axis]))

    def into(self, result: Strided, adds: bool = False) -> Operation:
        operation, strides = self.operation, dict(zip(self.labels, result.strides))
        along = tuple([strides.get(label, 0) for label in range(len(operation.sizes))])
        access = Access(result.buffer, result.offset, along, result.dtype)
        return operation._replace(function=operation.function._replace(adds=adds), result=access)


def unrolled(
    listing: Listing, einsum: Einsum, operands: Sequence[Strided], most_terms: int
) -> Strided | None:
    """A large result of short sums, such as the distances between points in space, as elementwise
    operations. None for any other product. The operands' factors are left to the caller."""
    terms, output, sizes = einsum.subscripts
    form = Form(einsum.subscripts.shape_of(output), operands[0].dtype)
    strides = [x.by_label(term) for x, term in zip(operands, terms)]
    summed = sorted({label for each in strides for label in each}.difference(output))
    if (
        len(operands) != 2
        or prod(sizes[label] for label in summed) > most_terms
        or any(x.form.nbytes * _LEAST_GROWTH > form.nbytes for x in operands)
    ):
        return None
    total = None
    for index in np.ndindex(*(sizes[label] for label in summed)):
        factors = (
            x._replace(factor=1).viewed(
                form.shape,
                [own.get(label, 0) for label in output],
                sum(own.get(label, 0) * at for label, at in zip(summed, index)),
            )
            for x, own in zip(operands, strides)
        )
        term = listing.write(listing.new(form), np.multiply, *factors)
        total = term if total is None else listing.write(listing.new(form), np.add, total, term)
    return total


def paired(einsum: Einsum) -> tuple[dict[Any, int], tuple[Labels, ...], tuple[Pairing, ...]]:
    """New numbers for the labels of a size above 1, and the terms and the steps in those."""
    terms, output, sizes = einsum.subscripts
    labels = {old: new for new, old in enumerate(n for n, size in enumerate(sizes) if size > 1)}
    *own, kept = (tuple(labels[n] for n in labels_of(x) if n in labels) for x in (*terms, output))
    tree = tree_from_path(einsum.path, len(own)) if einsum.path else ((0, 1),) * (len(own) - 1)
    return labels, tuple(own), tuple(pair_terms(own, kept, len(labels), tree))
