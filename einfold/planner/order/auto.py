"""The searches behind `"auto"` and `"anneal"`. Their effort is counted, not timed, so the same
network gets the same order unless a `time_limit` cuts the search short.

It is counted in nominal seconds, which are about those of machine code on one core.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import inf, log2, prod
from random import Random
from time import perf_counter
from typing import TYPE_CHECKING

from einfold.lazy import loading
from einfold.planner.bind import Network
from einfold.planner.order import entries
from einfold.planner.order.budget import Budget
from einfold.planner.order.exact import MOST_ALWAYS_EXACT, exact_seconds
from einfold.planner.order.goal import Goal, Order, SearchReport
from einfold.planner.order.graph import HOPELESS_BITS, Tree
from einfold.planner.order.greedy import GROWTH, greedy_tree
from einfold.planner.order.log_graph import (
    ROUNDING,
    LogGraph,
    bits_of,
    in_loops,
    log_graph_of,
    log_graph_of_network,
    power,
    without_lone_labels,
)
from einfold.planner.order.mutable_tree import Scored
from einfold.planner.order.random_stream import RandomStream

if TYPE_CHECKING:
    from einfold.planner.order.slicing import Fitter

_MULTIPLY_ADDS_PER_SECOND = 60e9  # Two cores, in float64.
_MOST_EXACT = 16  # Operands. They take 0.1 s.

# A search may take this share of the time that one run of its best order would take.
_SEARCH_PER_RUN = 0.5
_SEARCH_PER_RUN_WHILE_GAINING, _SEARCH_PER_RUN_ONCE_STUCK = 1.0, 0.25
_LEAST_GAIN = log2(1.02)
# Small steps run far below that speed, so the rounds get a head start on top of their share. It is
# at most this many times the share, and per operand a fraction of what NumPy takes for a step.
_HEAD_START, _HEAD_START_SECONDS_PER_OPERAND = 50, 8e-6
_ROUND_GROWTH = 4  # A better order earns less search, so the first rounds are short.
_MOST_ROUND_SECONDS = 0.1
_MOST_ROUNDS_SECONDS = 0.4  # About what importing numba takes.

LEAST_TO_ANNEAL = _MULTIPLY_ADDS_PER_SECOND  # A second. Importing numba takes about half of it.
_VAST_BITS = log2(LEAST_TO_ANNEAL) + 20  # No round would bring this below that.
_MOST_AUTO_SECONDS = 5.0
_MOST_FOR_ROUNDS = 1000  # Operands. The labels of a larger tree's steps could fill the memory.
_LEAST_ANNEAL_SECONDS = 0.1
_ANNEAL_SECONDS = 10.0

# The stages after the search take this long, which a time limit leaves room for.
_LATER_SECONDS_PER_OPERAND = 3e-4
_SLICING_FACTOR = 6
_INTERPRETED_SECONDS_PER_OPERAND = 1.5e-4  # Of one greedy tree.
_MOST_LATER_SHARE = 0.25
_ROUNDS_SHARE = 0.25  # Of a time limit.


def searched_order(
    network: Network, strategy: str, goal: Goal, workers: int, report: SearchReport | None
) -> Order:
    """The order of `"auto"` or `"anneal"`. If a new machine has not built the searches within the
    time limit, it is one greedy tree, which the interpreter can make."""
    search, count = auto_order if strategy == "auto" else annealed_order, len(network.operands)
    seconds = _time_to_search(goal, count) - _INTERPRETED_SECONDS_PER_OPERAND * count
    with suppress(entries.NotBuiltError), entries.waiting_at_most(seconds):
        return search(network, goal, workers, report)
    graph = without_lone_labels(log_graph_of_network(network, goal))
    order = Order(greedy_tree(graph, GROWTH, 0.0, RandomStream(0)))
    return order if goal.max_size is None else _fitter(network, goal).slice(order)


def auto_order(network: Network, goal: Goal, workers: int, report: SearchReport | None) -> Order:
    """Search for longer the more the contraction costs."""
    count = len(network.operands)
    if count <= MOST_ALWAYS_EXACT:
        return _reshaped(network, goal, entries.cheapest_tree(log_graph_of_network(network, goal)))
    earned = partial(_earned, _SEARCH_PER_RUN, inf) if goal.time_limit else _earned_unasked
    budget = Budget(earned, _time_to_search(goal, count), workers, report)
    found, is_final = short_search(graph := log_graph_of_network(network, goal), goal)
    if found.widest == inf:
        if earned(entries.log_multiply_adds(graph, found.tree)) < _LEAST_ANNEAL_SECONDS:
            return _fitter(network, goal).slice(Order(found.tree))
        return _annealed(_fitter(network, goal), _in_hand(graph, found, goal), goal, budget)
    order = _reshaped(network, goal, found)
    if is_final and order == Order(found.tree):
        return order
    fitter = _fitter(network, goal)
    if order.sliced and goal.minimize != "size":
        order = _improved_in_slices(fitter, order, goal)
    if fitter.running_time(order) < LEAST_TO_ANNEAL:
        return order
    return min(order, _annealed(fitter, order, goal, budget), key=fitter.rank)


def short_search(graph: LogGraph, goal: Goal) -> tuple[Scored, bool]:
    """What `"auto"` finds for more than `MOST_ALWAYS_EXACT` operands before it slices or turns to
    numba, and whether that tree is its answer as long as no slices are needed."""
    count, random = len(graph.terms), Random(goal.seed)
    found = entries.first_round(graph, _VAST_BITS if count > _MOST_EXACT else inf, random)
    if found.widest == inf:
        return found, False
    if count <= _MOST_EXACT and exact_seconds(count) <= _worth(found, goal, _SEARCH_PER_RUN):
        return entries.cheapest_tree(graph), True
    found = _improved(graph, found, goal, random)
    return found, power(found.time) < LEAST_TO_ANNEAL


def annealed_order(
    network: Network, goal: Goal, workers: int, report: SearchReport | None
) -> Order:
    """Search for `goal.time_limit`, or else for a fixed number of moves."""
    graph, count = log_graph_of_network(network, goal), len(network.operands)
    if count <= MOST_ALWAYS_EXACT:
        return _reshaped(network, goal, entries.cheapest_tree(graph))
    seconds = inf if goal.time_limit else _ANNEAL_SECONDS
    budget = Budget(lambda _: seconds, _time_to_search(goal, count), workers, report)
    start = entries.first_round(graph, -inf, Random(goal.seed))
    return _annealed(_fitter(network, goal), _in_hand(graph, start, goal), goal, budget)


def quick_tree(network: Network, goal: Goal) -> Tree:
    """A fair tree, for a contraction that will not run."""
    return entries.first_round(log_graph_of_network(network, goal), _VAST_BITS, Random(0)).tree


def _earned(per_run: float, most: float, log_cost: float) -> float:
    return min(per_run * power(log_cost) / _MULTIPLY_ADDS_PER_SECOND, most)


def _earned_unasked(log_cost: float) -> float:
    """Without a time limit. It dwindles once the order could only ever be of academic interest."""
    most = _MOST_AUTO_SECONDS * min(HOPELESS_BITS / max(log_cost, 1), 1) ** 4
    return _earned(_SEARCH_PER_RUN, most, log_cost)


def _worth(found: Scored, goal: Goal, per_run: float) -> float:
    """How long to search without numba, if this is the best tree."""
    most = min(_MOST_ROUNDS_SECONDS, _ROUNDS_SHARE * (goal.time_limit or inf))
    earned = _earned(per_run, most, found.time)
    return earned + min(_HEAD_START_SECONDS_PER_OPERAND * len(found.tree), _HEAD_START * earned)


def _improved(graph: LogGraph, found: Scored, goal: Goal, random: Random) -> Scored:
    """Run ever longer rounds, for as long as the best tree so far is worth them."""
    deadline = perf_counter() + _ROUNDS_SHARE * (goal.time_limit or inf)
    least = _HEAD_START_SECONDS_PER_OPERAND * len(found.tree)
    number, seconds, spent, per_run = 0, least, 0.0, _SEARCH_PER_RUN_WHILE_GAINING
    while (left := _worth(found, goal, per_run) - spent) >= seconds and perf_counter() < deadline:
        seconds = min(left, _ROUND_GROWTH * seconds, max(_MOST_ROUND_SECONDS, least))
        before, found = found, entries.later_round(graph, found.tree, number, seconds, random)
        is_gaining = max(before.cost - found.cost, before.widest - found.widest) > _LEAST_GAIN
        per_run = _SEARCH_PER_RUN_WHILE_GAINING if is_gaining else _SEARCH_PER_RUN_ONCE_STUCK
        number, spent = number + 1, spent + seconds
    return found


def _in_hand(graph: LogGraph, first: Scored, goal: Goal) -> Order:
    """The annealer's start, which a time limit may make the answer."""
    if goal.time_limit and len(first.tree) < _MOST_FOR_ROUNDS:
        first = first._replace(time=entries.log_multiply_adds(graph, first.tree))
        first = _improved(graph, first, goal, Random(goal.seed))
    return Order(first.tree)


def _improved_in_slices(fitter: "Fitter", order: Order, goal: Goal) -> Order:
    """Search for a tree that suits an order's slices, which may have made it far more costly."""
    graph = log_graph_of(fitter.strict(order).slicing(order.sliced))
    time = log2(fitter.running_time(order))
    tree = _improved(graph, Scored(order.tree, inf, inf, time), goal, Random(goal.seed)).tree
    return min(order, fitter.slice(Order(tree, order.sliced)), key=fitter.rank)


def improved_in_loops(
    network: Network,
    tree: Tree,
    widths: Mapping[int, int],
    log_cost: float,
    goal: Goal,
    most_fixed: int,
) -> Tree:
    """Search for a tree that suits nested loops, with no chunk of a tensor past `goal.max_size`,
    and no tensor outside the loops past `most_fixed` elements."""
    graph = in_loops(log_graph_of_network(network, goal), network.sizes, widths)
    objective = graph.objective._replace(
        max_bits=bits_of(goal.max_size or 1), fine_bits=log_cost, max_fixed_bits=bits_of(most_fixed)
    )
    start = Scored(tree, inf, inf, log_cost)
    return _improved(graph._replace(objective=objective), start, goal, Random(goal.seed)).tree


def _reshaped(network: Network, goal: Goal, found: Scored) -> Order:
    """The tree under the goal's `max_size`. One that clearly fits needs no slicer."""
    if goal.max_size is not None:
        largest_operand = max(prod(operand.shape) for operand in network.operands)
        if largest_operand > goal.max_size or found.widest + ROUNDING > log2(goal.max_size):
            return _fitter(network, goal).reshape(found.tree)
    return Order(found.tree)


def _fitter(network: Network, goal: Goal) -> "Fitter":
    with loading():
        from einfold.planner.order.slicing import Fitter

    return Fitter(network, goal)


def _annealed(fitter: "Fitter", start: Order, goal: Goal, budget: Budget) -> Order:
    if not budget.has_kernel():
        return fitter.slice(start)
    with loading():
        from einfold.planner.order.anneal import anneal

    # The kernel rounds its sizes, and knows nothing of what is summed in advance.
    return fitter.slice(anneal(fitter.graph, start, goal, budget))


def _time_to_search(goal: Goal, count: int) -> float:
    limit = goal.time_limit or inf
    later = _LATER_SECONDS_PER_OPERAND * count * (_SLICING_FACTOR if goal.max_size else 1)
    return max(limit - later, (1 - _MOST_LATER_SHARE) * limit)
