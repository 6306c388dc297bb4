"""The cheapest tree over a few tensors, by dynamic programming over their subsets.

A subset is a bit mask. Sizes are in bits, that is as base-2 logarithms, so none is too large.
"""

from collections.abc import Sequence
from math import exp2, inf, log2
from typing import NamedTuple

from einfold.planner.order.graph import CONSTANT_DISCOUNT, MULTIPLY_ADDS_PER_ELEMENT, Graph, Tree

MOST_ALWAYS_EXACT = 10
"""Up to this many operands, `"auto"` runs the exact search whatever the contraction costs."""

# Measured. Effort is counted in units of the time that it takes to weigh one split of a subset.
SECONDS_PER_SPLIT = 70e-9
_EFFORT_PER_SUBSET = 16
_EFFORT_PER_TENSOR = 60

ROUNDING = 1e-9
"""Sizes and costs that differ by less than this share are equal."""
_GRID = 2.0**16  # Adding it rounds bits to 36 binary places, so their sums are exact in any order.
_FLOAT_BITS = 900.0  # With this many, costs can still be added up and stay finite.
_TOO_MANY_BITS = 1000.0


class Objective(NamedTuple):
    """What a step costs besides its multiply-adds. `Graph` explains each part."""

    traffic: float = MULTIPLY_ADDS_PER_ELEMENT
    minimizes_size: bool = False
    sliced: Sequence[int] = ()
    slice_bits: float = 0.0
    max_bits: float = inf
    fine_bits: float = 0.0


_DEFAULT = Objective()


def bits_of(size: int) -> float:
    """The base-2 logarithm of a label's size."""
    return log2(max(size, 1)) + _GRID - _GRID


def best_tree(terms: Sequence[Sequence[int]], output: Sequence[int], sizes: Sequence[int]) -> Tree:
    """The tree of `"auto"` with the default options, for up to `MOST_ALWAYS_EXACT` operands.
    A term lists an operand's distinct labels of size over 1."""
    return search(terms, output, [bits_of(size) for size in sizes], _DEFAULT, 0, inf)


def exact_effort(count: int) -> int:
    """How long the search takes for this many tensors, counted in splits weighed."""
    return int(3**count // 2 + _EFFORT_PER_SUBSET * 2**count + _EFFORT_PER_TENSOR * count)


def cheapest_tree(graph: Graph, bound: int | None = None) -> Tree:
    """The best tree, or an empty one if none costs less than `bound`."""
    labels = {label: at for at, label in enumerate(frozenset().union(*graph.terms))}
    objective = Objective(
        graph.traffic,
        graph.minimize == "size",
        [labels[label] for label in graph.sliced if label in labels],
        log2(graph.size(graph.sliced)),
        log2(max(graph.max_size, 0.5)) if graph.fine else inf,
        log2(graph.fine or 1),
    )
    tree = search(
        [[labels[label] for label in term] for term in graph.terms],
        [labels[label] for label in graph.output if label in labels],
        [bits_of(graph.sizes[label]) for label in labels],
        objective,
        sum(1 << term for term in graph.constants),
        log2(bound) if bound and graph.minimize != "size" else inf,
    )
    return tree if bound is None or (tree and graph.total(tree) < bound) else ()


def search(
    terms: Sequence[Sequence[int]],
    output: Sequence[int],
    bits: Sequence[float],
    objective: Objective,
    constants: int,
    bound_bits: float,
) -> Tree:
    """The best tree, outer products included, or an empty one if none costs under the bound.
    `bits` has each label's size, and `constants` is a subset of the terms."""
    subsets = _Subsets(terms, output, bits, objective)
    widest = _least_widest(subsets) + ROUNDING if objective.minimizes_size else inf
    # Costs count in units of 2**scale. Only tensors too large to exist need a scale over 0.
    scale = max(bound_bits - _FLOAT_BITS, 0.0) if bound_bits < inf else 0.0
    while True:
        bound = exp2(min(bound_bits - scale, _FLOAT_BITS))
        parts = _best_parts(subsets, objective, constants, widest, scale, bound)
        if parts[-1] or bound_bits < inf or len(terms) < 2:
            pairs: list[tuple[int, int]] = []
            _add_steps(pairs, parts, len(parts) - 1, len(terms))
            return tuple(pairs)
        scale += _FLOAT_BITS


class _Subsets:
    """The sizes of the labels that each subset has, without the sliced ones."""

    def __init__(
        self,
        terms: Sequence[Sequence[int]],
        output: Sequence[int],
        bits: Sequence[float],
        objective: Objective,
    ) -> None:
        holders: dict[int, int] = {}
        for term, labels in enumerate(terms):
            for label in labels:
                holders[label] = holders.get(label, 0) | 1 << term
        self.varying = 0
        """The terms that have a sliced label."""
        self.summed = [0.0] * (1 << len(terms))
        """Of the labels that are gone once the subset is contracted."""
        self.within = [0.0] * (1 << len(terms))
        """Of the labels that no other term has."""
        for label, held in holders.items():
            if label in objective.sliced:
                self.varying |= held
                continue
            weight, superset = bits[label], held
            gone = 0.0 if label in output else weight
            while superset < len(self.within):
                self.within[superset] += weight
                self.summed[superset] += gone
                superset = (superset + 1) | held

    def touched(self, subset: int) -> float:
        """The size of all labels that its terms have."""
        everything = len(self.within) - 1
        return self.within[everything] - self.within[everything ^ subset]


def _least_widest(subsets: _Subsets) -> float:
    """The least size that any tree's largest intermediate has."""
    everything = len(subsets.summed) - 1
    widest = [0.0] * (everything + 1)
    for subset in range(1, everything + 1):
        part = rest = subset & (subset - 1)
        least = inf if rest else 0.0
        while part:
            least = min(least, max(widest[part], widest[subset ^ part]))
            part = (part - 1) & rest
        is_intermediate = rest != 0 and subset != everything
        own = subsets.touched(subset) - subsets.summed[subset] if is_intermediate else 0.0
        widest[subset] = max(least, own)
    return widest[everything]


def _best_parts(
    subsets: _Subsets,
    objective: Objective,
    constants: int,
    widest: float,
    scale: float,
    bound: float,
) -> list[int]:
    """For each subset, one input of the last step of its best tree, or 0 if it has no tree."""
    summed = subsets.summed
    parts = [0] * len(summed)
    # The cost of making each subset's tensor and reading it, with and without the discount.
    discounted = [inf] * len(summed)
    in_full = [inf] * len(summed) if constants else discounted
    for subset in range(1, len(summed)):
        touched = subsets.touched(subset)
        size = touched - summed[subset]
        shift = (objective.slice_bits if subset & subsets.varying else 0.0) - scale
        moving = objective.traffic * exp2(min(size + shift, _TOO_MANY_BITS))
        part = rest = subset & (subset - 1)  # Without its lowest member, so each split is met once.
        if not rest:
            in_full[subset] = discounted[subset] = moving
            continue
        if size > widest and subset < len(summed) - 1:
            continue
        writing = moving
        if size > objective.max_bits + ROUNDING:
            writing += exp2(min(size + objective.fine_bits - scale, _TOO_MANY_BITS))
        discount = 1 if subset & ~constants else CONSTANT_DISCOUNT
        costs = discounted if discount == 1 else in_full
        least, to_beat = inf, bound * discount * (1 - ROUNDING) - writing
        while part:
            other = subset ^ part
            cost = costs[part] + costs[other]
            if cost < to_beat:
                # A step has the labels that its subset touches, less what its inputs have summed.
                cost += exp2(min(touched - summed[part] - summed[other] + shift, _TOO_MANY_BITS))
                if cost < to_beat:
                    least, to_beat, parts[subset] = cost, cost * (1 - ROUNDING), part
            part = (part - 1) & rest
        in_full[subset] = least + writing + moving
        discounted[subset] = (least + writing) / discount + moving
    return parts


def _add_steps(pairs: list[tuple[int, int]], parts: list[int], subset: int, count: int) -> int:
    """Add the steps that make a subset's tensor, and return that tensor's number."""
    if not parts[subset]:
        return subset.bit_length() - 1
    first = _add_steps(pairs, parts, subset ^ parts[subset], count)
    second = _add_steps(pairs, parts, parts[subset], count)
    pairs.append((min(first, second), max(first, second)))
    return count + len(pairs) - 1
