"""The ways to get a tensor of a sparse network, and about what each costs.

A sparse tensor is a list of entries. A *gather* walks that list: it multiplies each value by the
elements of some dense *factors* that the entry's indices pick, and adds the product to the result.
The labels that the entries lack are its *columns*. A *join* multiplies two lists, and a *sample*
is the join of two matrices at the entries of a third.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einfold.planner.arithmetic import size_of

OPERAND, DENSE, GATHER, JOIN, SAMPLE = "operand", "dense", "gather", "join", "sample"

# Cycles of one core. Only their ratios matter.
_DENSE_TERM, _ELEMENT = 0.15, 1.0
_GATHERED_ENTRY, _GATHERED_TERM = 3.0, 0.7  # For each tensor that a gather touches; each factor.
_SORTED_ENTRY, _JOINED_PAIR = 40.0, 25.0
_OVER_LIMIT = 1e30  # Any way within `max_size` beats any that is not.
_LARGEST_SIZE = 2**400  # Costs are floats, and a product of two must not overflow.

LabelSet = int
"""A bit for each label."""


class Way(NamedTuple):
    """One way to get a tensor: an operand, or a step on other ways."""

    kind: str
    labels: LabelSet
    entries: int | None
    """About how many it stores, if it is sparse."""
    inputs: tuple["Way", ...] = ()
    """Those of a gather are the sparse tensor and then the factors."""
    terms: int = 0
    """How many the last step adds up."""
    cost: float = 0
    operand: int = -1


def members(labels: LabelSet) -> Iterator[int]:
    while labels:
        yield (labels & -labels).bit_length() - 1
        labels &= labels - 1


def union(ways: Sequence[Way]) -> LabelSet:
    labels = 0
    for way in ways:
        labels |= way.labels
    return labels


class Costs:
    """Each method gives the way that one more step makes."""

    def __init__(
        self, sizes: Sequence[int], result: LabelSet, minimize: str, max_size: int | None
    ) -> None:
        self._sizes, self._result = sizes, result
        self._minimize, self._max_size = minimize, max_size
        self._known: dict[LabelSet, int] = {}

    def size(self, labels: LabelSet) -> int:
        if labels not in self._known:
            self._known[labels] = min(size_of(members(labels), self._sizes), _LARGEST_SIZE)
        return self._known[labels]

    def dense(self, inputs: tuple[Way, ...], kept: LabelSet) -> Way:
        terms = self.size(union(inputs))
        moved = self.size(kept) + sum(self.size(way.labels) for way in inputs)
        way = Way(DENSE, kept, None, inputs, terms)
        return self._priced(way, terms * _DENSE_TERM + moved * _ELEMENT, self.size(kept))

    def gather(self, inputs: tuple[Way, ...], kept: LabelSet, is_sparse: bool) -> Way:
        """A sparse result has an entry wherever it has a term."""
        pattern, count, factors = inputs[0].labels, inputs[0].entries or 0, len(inputs) - 1
        terms = count * self.size(union(inputs) & ~pattern)
        cycles = count * (factors + 2) * _GATHERED_ENTRY + terms * max(factors, 1) * _GATHERED_TERM
        written = count if is_sparse and not kept & ~pattern else self.size(kept)
        entries = None
        if is_sparse:
            entries = min(count, self.size(kept & pattern)) * self.size(kept & ~pattern)
            cycles += max(count, entries) * _SORTED_ENTRY * (kept != pattern)
        way = Way(GATHER, kept, entries, inputs, terms)
        return self._priced(way, cycles + written * _ELEMENT, written)

    def join(self, left: Way, right: Way, kept: LabelSet) -> Way:
        """Entries are taken to be spread evenly. Tensors with the same labels often have the same
        entries too, so for those nothing is assumed."""
        counts = left.entries or 0, right.entries or 0
        pairs = -(-counts[0] * counts[1] // max(self.size(left.labels & right.labels), 1))
        pairs = min(counts) if left.labels == right.labels else min(pairs, _LARGEST_SIZE)
        way = Way(JOIN, kept, min(pairs, self.size(kept)), (left, right), pairs)
        return self._priced(way, sum(counts) * _SORTED_ENTRY + pairs * _JOINED_PAIR, pairs)

    def sample(self, wanted: Way, product: Way) -> Way | None:
        """The join of the two, without that `product`. None unless it is a product of matrices."""
        if product.kind != JOIN or product.labels != wanted.labels:
            return None
        left, right = product.inputs
        if left.labels ^ right.labels != product.labels:
            return None
        entries = min(wanted.entries or 0, product.entries or 0)
        way = Way(SAMPLE, wanted.labels, entries, (wanted, left, right), product.terms)
        visits = product.terms + sum(each.entries or 0 for each in way.inputs)
        return self._priced(way, visits * _GATHERED_ENTRY, entries)

    def _priced(self, way: Way, cycles: float, written: int) -> Way:
        if self._minimize != "time":  # Time still breaks ties.
            cycles = cycles * 1e-6 + (way.terms if self._minimize == "flops" else written)
        if self._max_size and written > self._max_size and way.labels != self._result:
            cycles += _OVER_LIMIT
        return way._replace(cost=cycles + sum(each.cost for each in way.inputs))
