"""A graph packed into arrays for the annealing kernel. Importing this imports numba."""

from collections import defaultdict
from collections.abc import Iterable
from math import log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from einfold.planner.arithmetic import round_up
from einfold.planner.order import kernels
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import CONSTANT_DISCOUNT, Graph
from einfold.planner.order.kernels import BIT, LANES
from einfold.planner.order.paths import depth_first

# These only turn budgets into counts of moves. A shared 2.6 GHz core takes half as long again.
_SECONDS_PER_MOVE = 11e-9
_SECONDS_PER_WORD = 0.5e-9
_STAGES = 32
_QUENCH = (2, 8)  # The last stages are this much colder, which removes what noise is left.
_HEADROOM = 100  # Bits between a good tree's cost and the largest that the kernel tells apart.


class Entrant(NamedTuple):
    """A tree and its slices, as the kernel holds them. A lower score is better."""

    score: tuple[float, float]
    """By how much its largest intermediate passes the bound, and log2 of its cost."""
    children: NDArray[np.int32]
    free: NDArray[np.uint64]


class Cooling(NamedTuple):
    """How one run goes. A move that multiplies the cost of its two steps by r is accepted with
    probability exp(-β log2 r)."""

    first: float
    last: float
    """β rises geometrically between these, if labels have size 2. Larger ones need more heat."""
    floor: float = 0.0
    """This share of the tree's cost is added to both steps', which sets the cheap ones free."""
    blind: float = 0.6
    """For this share of the run, moves ignore memory traffic, which would trap a hot tree."""


def build(*_: str) -> bytes:
    """Have numba compile the kernel into its cache. `ObjectFile` keeps the answer, as a marker."""
    graph = Graph([frozenset({0})] * 3, frozenset(), [2], "time")
    arena = Arena(graph, Goal(), 1, np.zeros(1, np.uint8))
    arena.score(arena.enter(Order(((0, 1), (2, 3)))))
    return b"compiled"


def _group_words(graph: Graph) -> list[list[int]]:
    """The labels of each word of a row."""
    by_size = defaultdict(list)
    for label in sorted(frozenset().union(*graph.terms)):
        by_size[graph.sizes[label]].append(label)
    return [same[at : at + 64] for same in by_size.values() for at in range(0, len(same), 64)]


class Arena:
    """Anneals trees of one graph, from any number of threads."""

    def __init__(self, graph: Graph, goal: Goal, log_cost: float, stop: NDArray[np.uint8]) -> None:
        """`log_cost` is that of any good tree. If floats cannot hold it, all sizes are shrunk."""
        self.graph, self._stop = graph, stop
        words = _group_words(graph)
        self._width = round_up(max(len(words), 1), LANES)
        self._bits = {
            n: 64 * at + bit for at, word in enumerate(words) for bit, n in enumerate(word)
        }
        self._unit = BIT * min(1, (kernels.LARGEST_EXPONENT - _HEADROOM) / max(log_cost, 1))
        self._grain = graph.grain() * self._unit / BIT
        self._weights = np.zeros(self._width, np.int64)
        self._weights[: len(words)] = [self._unit * log2(graph.sizes[word[0]]) for word in words]
        self._terms = np.array([self._row(term) for term in graph.terms])
        self._output = self._row(graph.output.intersection(self._bits))
        self._sliceable = self._row(self._bits.keys() - goal.whole if goal.max_size else ())
        bound = goal.max_size or (graph.minimize == "size")
        self._bound = int(self._unit * log2(bound)) if bound else kernels.UNBOUNDED
        self.is_bounded = bool(bound)
        self.seconds_per_sweep = len(graph.terms) * (
            _SECONDS_PER_MOVE + _SECONDS_PER_WORD * self._width
        )

    def enter(self, order: Order) -> Entrant:
        """An order that has not been scored yet."""
        children = np.zeros((2 * len(order.tree) + 1, 2), np.int32)
        children[len(order.tree) + 1 :] = order.tree
        return Entrant((np.inf, np.inf), children, ~self._row(self._bits.keys() & order.sliced))

    def order(self, entrant: Entrant) -> Order:
        """The inverse of `enter`."""
        count = len(self.graph.terms)
        children = dict(enumerate(entrant.children[count:].tolist(), count))
        free = np.unpackbits(entrant.free.astype("<u8").view(np.uint8), bitorder="little")
        sliced = sorted(label for label, bit in self._bits.items() if not free[bit])
        return Order(depth_first(children, 2 * count - 2, count), tuple(sliced))

    def score(self, entrant: Entrant) -> Entrant:
        """The same tree, sliced to fit and scored."""
        return self._run(entrant, np.ones((1, 3)), 1, self._bound, 0, np.ones(1, np.uint8))

    def anneal(
        self, entrant: Entrant, cooling: Cooling, seconds: float, seed: int, bounded: bool = True
    ) -> Entrant:
        """The best that is seen in as many moves as nominally take `seconds`, or until the stop."""
        checks = max(int(seconds / self.seconds_per_sweep / kernels.SWEEPS_PER_CHECK), 4)
        count = min(checks, _STAGES)
        stages = np.full((count, 3), cooling.floor)
        stages[:, 0] = np.geomspace(
            cooling.first / self._grain, cooling.last / self._grain**0.5, count
        )
        stages[-2:, 0] *= _QUENCH
        stages[:, 2] = np.arange(count) < cooling.blind * count
        bound = self._bound if bounded else kernels.UNBOUNDED
        return self._run(entrant, stages, checks, bound, seed, self._stop)

    def _run(
        self,
        entrant: Entrant,
        stages: NDArray[np.float64],
        checks: int,
        bound: int,
        seed: int,
        stop: NDArray[np.uint8],
    ) -> Entrant:
        board, children, free = self._board(entrant), entrant.children.copy(), entrant.free.copy()
        excess, total = kernels.anneal(
            board, children, free, stages, checks, bound, np.uint64(seed), stop
        )
        return Entrant((excess, log2(total) * BIT / self._unit), children, free)

    def _board(self, entrant: Entrant) -> kernels.Board:
        graph, nodes, width = self.graph, len(entrant.children), self._width
        memory = np.empty((nodes + 1) * width + LANES, np.uint64)
        start = -memory.ctypes.data // 8 % LANES  # So that no vector straddles two cache lines.
        labels = memory[start : start - LANES].reshape(-1, width)
        labels[: len(self._terms)], labels[-2], labels[-1] = self._terms, self._output, 2**64 - 1
        kinds = np.full(nodes, kernels.VARIABLE, np.uint8)
        kinds[list(graph.constants)] = 0
        return kernels.Board(
            children=entrant.children.copy(),
            labels=labels,
            free=entrant.free.copy(),
            sliceable=self._sliceable,
            weights=self._weights,
            kinds=kinds,
            repeats=np.array([-self._unit * log2(CONSTANT_DISCOUNT), 0, 0, 0], np.int64),
            sizes=np.empty(nodes, np.int64),
            volumes=np.empty(nodes),
            costs=np.empty(nodes),
            steps=np.empty(nodes // 2, np.int32),
            tallies=np.empty((64 * width, 2)),
            traffic=graph.traffic * np.array([1 / CONSTANT_DISCOUNT, 1, 1, 1]),
        )

    def _row(self, labels: Iterable[int]) -> NDArray[np.uint64]:
        mask = sum(1 << self._bits[label] for label in labels)
        return np.frombuffer(mask.to_bytes(8 * self._width, "little"), "<u8").astype(np.uint64)
