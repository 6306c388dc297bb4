"""A little annealing in plain Python, for contractions too short to pay for importing numba.

It makes the moves of `kernels.py` some fifty times more slowly, and knows nothing of slices or
constants.
"""

from collections import defaultdict
from math import log
from random import Random

from einfold.planner.order.graph import Graph, Tree
from einfold.planner.order.paths import depth_first

SPLITS_PER_MOVE = 12
"""Measured: a move takes as long as this many of the exact search's splits."""
_FIRST_BETA, _LAST_BETA = 2, 20
_BLIND_SHARE = 0.6  # See `Cooling.blind`.


class _Sizes(dict[int, int]):
    """The size of each set of labels, as a bit mask."""

    def __init__(self, graph: Graph) -> None:
        labels = sorted(frozenset().union(*graph.terms))
        self.bits = {label: 1 << position for position, label in enumerate(labels)}
        groups: defaultdict[int, int] = defaultdict(int)
        for label, bit in self.bits.items():
            groups[graph.sizes[label]] |= bit
        self._groups = list(groups.items())

    def __missing__(self, mask: int) -> int:
        product = 1
        for size, group in self._groups:
            if shared := mask & group:
                product *= size ** shared.bit_count()
        self[mask] = product
        return product


def simmer(graph: Graph, tree: Tree, sweeps: int, random: Random) -> Tree:
    """The tree after this many sweeps over its steps. It can be worse than it was."""
    count, sizes, draw = len(graph.terms), _Sizes(graph), random.random
    labels = [sum(map(sizes.bits.__getitem__, each)) for each in graph.labels_along(tree)]
    children = [(0, 0)] * count + list(tree)
    costs = [sizes[labels[left] | labels[right]] for left, right in children]
    hot, cold = _FIRST_BETA / graph.grain(), _LAST_BETA
    for sweep in range(sweeps):
        heat = log(2) / (hot * (cold / hot) ** (sweep / sweeps))
        traffic = 2 * graph.traffic if sweep > _BLIND_SHARE * sweeps else 0
        for top in range(count, len(children)):
            inner, c = children[top]
            chance = 4 * draw()  # Its whole part picks the move, and its fraction judges it.
            if inner < count or (chance >= 2 and c >= count):
                inner, c = c, inner
            if inner < count:
                continue
            a, b = children[inner]
            if chance % 2 >= 1:
                a, b = b, a
            both = labels[a] | labels[c]
            kept = both & (labels[b] | labels[top])
            first, second = sizes[both], sizes[kept | labels[b]]
            new, old = first + second, costs[inner] + costs[top]
            if traffic:
                new, old = new + traffic * sizes[kept], old + traffic * sizes[labels[inner]]
            if new <= old or old / new > (chance % 1) ** heat:
                labels[inner], costs[inner], costs[top] = kept, first, second
                children[inner], children[top] = (a, c), (inner, b)
    return depth_first(dict(enumerate(children[count:], count)), len(children) - 1, count)
