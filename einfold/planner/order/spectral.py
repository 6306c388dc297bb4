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

_PASSES_PER_SIDE = 8  # With momentum, smoothing crosses a square lattice in a few times its side.
_MOST_PASSES = 400
_MOMENTUM = 0.24  # Just under a quarter, the most for which the smoothest mode still wins.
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
        self._random = np.random.default_rng(random.getrandbits(64))

    def links(self, parts: _Integers) -> _Integers:
        """A number for each pin's label, which differs between parts."""
        return np.unique(self._labels * self.count + parts[self.tensors], return_inverse=True)[1]

    def line_up(self, parts: _Integers, links: _Integers) -> _Integers:
        """The tensors sorted by part, and within each along its longest direction."""
        tensors, count = self.tensors, self.count
        degrees = np.bincount(tensors, self.weights, count) + _TINY
        shares = self.weights / np.bincount(links)[links] / degrees[tensors]
        masses = degrees / np.bincount(parts, degrees)[parts]
        now = before = self._random.standard_normal(count)
        side = sqrt(np.bincount(parts).max())
        for _ in range(min(int(_PASSES_PER_SIDE * side), _MOST_PASSES)):
            means = np.bincount(tensors, np.bincount(links, now[tensors])[links] * shares, count)
            after = means - _MOMENTUM * before
            after -= np.bincount(parts, after * masses)[parts]
            scale = np.sqrt(np.bincount(parts, after * after))[parts] + _TINY
            before, now = now / scale, after / scale
        return np.lexsort((now, parts))


def sweep_tree(graph: Graph, random: Random) -> Tree:
    """Grow one tensor from one end of the graph to the other. This suits lattices."""
    pins = _Pins(graph, random)
    parts = np.zeros(pins.count, np.intp)
    first, *others = pins.line_up(parts, pins.links(parts)).tolist()
    return tuple(zip([first, *range(pins.count, 2 * pins.count)], others))


def dissection_tree(graph: Graph, random: Random) -> Tree:
    """Cut the graph where it is thin, and each part again. All parts of one depth go together."""
    pins = _Pins(graph, random)
    count, least_share = pins.count, random.uniform(*_LEAST_SHARES)
    parts = np.zeros(count, np.intp)  # Each part is named by where it starts in the line.
    spans, cuts = [(0, count)], []
    while spans:
        links = pins.links(parts)
        line = pins.line_up(parts, links)
        severed = _severed(links, np.argsort(line)[pins.tensors], pins.weights, count)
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


def _severed(
    links: _Integers, places: _Integers, weights: NDArray[np.float64], count: int
) -> NDArray[np.float64]:
    """The weight of the links that a cut before each place in the line would sever."""
    first, last = np.full(len(links), count), np.full(len(links), 0)
    np.minimum.at(first, links, places)
    np.maximum.at(last, links, places)
    shares = weights / np.bincount(links)[links]
    opened = np.bincount(first[links] + 1, shares, count + 1)
    return np.cumsum(opened - np.bincount(last[links] + 1, shares, count + 1), dtype=np.float64)
