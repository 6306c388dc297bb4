"""The search behind `"anneal"`: which graph is annealed, from which trees, and for how long."""

from collections.abc import Sequence
from math import inf, log2
from random import Random

from einfold.planner.order import entries
from einfold.planner.order.arena import Arena
from einfold.planner.order.budget import Budget
from einfold.planner.order.core import tensors_after, whole_tree
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import Graph, LabelSet, Tree
from einfold.planner.order.kernels import LARGEST_EXPONENT
from einfold.planner.order.log_graph import log_graph_of
from einfold.planner.order.paths import depth_first
from einfold.planner.order.rounds import SWEEP
from einfold.planner.order.tournament import Tournament

# Rows of bits take memory for each tensor and each label, so larger trees go piece by piece.
_MOST_TENSORS = 6000
_PIECE_TENSORS = 1024
_LEAST_PIECE_SHARE = 1e-3  # Of the cost.
_POLISH_SHARE = 0.08
_SECONDS_PER_CUBED_TENSOR = 20e-6  # More than this has never been seen to help.


def anneal(graph: Graph, start: Order, goal: Goal, budget: Budget) -> Order:
    """Search the graph's core, then let the whole graph settle. `start` is any fair order."""
    random, in_bits = Random(goal.seed), log_graph_of(graph)
    budget.log_cost = log_cost = entries.log_multiply_adds(in_bits, start.tree)
    if not budget.left():
        return start
    steps = entries.absorb(in_bits, log_cost, log2(goal.max_size) if goal.max_size else inf)
    left = tensors_after(steps, len(graph.terms))
    core = _part(graph, left, graph.labels_along(steps), graph.constant_along(steps))
    if len(core.terms) > _MOST_TENSORS:
        # A tree of this cost has thousands of labels a step, and listing them takes seconds.
        is_worthwhile = log_cost < LARGEST_EXPONENT and budget.left()
        return Order(_by_pieces(graph, start.tree, budget, random)) if is_worthwhile else start

    seconds = min(budget.left(), _SECONDS_PER_CUBED_TENSOR * len(core.terms) ** 3)
    tournament = Tournament(Arena(core, goal, log_cost, budget.stop), budget, random)
    first = start
    if steps:
        first = Order(entries.starting_tree(log_graph_of(core), SWEEP, random))
    order = tournament.compete(first, seconds * (1 - _POLISH_SHARE))
    order = Order(whole_tree(steps, order.tree), order.sliced)
    if len(graph.terms) > _MOST_TENSORS:
        is_better = order.sliced or entries.log_multiply_adds(in_bits, order.tree) < log_cost
        return order if is_better else start
    tournament = Tournament(Arena(graph, goal, log_cost, budget.stop), budget, random)
    return tournament.polish([order, start], seconds * _POLISH_SHARE)


def _by_pieces(graph: Graph, tree: Tree, budget: Budget, random: Random) -> Tree:
    """Each piece gets time in proportion to its cost, the costliest first."""
    pieces = entries.cut_into_pieces(log_graph_of(graph), tree, _PIECE_TENSORS)
    chosen = [(share, steps, leaves) for share, steps, leaves in pieces if len(steps) > 1]
    chosen = sorted((piece for piece in chosen if piece[0] > _LEAST_PIECE_SHARE), reverse=True)
    labels, constant = graph.labels_along(tree), graph.constant_along(tree)
    children = dict(enumerate(tree, len(graph.terms)))
    for number, (share, steps, leaves) in enumerate(chosen):
        if not (seconds := budget.left() * share / sum(piece[0] for piece in chosen[number:])):
            break
        part = _part(graph, leaves, labels, constant)._replace(output=labels[steps[0]])
        nodes = leaves + steps[::-1]  # As a tree over the part numbers them.
        local = {node: at for at, node in enumerate(nodes)}
        subtree = tuple((local[a], local[b]) for a, b in map(children.__getitem__, steps[::-1]))
        log_cost = entries.log_multiply_adds(log_graph_of(part), subtree)
        tournament = Tournament(Arena(part, Goal(), log_cost, budget.stop), budget, random)
        better = tournament.polish([Order(subtree)], seconds).tree
        children.update((step, (nodes[a], nodes[b])) for step, (a, b) in zip(steps[::-1], better))
    return depth_first(children, len(labels) - 1, len(graph.terms))


def _part(
    graph: Graph, tensors: Sequence[int], labels: Sequence[LabelSet], constant: Sequence[bool]
) -> Graph:
    """The graph whose terms are these tensors of a tree."""
    return graph._replace(
        terms=[labels[tensor] for tensor in tensors],
        constants=frozenset(at for at, tensor in enumerate(tensors) if constant[tensor]),
    )
