"""The choice among orders under a memory limit, by the time that each takes once it is sliced.

The searches bound only the largest intermediate, and price a slice as if every step ran in it. What
a limit in bytes really costs also depends on what is alive at once, on the partial sums and on the
nesting of the loops. So a few rivals are fitted to the limit, and the quickest one wins.
"""

from collections.abc import Callable, Iterator
from math import inf, log2
from time import perf_counter
from typing import NamedTuple

from einfold.errors import OutOfMemoryError
from einfold.planner.bind import Network
from einfold.planner.order import entries
from einfold.planner.order.auto import improved_in_loops
from einfold.planner.order.exact import MOST_ALWAYS_EXACT
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import Tree
from einfold.planner.order.log_graph import log_graph_of_network
from einfold.planner.order.paths import as_saved, one_by_one
from einfold.planner.order.slicing import Fitter, with_dense_operands
from einfold.planner.passes.slices.estimate import Estimator
from einfold.planner.passes.slices.fit import fit, largest_chunk
from einfold.planner.passes.slices.lower import Slices
from einfold.planner.passes.slices.overheads import overheads_of
from einfold.planner.passes.slices.split import Limits, Widths
from einfold.planner.passes.target import Target

_RETRIES = 2  # Searches under ever lower bounds.
_TOLERATED = log2(1.2)  # A smaller loss is not worth another rival.
_HOPELESS = 80  # No machine gets through 2**80 multiply-adds, however they are improved.
# Fitting a rival takes about ten times as long as this many multiply-adds for each operand. A run
# that is shorter is worth one only if it could become many times as quick.
_SHORT_PER_OPERAND, _TOLERATED_IF_SHORT = 3 * 10**7, log2(16)
_FIRST_SHARE, _RIVAL_SHARE = 0.75, 0.1  # Of a time limit, for one search.
_REVIEW_SHARE = 0.7  # No rival starts after this, which leaves time to fit it and the winner.
_FEW_LABELS = 4  # With more to slice, a tree that was searched without a bound has no chance.
_FIXED_SHARES = (1, 4)  # Tensors outside the loops may be as large as a chunk, or else a quarter.


class _Fitted(NamedTuple):
    order: Order
    slices: Slices
    cost: float
    searched: float
    """Its cost with only the labels that its search would slice."""


def reviewed(
    network: Network, search: Callable[[Goal], Order], goal: Goal, limits: Limits, target: Target
) -> Order:
    """The best of the rivals. `search` finds an order for a goal."""
    count, review = len(network.operands), _Review(network, goal, limits, target)

    def under(max_size: int | None, share: float) -> Order:
        seconds = goal.time_limit and goal.time_limit * share
        return search(goal._replace(max_size=max_size, time_limit=seconds))

    simple = [Order(one_by_one(each)) for each in (range(count), range(count)[::-1])]
    if min(review.work(order.tree) for order in simple) < review.short:
        if review.fits_whole(free := under(limits.max_size, _RIVAL_SHARE)):
            return free
        if any(list(map(review.enter, simple))) and not review.is_open():
            return review.best.order
    first = under(goal.max_size, _FIRST_SHARE)
    if review.work(first.tree) > _HOPELESS or review.fits_whole(first):
        return first
    if (latest := review.enter(first, is_needed=True)) is None:
        return first  # Its error names the least limit that would do.
    if len(first.sliced) <= _FEW_LABELS and review.has_time():
        review.enter(under(limits.max_size, _RIVAL_SHARE))
    for order in simple:
        review.enter(order)
    for _ in range(_RETRIES):
        bound = Fitter(network, Goal()).largest(latest.order) // 2
        if review.best.cost < latest.searched + _TOLERATED or not (bound and review.is_open()):
            break
        latest = review.enter(under(bound, _RIVAL_SHARE)) or latest._replace(searched=inf)
    for tree in review.reshaped():
        review.enter(Order(tree, tuple(sorted(review.best.slices.widths))))
    return review.best.order


class _Review:
    """It keeps the best of the orders that have been entered."""

    best: _Fitted

    def __init__(self, network: Network, goal: Goal, limits: Limits, target: Target) -> None:
        self._network, self._goal, self._limits, self._target = network, goal, limits, target
        self._graph = log_graph_of_network(network, goal)
        self._deadline = perf_counter() + _REVIEW_SHARE * (goal.time_limit or inf)
        count = len(network.operands)
        self.short = log2(_SHORT_PER_OPERAND * count) if count > MOST_ALWAYS_EXACT else -inf
        self._entered: set[Order] = set()
        self._least = self._floor = inf  # The best cost so far, and the best without slices.

    def work(self, tree: Tree) -> float:
        return entries.log_multiply_adds(self._graph, tree)

    def fits_whole(self, order: Order) -> bool:
        source = with_dense_operands(self._network, order.tree)
        if not order.sliced and self._target.lower(source.problem).peak_bytes <= (
            self._limits.nbytes or inf
        ):
            return True
        self._floor = min(self._floor, self._cost(Estimator(source), {}))
        return False

    def has_time(self) -> bool:
        return perf_counter() < self._deadline

    def is_open(self) -> bool:
        """Whether slices cost enough to go on looking."""
        tolerated = _TOLERATED_IF_SHORT if self._least < self.short else _TOLERATED
        return self._least > self._floor + tolerated and self.has_time()

    def enter(self, order: Order, is_needed: bool = False) -> _Fitted | None:
        """Fit an order to the limits. Unless it `is_needed`, it is passed over if it could not win
        even without them."""
        order = order._replace(tree=as_saved(order.tree))
        is_futile = order in self._entered or self.work(order.tree) > self._least
        if not is_needed and (is_futile or not self.has_time()):
            return None
        self._entered.add(order)
        source = with_dense_operands(self._network, order.tree)
        estimator, start = Estimator(source), dict.fromkeys(order.sliced, 1)
        self._floor = min(self._floor, unsliced := self._cost(estimator, {}))
        if not is_needed and unsliced > self._least:
            return None
        try:
            slices = fit(source, start, self._limits, self._target)
        except OutOfMemoryError:
            return None
        fitted = _Fitted(order, slices, *(self._cost(estimator, n) for n in (slices.widths, start)))
        if fitted.cost < self._least:
            self.best, self._least = fitted, fitted.cost
        return fitted

    def reshaped(self) -> Iterator[Tree]:
        """Trees that suit the loops of the best order."""
        for share in _FIXED_SHARES:
            if self.is_open():
                order, slices, cost, _ = self.best
                seconds = self._goal.time_limit and max(self._deadline - perf_counter(), 1e-3)
                goal = self._goal._replace(max_size=largest_chunk(slices), time_limit=seconds)
                most_fixed = largest_chunk(slices) // share
                yield improved_in_loops(
                    self._network, order.tree, slices.widths, cost, goal, most_fixed
                )

    def _cost(self, estimator: Estimator, widths: Widths) -> float:
        slicing, overheads = estimator.of(widths), overheads_of(self._target.is_gpu)
        is_timed = self._goal.minimize == "time"
        return estimator.time(slicing, overheads) if is_timed else estimator.cost(slicing)
