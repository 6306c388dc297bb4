"""A graph as the compiled searches take it. Sizes and costs are in bits, that is as base-2
logarithms, so none is too large for a float."""

from collections.abc import Mapping, Sequence
from math import exp2, inf, log2
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Network
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT, Graph

_REPEAT_BITS = 60
VARIABLE, SLICED = 1, (1 << _REPEAT_BITS + 1) - 2
"""A tensor's kind says whether it depends on an operand that is not constant, and on the slice. One
in an outer loop has only the lower bits of `SLICED`, so a step's kind is still the union of its
inputs'. `repeats_of` reads them."""
ROUNDING = 1e-9
"""Sizes and costs that differ by less than this share are equal."""
FLOAT_BITS = 900.0
"""Costs of up to this many bits can be added up as floats. Larger ones must be scaled first."""
_MOST_BITS = 1000.0
_GRID = 2.0**16  # Adding it rounds bits to 36 binary places, so their sums are exact in any order.


class Objective(NamedTuple):
    """What a step costs besides its multiply-adds. `Graph` explains each part."""

    traffic: float = MULTIPLY_ADDS_PER_ELEMENT
    minimizes_size: bool = False
    slice_bits: float = 0.0
    max_bits: float = inf
    fine_bits: float = 0.0
    max_fixed_bits: float = inf
    """A further bound on the tensors that no slice changes, since those are held throughout."""


class LogGraph(NamedTuple):
    """Tensors to contract, and the objective."""

    terms: Sequence[Sequence[int]]
    output: Sequence[int]
    bits: Sequence[float]
    """Each label's size in one slice."""
    kinds: Sequence[int]
    """Each term's kind."""
    objective: Objective


def log_graph_of(graph: Graph) -> LogGraph:
    bits = list(map(bits_of, graph.sizes))
    for label in graph.sliced:
        bits[label] = 0.0
    kinds = [
        VARIABLE * (at not in graph.constants) | SLICED * (not graph.sliced.isdisjoint(term))
        for at, term in enumerate(graph.terms)
    ]
    objective = Objective(
        graph.traffic,
        graph.minimize == "size",
        log2(graph.size(graph.sliced)),
        bits_of(graph.max_size) if graph.fine else inf,
        bits_of(graph.fine),
    )
    return LogGraph(list(map(sorted, graph.terms)), sorted(graph.output), bits, kinds, objective)


def log_graph_of_network(network: Network, goal: Goal) -> LogGraph:
    """Its terms keep the labels that they alone have."""
    empty = log_graph_of(Graph((), frozenset(network.kept), network.sizes, goal.minimize))
    terms = [operand.labels for operand in network.operands]
    kinds = [0 if at in goal.constants else VARIABLE for at in range(len(terms))]
    return empty._replace(terms=terms, kinds=kinds)


def in_loops(graph: LogGraph, sizes: Sequence[int], widths: Mapping[int, int]) -> LogGraph:
    """The graph of one chunk in nested loops over these labels, outermost first."""
    bits, repeats, total = list(graph.bits), {}, 0.0
    for label, width in widths.items():
        count = bits_of(divide_up(sizes[label], width))
        bits[label], total = bits[label] - count, total + count
        repeats[label] = total
    kinds = []
    for term, kind in zip(graph.terms, graph.kinds):
        share = max((repeats.get(label, 0) for label in term), default=0) / (total or 1)
        kinds.append(kind | (2 << round(share * _REPEAT_BITS)) - 2)
    objective = graph.objective._replace(slice_bits=total)
    return graph._replace(bits=bits, kinds=kinds, objective=objective)


def is_fined(size: float, kind: int, objective: Objective) -> bool:
    most = (
        objective.max_bits if kind & SLICED else min(objective.max_bits, objective.max_fixed_bits)
    )
    return size > most + ROUNDING


def repeats_of(kind: int, slice_bits: float) -> float:
    """How often a tensor of this kind is made, in bits."""
    return slice_bits * ((kind >> 1).bit_length() / _REPEAT_BITS) if kind & SLICED else 0.0


def default_graph(
    terms: Sequence[Sequence[int]], output: Sequence[int], sizes: Sequence[int]
) -> LogGraph:
    """A graph under the default options. A term lists an operand's distinct labels over size 1."""
    bits = [bits_of(size) for size in sizes]
    return LogGraph(terms, output, bits, [VARIABLE] * len(terms), Objective())


def bits_of(size: int) -> float:
    return log2(max(size, 1)) + _GRID - _GRID


def power(bits: float) -> float:
    """2 to this power, or else a number that is larger than any cost and still finite."""
    return exp2(min(bits, _MOST_BITS))


def log_sum(first: float, second: float) -> float:
    """The sum of two numbers, all in bits."""
    return max(first, second) + log2(1 + exp2(-abs(first - second)))


def size_of(labels: Sequence[int], bits: Sequence[float]) -> float:
    size = 0.0
    for label in labels:
        size += bits[label]
    return size


def holder_counts(graph: LogGraph) -> list[int]:
    """For each label, how many terms have it. The output counts as one more."""
    counts = [0] * len(graph.bits)
    for term in graph.terms:
        for label in term:
            counts[label] += 1
    for label in graph.output:
        counts[label] += 1
    return counts


def without_lone_labels(graph: LogGraph) -> LogGraph:
    """A label that one term alone has is summed before any pair is contracted."""
    counts = holder_counts(graph)
    return graph._replace(terms=[[n for n in term if counts[n] > 1] for term in graph.terms])
