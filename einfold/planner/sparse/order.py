"""The order of a network with sparse operands, by the cost of their entries.

For each set of operands the search keeps the cheapest way to have their product as a dense tensor,
the cheapest as a sparse one, and the gathers that could still take another factor.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations
from operator import attrgetter
from typing import NamedTuple

from einfold.planner.bind import Labels, Network
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import Tree
from einfold.planner.sparse.costs import OPERAND, Costs, LabelSet, Way, union

MOST_FACTORS = 4  # Of one gather. Each takes registers for its address and strides.
MOST_EXACT = 6  # Operands. Each one more triples the time to try every order.

_Operands = int
"""A bit for each operand."""


class _Ways(NamedTuple):
    dense: Way | None
    sparse: Way | None
    unfinished: list[tuple[Way, ...]]
    """The inputs of gathers."""

    @property
    def cheapest(self) -> Way:
        return min(filter(None, (self.dense, self.sparse)), key=attrgetter("cost"))


class Search:
    """`counts` has the number of entries of each sparse operand, and None for a dense one. No
    intermediate with an operand that `stays_sparse` is dense."""

    def __init__(
        self,
        network: Network,
        counts: Sequence[int | None],
        stays_sparse: Iterable[int],
        is_result_sparse: bool,
        goal: Goal,
    ) -> None:
        self._terms = [_as_set(operand.labels) for operand in network.operands]
        self._output, self._is_result_sparse = _as_set(network.kept), is_result_sparse
        self._stays_sparse, self._all = _as_set(stays_sparse), (1 << len(counts)) - 1
        self._costs = Costs(network.sizes, self._output, goal.minimize, goal.max_size)
        self._leaves = [self._leaf(at, count) for at, count in enumerate(counts)]

    def exact(self) -> Way:
        """The cheapest way of all."""
        found = {1 << at: ways for at, ways in enumerate(self._leaves)}
        for operands in range(1, self._all + 1):
            if operands not in found:
                splits = [(found[operands ^ part], found[part]) for part in _halves(operands)]
                found[operands] = self._combined(operands, splits)
        return found[self._all].cheapest

    def along(self, tree: Tree) -> Way:
        """The cheapest way that follows a tree."""
        nodes = [(1 << at, ways) for at, ways in enumerate(self._leaves)]
        for left, right in tree:
            operands = nodes[left][0] | nodes[right][0]
            nodes.append((operands, self._combined(operands, [(nodes[left][1], nodes[right][1])])))
        return nodes[-1][1].cheapest

    def greedy(self) -> Way:
        """Take the step that adds least to the cost, again and again."""
        alive = {1 << at: ways for at, ways in enumerate(self._leaves)}
        known: dict[tuple[_Operands, _Operands], tuple[float, _Ways]] = {}
        while len(alive) > 1:
            ways = {operands: each.cheapest for operands, each in alive.items()}
            pairs = list(combinations(alive, 2))
            pairs = [(a, b) for a, b in pairs if ways[a].labels & ways[b].labels] or pairs
            for a, b in set(pairs).difference(known):
                both = self._combined(a | b, [(alive[a], alive[b])])
                known[a, b] = both.cheapest.cost - ways[a].cost - ways[b].cost, both
            a, b = min(pairs, key=lambda pair: known[pair][0])
            del alive[a], alive[b]
            alive[a | b] = known[a, b][1]
        return alive[self._all].cheapest

    def _leaf(self, at: int, count: int | None) -> _Ways:
        way, kept = Way(OPERAND, self._terms[at], count, operand=at), self._kept(1 << at)
        if count is None:
            return _Ways(way if kept == way.labels else self._costs.dense((way,), kept), None, [])
        ways = self._finished(1 << at, kept, [], [], [(way,)])
        return ways if self._all == 1 else ways._replace(sparse=way)

    def _combined(self, operands: _Operands, splits: Iterable[tuple[_Ways, _Ways]]) -> _Ways:
        kept, dense, sparse, samples = self._kept(operands), [], [], list[Way]()
        gathers: dict[tuple[LabelSet, LabelSet, int], tuple[Way, ...]] = {}
        for left, right in splits:
            if left.dense and right.dense:
                dense.append(self._costs.dense((left.dense, right.dense), kept))
            if left.sparse and right.sparse:
                pair = left.sparse, right.sparse
                sparse.append(self._costs.join(*pair, kept))
                samples += filter(
                    None, (self._costs.sample(*pair), self._costs.sample(*pair[::-1]))
                )
            for own, factor in ((left, right.dense), (right, left.dense)):
                for begun in own.unfinished if factor else ():
                    inputs: tuple[Way, ...] = (*begun, factor)  # type: ignore[arg-type]
                    key = inputs[0].labels, union(inputs), len(inputs)
                    gathers[key] = min(gathers.get(key, inputs), inputs, key=_cost_of)
        sparse += [way for way in samples if way.labels == kept]
        unfinished = [*gathers.values(), *((way,) for way in samples)]
        return self._finished(operands, kept, dense, sparse, unfinished)

    def _finished(
        self,
        operands: _Operands,
        kept: LabelSet,
        dense: list[Way],
        sparse: list[Way],
        gathers: list[tuple[Way, ...]],
    ) -> _Ways:
        """The best of these ways and of those that the gathers give."""
        is_last = operands == self._all
        sparse += [self._costs.gather(inputs, kept, True) for inputs in gathers]
        best = min(sparse, key=attrgetter("cost"), default=None)
        gathers += [(best,)] if best else []
        dense += [self._costs.gather(inputs, kept, False) for inputs in gathers]
        may_be_dense = not (self._is_result_sparse if is_last else operands & self._stays_sparse)
        return _Ways(
            min(dense, key=attrgetter("cost")) if may_be_dense else None,
            best if self._is_result_sparse or not is_last else None,
            [inputs for inputs in gathers if len(inputs) <= MOST_FACTORS],
        )

    def _kept(self, operands: _Operands) -> LabelSet:
        inside, outside = 0, self._output
        for at, term in enumerate(self._terms):
            if operands >> at & 1:
                inside |= term
            else:
                outside |= term
        return inside & outside


def _as_set(numbers: Labels | Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def _halves(operands: _Operands) -> Iterable[_Operands]:
    """For each way to split the set in two, the side without its first operand."""
    rest = part = operands & (operands - 1)
    while part:
        yield part
        part = (part - 1) & rest


def _cost_of(inputs: tuple[Way, ...]) -> float:
    return sum(way.cost for way in inputs)
