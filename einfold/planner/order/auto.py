"""The searches behind `"auto"` and `"anneal"`. Their effort is counted, not timed, so the same
network gets the same order unless a `time_limit` cuts the search short."""

from collections.abc import Callable
from functools import partial
from math import inf
from random import Random

from einfold.planner.bind import Network
from einfold.planner.order import greedy, spectral
from einfold.planner.order.budget import Budget
from einfold.planner.order.exact import SECONDS_PER_SPLIT, cheapest_tree, exact_effort
from einfold.planner.order.foreign import ask_opt_einsum
from einfold.planner.order.goal import Goal, Order, Report
from einfold.planner.order.graph import Graph, Tree
from einfold.planner.order.refine import refine
from einfold.planner.order.simmer import SPLITS_PER_MOVE, simmer
from einfold.planner.order.slicing import Fitter

_MULTIPLY_ADDS_PER_SECOND = 60e9  # Two cores, in float64.

# In Python, where effort is counted in splits weighed.
_ALWAYS_EXACT = 10  # Operands. A few milliseconds.
_MULTIPLY_ADDS_PER_SPLIT = 1_000  # So a search may take about four times as long as one run.
_MOST_SPLITS = 6_000_000
_LEAST_SPLITS_PER_OPERAND = 1_500  # About what the greedy trees cost anyway.
_STARTS_SPLITS_PER_OPERAND = 1_800
_SIMMER_SHARE = 0.75
_LEAST_SWEEPS = 20
_MOST_FOR_OPT_EINSUM = 600  # Operands. Its greedy search is quadratic where labels are shared.
_MOST_FOR_ELIMINATION = 2000  # Likewise, on graphs with no thin cut.
_PIECE_WIDTHS = (4, 6, 8)

# In compiled code, where it is counted in nominal seconds of one core.
_LEAST_SECONDS_TO_ANNEAL = 1.0  # Of running time. Importing numba takes about half of it.
_SEARCH_PER_RUN = 0.5
_MOST_AUTO_SECONDS = 5.0
_ANNEAL_SECONDS = 10.0


def auto_order(network: Network, goal: Goal, workers: int, report: Report | None) -> Order:
    """Search for longer the more the contraction costs."""
    most = inf if goal.time_limit else _MOST_AUTO_SECONDS

    def earned(log_cost: float) -> float:
        return min(_SEARCH_PER_RUN * 2 ** min(log_cost, 1000) / _MULTIPLY_ADDS_PER_SECOND, most)

    fitter = Fitter(network, goal)
    if len(network.operands) <= _ALWAYS_EXACT:
        return fitter.reshape(cheapest_tree(fitter.graph))
    budget = Budget(earned, goal.time_limit, workers, report)
    effort = min(_MOST_SPLITS, (goal.time_limit or inf) / 4 / SECONDS_PER_SPLIT)
    tree, is_exact = _search(network, fitter.graph, int(effort), Random(goal.seed))
    order = fitter.reshape(tree)
    running_time = fitter.graph.slicing(order.sliced).running_time(order.tree)
    is_short = running_time < _LEAST_SECONDS_TO_ANNEAL * _MULTIPLY_ADDS_PER_SECOND
    if is_short or (is_exact and not order.sliced):
        return order
    return _annealed(fitter, order, goal, budget)


def annealed_order(network: Network, goal: Goal, workers: int, report: Report | None) -> Order:
    """Search for `goal.time_limit`, or else for a fixed number of moves."""
    seconds = inf if goal.time_limit else _ANNEAL_SECONDS
    budget = Budget(lambda _: seconds, goal.time_limit, workers, report)
    fitter = Fitter(network, goal)
    if len(network.operands) <= _ALWAYS_EXACT:
        return fitter.reshape(cheapest_tree(fitter.graph))
    graph = fitter.graph
    trees = greedy.greedy_tree(graph, greedy.growth), spectral.sweep_tree(graph, Random(goal.seed))
    tree = min(trees, key=partial(greedy.log_multiply_adds, graph))
    return _annealed(fitter, Order(tree), goal, budget)


def _annealed(fitter: Fitter, start: Order, goal: Goal, budget: Budget) -> Order:
    from einfold.planner.order.anneal import anneal

    return min(
        map(fitter.slice, [start, *anneal(fitter.graph, start, goal, budget)]), key=fitter.rank
    )


def _search(network: Network, graph: Graph, most: int, random: Random) -> tuple[Tree, bool]:
    """A good tree for `most` splits at most, and whether it is the best."""
    count = len(graph.terms)

    def effort_for(tree: Tree) -> int:
        earned = graph.running_time(tree) // _MULTIPLY_ADDS_PER_SPLIT
        return min(earned + _LEAST_SPLITS_PER_OPERAND * count, most)

    tree = greedy.greedy_tree(graph, greedy.memory_freed)
    effort = effort_for(tree)
    if exact_effort(min(count, 30)) <= effort:
        return cheapest_tree(graph, graph.total(tree)) or tree, True

    trees = [tree]
    if count <= _MOST_FOR_OPT_EINSUM:  # So that switching from its default never costs.
        trees.append(ask_opt_einsum(network, "greedy"))
    if effort < min(_STARTS_SPLITS_PER_OPERAND * count, most):
        trees += [greedy.greedy_tree(graph, greedy.growth)]
    else:
        core, extend, start = _best_start(graph, tree, random)
        trees.append(extend(start))
        moves = min(map(effort_for, trees)) * _SIMMER_SHARE / SPLITS_PER_MOVE
        if (sweeps := int(moves / len(core.terms))) >= _LEAST_SWEEPS:
            trees.append(extend(simmer(core, start, sweeps, random)))
    tree = min(trees, key=graph.total)
    effort = max(int(effort_for(tree) * (1 - _SIMMER_SHARE)), _LEAST_SPLITS_PER_OPERAND * count)
    for width in _PIECE_WIDTHS:
        if exact_effort(width) * count <= 4 * effort:
            tree = refine(graph, tree, width, min(effort, most) // 2)
    return tree, False


def _best_start(
    graph: Graph, known: Tree, random: Random
) -> tuple[Graph, Callable[[Tree], Tree], Tree]:
    """What `greedy.absorb` returns, and the best of several kinds of tree over its core."""
    core, extend = greedy.absorb(graph, greedy.log_multiply_adds(graph, known))
    trees = [spectral.sweep_tree(core, random), greedy.greedy_tree(core, greedy.growth)]
    if len(core.terms) <= _MOST_FOR_ELIMINATION:
        trees.append(greedy.elimination_tree(core, random))
    return core, extend, min(trees, key=partial(greedy.log_multiply_adds, core))
