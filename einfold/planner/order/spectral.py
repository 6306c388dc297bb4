"""Trees from a graph's overall shape, which greedy steps cannot see.

Averaging random numbers over neighbours again and again leaves values that vary smoothly along the
graph's longest direction. Stopping early leaves some chance in that direction, so that each call
gives another tree.
"""

from collections.abc import Sequence
from math import inf, sqrt
from typing import NamedTuple

from einfold.planner.order.graph import Tree
from einfold.planner.order.log_graph import LogGraph, log_sum, size_of
from einfold.planner.order.paths import one_by_one
from einfold.planner.order.random_stream import RandomStream

_PASSES_PER_SIDE = 6  # With momentum, smoothing crosses a square lattice in a few times its side.
_MOST_PASSES = 600
# Momentum grows as in Chebyshev's iteration, so each pass damps smoother modes than the last.
_PASSES_WITHOUT_MOMENTUM = 6
_DIRECTIONS = 3
_MIXTURES = 24
_FIRST_SPREAD, _LAST_SPREAD = 3.5, 0.17  # How much of each direction a mixture may add.
_LEAST_SHARES = (0.1, 0.4)  # Of the smaller side of a cut.
_TINY = 1e-30  # Keeps a tensor with no labels from dividing by zero.


class _Link(NamedTuple):
    """A label, with the tensors of one part that have it."""

    bits: float
    holders: list[int]


class _Part:
    """Some terms of a graph, numbered by their places in the list."""

    def __init__(self, graph: LogGraph, terms: Sequence[int]) -> None:
        links: dict[int, _Link] = {}
        for place, term in enumerate(terms):
            for label in graph.terms[term]:
                if label not in links:
                    links[label] = _Link(graph.bits[label], [])
                links[label].holders.append(place)
        self._links = list(links.values())
        self._degrees = [size_of(graph.terms[term], graph.bits) + _TINY for term in terms]

    def smooth(self, random: RandomStream) -> list[float]:
        """A value for each tensor, which grows along a long direction of the part."""
        degrees, mass = self._degrees, 0.0
        for degree in degrees:
            mass += degree
        now = [random.uniform() - 0.5 for _ in degrees]
        before, after = list(now), [0.0] * len(now)
        for number in range(1, min(int(_PASSES_PER_SIDE * sqrt(len(now))), _MOST_PASSES)):
            for bits, holders in self._links:
                share = size_of(holders, now) * bits / len(holders)
                for holder in holders:
                    after[holder] += share
            start = _PASSES_WITHOUT_MOMENTUM / number
            momentum, moment = max(1 - start * start, 0.0) ** 2 / 4, 0.0
            for at, degree in enumerate(degrees):
                after[at] = after[at] / degree - momentum * before[at]
                moment += after[at] * degree
            mean = moment / mass
            scale = 1 / _distance(after, mean)
            for at in range(len(now)):
                before[at], now[at], after[at] = now[at] * scale, (after[at] - mean) * scale, 0.0
        return now

    def severed(self, line: Sequence[int]) -> list[float]:
        """The size of the links that a cut before each place in the line would sever."""
        places, sizes = [0] * len(line), [0.0] * (len(line) + 1)
        for place, tensor in enumerate(line):
            places[tensor] = place
        for bits, holders in self._links:
            first, last = min(places[n] for n in holders), max(places[n] for n in holders)
            sizes[first + 1] += bits
            sizes[last + 1] -= bits
        for place in range(len(line)):
            sizes[place + 1] += sizes[place]
        return sizes


def _distance(values: Sequence[float], centre: float) -> float:
    squares = 0.0
    for value in values:
        squares += (value - centre) * (value - centre)
    return sqrt(squares) + _TINY


def _line_along(values: Sequence[float]) -> list[int]:
    return sorted(range(len(values)), key=lambda tensor: values[tensor])


def sweep_tree(graph: LogGraph, random: RandomStream) -> Tree:
    """Grow one tensor from one end of the graph to the other. This suits lattices. A square one
    is as long in every direction but not as thin, so mixtures of a few directions are tried."""
    count = len(graph.terms)
    part = _Part(graph, list(range(count)))
    directions = [part.smooth(random) for _ in range(_DIRECTIONS)]
    best, least = directions[0], inf
    for mixture in range(_MIXTURES):
        spread = _FIRST_SPREAD * (_LAST_SPREAD / _FIRST_SPREAD) ** (mixture / (_MIXTURES - 1))
        values = list(best)
        for direction in directions:
            share = spread * (2 * random.uniform() - 1)
            for tensor in range(count):
                values[tensor] += share * direction[tensor]
        cost = 0.0
        for size in part.severed(_line_along(values)):
            cost = log_sum(cost, size)
        if cost < least:
            length = _distance(values, 0.0)
            best, least = [value / length for value in values], cost
    return one_by_one(_line_along(best))


def dissection_tree(graph: LogGraph, random: RandomStream) -> Tree:
    """Cut the graph where it is thin, and each part again."""
    least, most = _LEAST_SHARES
    share = least + (most - least) * random.uniform()
    pairs: list[tuple[int, int]] = []
    _dissect(pairs, graph, list(range(len(graph.terms))), share, random)
    return tuple(pairs)


def _dissect(
    pairs: list[tuple[int, int]],
    graph: LogGraph,
    terms: list[int],
    least_share: float,
    random: RandomStream,
) -> int:
    """Add the steps that contract these terms, and return the number of their product."""
    if len(terms) == 1:
        return terms[0]
    part = _Part(graph, terms)
    line = _line_along(part.smooth(random))
    severed, margin = part.severed(line), max(1, int(least_share * len(terms)))
    cut = min(range(margin, len(terms) - margin + 1), key=lambda place: severed[place])
    left = _dissect(pairs, graph, [terms[at] for at in line[:cut]], least_share, random)
    right = _dissect(pairs, graph, [terms[at] for at in line[cut:]], least_share, random)
    pairs.append((left, right))
    return len(graph.terms) + len(pairs) - 1
