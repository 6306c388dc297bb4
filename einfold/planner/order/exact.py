"""The cheapest tree over a few tensors, by dynamic programming over their subsets."""

from collections.abc import Sequence
from math import exp2, inf

from einfold.planner.order.graph import CONSTANT_DISCOUNT, Tree
from einfold.planner.order.log_graph import (
    FLOAT_BITS,
    ROUNDING,
    SLICED,
    VARIABLE,
    LogGraph,
    default_graph,
    is_fined,
    power,
    repeats_of,
)

MOST_ALWAYS_EXACT = 10
"""Up to this many operands, `"auto"` runs the exact search whatever the contraction costs."""

# Measured in machine code.
_SECONDS_PER_SPLIT = 4e-9
_SECONDS_PER_SUBSET = 25e-9
_SECONDS_PER_TENSOR = 60e-9


def best_tree(terms: Sequence[Sequence[int]], output: Sequence[int], sizes: Sequence[int]) -> Tree:
    """The tree of `"auto"` for a `default_graph` of up to `MOST_ALWAYS_EXACT` terms."""
    return exact_tree(default_graph(terms, output, sizes))


def exact_tree(graph: LogGraph) -> Tree:
    """The best of all trees, outer products included."""
    search = ExactSearch(graph, len(graph.terms))
    for term, kind in zip(graph.terms, graph.kinds):
        search.add_term(kind)
        for label in term:
            search.add_label(label)
    for label in graph.output:
        search.keep(label)
    search.measure()
    return search.solve(search.least_widest() if graph.objective.minimizes_size else inf, inf)


def exact_seconds(count: int) -> float:
    """How long the search takes for this many tensors, in nominal seconds."""
    splits, subsets = 3.0**count / 2, 2.0**count
    return _SECONDS_PER_SPLIT * splits + _SECONDS_PER_SUBSET * subsets + _SECONDS_PER_TENSOR * count


class ExactSearch:
    """Add each term and its labels, `keep` the output's, `measure`, and `solve`. After `clear`,
    the same tables serve for other tensors with the graph's labels. A subset is a bit mask."""

    def __init__(self, graph: LogGraph, most_terms: int) -> None:
        self._bits, self._objective = graph.bits, graph.objective
        self._count = self._variables = 0
        self._labels: list[int] = []
        self._sliced_kinds: list[tuple[int, int]] = []  # Each with its term's bit.
        self._holders = [0] * len(graph.bits)
        # For each subset, the size of the labels that no other term has, and of those it sums.
        self._within = [0.0] * (1 << most_terms)
        self._summed = [0.0] * (1 << most_terms)
        # The cost of making its tensor and reading it, with and without the constants' discount.
        self._discounted = [0.0] * (1 << most_terms)
        self._in_full = [0.0] * (1 << most_terms)
        self._parts = [0] * (1 << most_terms)  # One input of its last step.

    def clear(self) -> None:
        for subset in range(1 << self._count):
            self._within[subset] = self._summed[subset] = 0.0
        self._count = self._variables = 0
        self._sliced_kinds.clear()

    def add_term(self, kind: int) -> None:
        self._variables |= 1 << self._count if kind & VARIABLE else 0
        if kind & SLICED:
            self._sliced_kinds.append((1 << self._count, kind))
        self._count += 1

    def add_label(self, label: int) -> None:
        """Give the last term a label."""
        if not self._holders[label]:
            self._labels.append(label)
        self._holders[label] |= 1 << self._count - 1

    def keep(self, label: int) -> None:
        holders = self._holders[label]
        if holders:
            self._within[holders] += self._bits[label]
            self._holders[label] = 0

    def measure(self) -> None:
        within, summed, end = self._within, self._summed, 1 << self._count
        for label in self._labels:
            holders = self._holders[label]
            if holders:
                within[holders] += self._bits[label]
                summed[holders] += self._bits[label]
                self._holders[label] = 0
        self._labels.clear()
        for holders in range(end - 1, 0, -1):  # Downwards, so that no size is passed on twice.
            if within[holders]:
                superset = (holders + 1) | holders
                while superset < end:
                    within[superset] += within[holders]
                    summed[superset] += summed[holders]
                    superset = (superset + 1) | holders

    def least_widest(self) -> float:
        """The least size that any tree's largest intermediate has."""
        everything, widest = (1 << self._count) - 1, self._in_full
        for subset in range(1, everything + 1):
            part = rest = subset & (subset - 1)
            least = inf if rest else 0.0
            while part:
                least = min(least, max(widest[part], widest[subset ^ part]))
                part = (part - 1) & rest
            if rest and subset < everything:
                least = max(least, self._touched(subset) - self._summed[subset])
            widest[subset] = least
        return widest[everything]

    def solve(self, widest: float, bound: float) -> Tree:
        """The best tree with no intermediate over `widest`, or an empty one if none costs less
        than `bound`. Both are in bits."""
        everything = (1 << self._count) - 1
        # Costs count in units of 2**scale. Only tensors too large to exist need a scale over 0.
        scale = max(bound - FLOAT_BITS, 0.0) if bound < inf else 0.0
        while self._count > 1:
            self._choose_parts(widest, scale, exp2(min(bound - scale, FLOAT_BITS)))
            if self._parts[everything]:
                pairs: list[tuple[int, int]] = []
                self._add_steps(pairs, everything)
                return tuple(pairs)
            if bound < inf:
                break
            scale += FLOAT_BITS
        return ()

    def _touched(self, subset: int) -> float:
        """The size of all labels that a subset's terms have."""
        everything = (1 << self._count) - 1
        return self._within[everything] - self._within[everything ^ subset]

    def _choose_parts(self, widest: float, scale: float, bound: float) -> None:
        objective, summed, everything = self._objective, self._summed, (1 << self._count) - 1
        for subset in range(1, everything + 1):
            touched = self._touched(subset)
            size = touched - summed[subset]
            kind = 0
            for bit, own in self._sliced_kinds:
                kind |= own if subset & bit else 0
            shift = repeats_of(kind, objective.slice_bits) - scale
            moving = writing = objective.traffic * power(size + shift)
            part = rest = subset & (subset - 1)  # Without its lowest, so each split is met once.
            if subset < everything and size > widest + ROUNDING:
                writing = inf
            elif subset < everything and is_fined(size, kind, objective):
                writing += power(size + objective.fine_bits - scale)
            discount = 1 if subset & self._variables else CONSTANT_DISCOUNT
            costs = self._discounted if discount == 1 else self._in_full
            least, to_beat, best = inf, bound * discount * (1 - ROUNDING) - writing, 0
            while part:
                other = subset ^ part
                cost = costs[part] + costs[other]
                if cost < to_beat:
                    # A step has the labels that its subset touches, less what its inputs summed.
                    cost += power(touched - summed[part] - summed[other] + shift)
                    if cost < to_beat:
                        least, to_beat, best = cost, cost * (1 - ROUNDING), part
                part = (part - 1) & rest
            making = least + writing if rest else 0.0
            self._parts[subset] = best
            self._in_full[subset] = making + moving
            self._discounted[subset] = making / discount + moving

    def _add_steps(self, pairs: list[tuple[int, int]], subset: int) -> int:
        """Add the steps that make a subset's tensor, and return that tensor's number."""
        part = self._parts[subset]
        if not part:
            return subset.bit_length() - 1
        first, second = self._add_steps(pairs, subset ^ part), self._add_steps(pairs, part)
        pairs.append((min(first, second), max(first, second)))
        return self._count + len(pairs) - 1
