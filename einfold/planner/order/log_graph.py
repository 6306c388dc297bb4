"""A graph as the compiled searches take it. Sizes and costs are in bits, that is as base-2
logarithms, so none is too large for a float."""

from collections.abc import Sequence
from math import exp2, inf, log2
from typing import NamedTuple

from einfold.planner.bind import Network
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT, Graph

VARIABLE, SLICED = 1, 2
"""A tensor's kind says whether it depends on an operand that is not constant, and on the slice."""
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
