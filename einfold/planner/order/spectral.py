"""Trees from a graph's overall shape, which greedy steps cannot see.

Averaging random numbers over neighbours again and again leaves values that vary smoothly along the
graph's longest direction. Stopping early leaves some chance in that direction, so that each call
gives another tree.
"""

from itertools import chain
from math import log2, sqrt
from random import Random

import numpy as np
from numpy.typing import NDArray

from einfold.planner.order.graph import Graph, Tree

_Integers = NDArray[np.intp]
_Floats = NDArray[np.float64]

_PASSES_PER_SIDE = 6  # With momentum, smoothing crosses a square lattice in a few times its side.
_MOST_PASSES = 600
# Momentum grows as in Chebyshev's iteration, so each pass damps smoother modes than the last.
_PASSES_WITHOUT_MOMENTUM = 6
_DIRECTIONS = 3
_MIXTURES = 24
_LEAST_SHARES = (0.1, 0.4)  # Of the smaller side of a cut.
_TINY = 1e-30  # Keeps a tensor with no labels from dividing by zero.


class _Pins:
    """Each meeting of a tensor and a label."""

    def __init__(self, graph: Graph, random: Random) -> None:
        self.count = len(graph.terms)
        labels = list(chain(*graph.terms))
        self.tensors = np.repeat(np.arange(self.count), [len(term) for term in graph.terms])
        self._labels = np.array(labels, np.intp)
        self.weights = np.array([log2(graph.sizes[label]) for label in labels])
        self.random = np.random.default_rng(random.getrandbits(64))

    def links(self, parts: _Integers) -> _Integers:
        """A number for each pin's label, which differs between parts."""
        return np.unique(self._labels * self.count + parts[self.tensors], return_inverse=True)[1]

    def smooth(self, parts: _Integers, links: _Integers) -> _Floats:
        """A value for each tensor, which grows along a long direction of its part."""
        tensors, count = self.tensors, self.count
        degrees = np.bincount(tensors, self.weights, count) + _TINY
        shares = self.weights / np.bincount(links)[links] / degrees[tensors]
        masses = degrees / np.bincount(parts, degrees)[parts]
        now = before = self.random.standard_normal(count)
        side = sqrt(np.bincount(parts).max())
        for number in range(1, min(int(_PASSES_PER_SIDE * side), _MOST_PASSES)):
            means = np.bincount(tensors, np.bincount(links, now[tensors])[links] * shares, count)
            after = means - max(1 - (_PASSES_WITHOUT_MOMENTUM / number) ** 2, 0) ** 2 / 4 * before
            after -= np.bincount(parts, after * masses)[parts]
            scale = np.sqrt(np.bincount(parts, after * after))[parts] + _TINY
            before, now = now / scale, after / scale
        return now

    def severed(self, links: _Integers, line: _Integers) -> _Floats:
        """The weight of the links that a cut before each place in the line would sever."""
        places, count = np.argsort(line)[self.tensors], self.count
        first, last = np.full(len(links), count), np.full(len(links), 0)
        np.minimum.at(first, links, places)
        np.maximum.at(last, links, places)
        shares = self.weights / np.bincount(links)[links]
        opened = np.bincount(first[links] + 1, shares, count + 1)
        return np.cumsum(opened - np.bincount(last[links] + 1, shares, count + 1), dtype=np.float64)


def sweep_tree(graph: Graph, random: Random) -> Tree:
    """Grow one tensor from one end of the graph to the other. This suits lattices. A square one
    is as long in every direction but not as thin, so mixtures of a few directions are tried."""
    pins = _Pins(graph, random)
    parts = np.zeros(pins.count, np.intp)
    links = pins.links(parts)
    directions = np.array([pins.smooth(parts, links) for _ in range(_DIRECTIONS)])
    best, least = directions[0], np.inf
    for spread in np.geomspace(2, 0.1, _MIXTURES):
        values = best + (pins.random.normal(0, spread, (_DIRECTIONS, 1)) * directions).sum(0)
        cost = np.logaddexp2.reduce(pins.severed(links, np.argsort(values, kind="stable")))
        if cost < least:
            best, least = values / (np.sqrt((values * values).sum()) + _TINY), cost
    first, *others = np.argsort(best, kind="stable").tolist()
    return tuple(zip([first, *range(pins.count, 2 * pins.count)], others))


def dissection_tree(graph: Graph, random: Random) -> Tree:
    """Cut the graph where it is thin, and each part again. All parts of one depth go together."""
    pins = _Pins(graph, random)
    count, least_share = pins.count, random.uniform(*_LEAST_SHARES)
    parts = np.zeros(count, np.intp)  # Each part is named by where it starts in the line.
    spans, cuts = [(0, count)], []
    while spans:
        links = pins.links(parts)
        line = np.lexsort((pins.smooth(parts, links), parts))
        severed = pins.severed(links, line)
        halves = []
        for start, stop in spans:
            margin = max(1, int(least_share * (stop - start)))
            cut = start + margin + int(severed[start + margin : stop - margin + 1].argmin())
            cuts.append((start, cut, stop))
            parts[line[cut:stop]] = cut
            halves += [(start, cut), (cut, stop)]
        spans = [(start, stop) for start, stop in halves if stop - start > 1]

    tensors = {(at, at + 1): tensor for at, tensor in enumerate(line.tolist())}
    pairs = []
    for result, (start, cut, stop) in enumerate(reversed(cuts), count):
        pairs.append((tensors[start, cut], tensors[cut, stop]))
        tensors[start, stop] = result
    return tuple(pairs)
