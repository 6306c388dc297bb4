"""The searches behind `"auto"` and `"anneal"`. Their effort is counted, not timed, so the same
network gets the same order unless a `time_limit` cuts the search short."""

from collections.abc import Callable
from functools import partial
from math import inf, log2
from random import Random

from einfold.planner.bind import Network
from einfold.planner.order import greedy, spectral
from einfold.planner.order.budget import Budget
from einfold.planner.order.exact import (
    MOST_ALWAYS_EXACT,
    SECONDS_PER_SPLIT,
    cheapest_tree,
    exact_effort,
)
from einfold.planner.order.foreign import ask_opt_einsum
from einfold.planner.order.goal import Goal, Order, SearchReport
from einfold.planner.order.graph import Graph, Tree
from einfold.planner.order.refine import refine
from einfold.planner.order.simmer import SPLITS_PER_MOVE, simmer
from einfold.planner.order.slicing import Fitter

_MULTIPLY_ADDS_PER_SECOND = 60e9  # Two cores, in float64.

# In Python, where effort is counted in splits weighed.
_MOST_EXACT = 14  # Operands. They take 0.2 s.
_MULTIPLY_ADDS_PER_SPLIT = 1_000  # So a search may take about four times as long as one run.
_MOST_SPLITS = 6_000_000  # About what importing numba takes.
_LEAST_SPLITS_PER_OPERAND = 1_500  # About what the greedy trees cost anyway.
_SPLITS_PER_OPERAND_FOR_STARTS = 300
_SIMMER_SHARE = 0.75
_LEAST_SWEEPS = 20
_PIECE_WIDTHS = (4, 6, 8)
_MOST_FOR_OPT_EINSUM = 600  # Operands. Its greedy search is quadratic where labels are shared.
_MOST_FOR_ELIMINATION = 2000  # Likewise, on graphs with no thin cut.

# In compiled code, where it is counted in nominal seconds of one core.
_LEAST_TO_ANNEAL = _MULTIPLY_ADDS_PER_SECOND  # A second. Importing numba takes about half of it.
_VAST_BITS = log2(_LEAST_TO_ANNEAL) + 20  # No search in Python would bring this below that.
_SEARCH_PER_RUN = 0.5
_MOST_AUTO_SECONDS = 5.0
_ANNEAL_SECONDS = 10.0

# The stages after the search take this long, which a time limit leaves room for.
_LATER_SECONDS_PER_OPERAND = 3e-4
_MOST_LATER_SHARE = 0.25


def auto_order(network: Network, goal: Goal, workers: int, report: SearchReport | None) -> Order:
    """Search for longer the more the contraction costs."""
    fitter, count = Fitter(network, goal), len(network.operands)
    graph = fitter.graph
    if count <= MOST_ALWAYS_EXACT:
        return fitter.reshape(cheapest_tree(graph))

    most = inf if goal.time_limit else _MOST_AUTO_SECONDS

    def earned(log_cost: float) -> float:
        return min(_SEARCH_PER_RUN * 2 ** min(log_cost, 1000) / _MULTIPLY_ADDS_PER_SECOND, most)

    budget, random = (
        Budget(earned, _time_to_search(goal, count), workers, report),
        Random(goal.seed),
    )
    tree = greedy.greedy_tree(graph, greedy.memory_freed)
    if count > _MOST_EXACT and greedy.log_multiply_adds(graph, tree) > _VAST_BITS:
        tree = _least_work(graph, tree, *_starts(graph, random))
        if greedy.log_multiply_adds(graph, tree) > _VAST_BITS:
            return _annealed(fitter, Order(tree), goal, budget)

    splits = int(min(_MOST_SPLITS, (goal.time_limit or inf) / 4 / SECONDS_PER_SPLIT))
    earned_by = partial(_splits_earned, graph, splits)
    is_exact = count <= _MOST_EXACT and exact_effort(count) <= earned_by(tree)
    tree = cheapest_tree(graph) if is_exact else _improved(network, graph, tree, earned_by, random)
    order = fitter.reshape(tree)
    is_short = graph.slicing(order.sliced).running_time(order.tree) < _LEAST_TO_ANNEAL
    if is_short or (is_exact and not order.sliced):
        return order
    return min(order, _annealed(fitter, order, goal, budget), key=fitter.rank)


def annealed_order(
    network: Network, goal: Goal, workers: int, report: SearchReport | None
) -> Order:
    """Search for `goal.time_limit`, or else for a fixed number of moves."""
    seconds, count = inf if goal.time_limit else _ANNEAL_SECONDS, len(network.operands)
    budget = Budget(lambda _: seconds, _time_to_search(goal, count), workers, report)
    fitter = Fitter(network, goal)
    if count <= MOST_ALWAYS_EXACT:
        return fitter.reshape(cheapest_tree(fitter.graph))
    tree = _least_work(fitter.graph, *_starts(fitter.graph, Random(goal.seed)))
    return _annealed(fitter, Order(tree), goal, budget)


def _annealed(fitter: Fitter, start: Order, goal: Goal, budget: Budget) -> Order:
    from einfold.planner.order.anneal import anneal

    # The kernel rounds its sizes, and knows nothing of what is summed in advance.
    return fitter.slice(anneal(fitter.graph, start, goal, budget))


def _time_to_search(goal: Goal, count: int) -> float:
    limit = goal.time_limit or inf
    return max(limit - _LATER_SECONDS_PER_OPERAND * count, (1 - _MOST_LATER_SHARE) * limit)


def _splits_earned(graph: Graph, most: int, tree: Tree) -> int:
    return min(graph.running_time(tree) // _MULTIPLY_ADDS_PER_SPLIT, most)


def _improved(
    network: Network, graph: Graph, tree: Tree, earned_by: Callable[[Tree], int], random: Random
) -> Tree:
    """The best of several trees, with its pieces solved exactly."""
    count, trees = len(graph.terms), [tree]
    if count <= _MOST_FOR_OPT_EINSUM:  # So that switching from its default never costs.
        trees.append(ask_opt_einsum(network, "greedy"))
    if earned_by(tree) < _SPLITS_PER_OPERAND_FOR_STARTS * count:
        trees.append(greedy.greedy_tree(graph, greedy.growth))
    else:
        core, extend = greedy.absorb(graph, greedy.log_multiply_adds(graph, tree))
        starts = _starts(core, random)
        if len(core.terms) <= _MOST_FOR_ELIMINATION:
            starts.append(greedy.elimination_tree(core, random))
        start = _least_work(core, *starts)
        trees.append(extend(start))
        splits = min(map(earned_by, trees)) + _LEAST_SPLITS_PER_OPERAND * count
        moves = min(splits, _MOST_SPLITS) * _SIMMER_SHARE / SPLITS_PER_MOVE
        if (sweeps := int(moves / len(core.terms))) >= _LEAST_SWEEPS:
            trees.append(extend(simmer(core, start, sweeps, random)))
    tree = min(trees, key=graph.total)
    effort = int(earned_by(tree) * (1 - _SIMMER_SHARE)) + _LEAST_SPLITS_PER_OPERAND * count
    for width in _PIECE_WIDTHS:
        if exact_effort(width) * count <= 4 * effort:  # Enough for the costliest steps.
            tree = refine(graph, tree, width, min(effort, _MOST_SPLITS) // 2)
    return tree


def _starts(graph: Graph, random: Random) -> list[Tree]:
    return [greedy.greedy_tree(graph, greedy.growth), spectral.sweep_tree(graph, random)]


def _least_work(graph: Graph, *trees: Tree) -> Tree:
    return min(trees, key=partial(greedy.log_multiply_adds, graph))
