"""The search behind `"anneal"`: which graph is annealed, from which trees, and for how long."""

from random import Random

from einfold.planner.order import greedy, spectral
from einfold.planner.order.arena import Arena
from einfold.planner.order.budget import Budget
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import Graph, Tree
from einfold.planner.order.refine import Draft, Piece
from einfold.planner.order.tournament import Tournament

# Rows of bits take memory for each tensor and each label, so larger trees go piece by piece.
_MOST_TENSORS = 6000
_PIECE_TENSORS = 1024
_LEAST_PIECE_SHARE = 1e-3  # Of the cost.
_POLISH_SHARE = 0.08
_SECONDS_PER_CUBED_TENSOR = 20e-6  # More than this has never been seen to help.


def anneal(graph: Graph, start: Order, goal: Goal, budget: Budget) -> Order:
    """Search the graph's core, then let the whole graph settle. `start` is any fair order."""
    random = Random(goal.seed)
    budget.log_cost = log_cost = greedy.log_multiply_adds(graph, start.tree)
    core, extend = greedy.absorb(graph, log_cost, goal.max_size)
    if len(core.terms) > _MOST_TENSORS:
        return Order(_by_pieces(graph, start.tree, budget, random)) if budget.left() else start

    seconds = min(budget.left(), _SECONDS_PER_CUBED_TENSOR * len(core.terms) ** 3)
    tournament = Tournament(Arena(core, goal, log_cost, budget.stop), budget, random)
    first = start if core is graph else Order(spectral.sweep_tree(core, random))
    order = tournament.compete(first, seconds * (1 - _POLISH_SHARE))
    order = Order(extend(order.tree), order.sliced)
    if len(graph.terms) > _MOST_TENSORS:
        is_better = order.sliced or greedy.log_multiply_adds(graph, order.tree) < log_cost
        return order if is_better else start
    tournament = Tournament(Arena(graph, goal, log_cost, budget.stop), budget, random)
    return tournament.polish([order, start], seconds * _POLISH_SHARE)


def _by_pieces(graph: Graph, tree: Tree, budget: Budget, random: Random) -> Tree:
    """Each piece gets time in proportion to its cost, the costliest first."""
    draft = Draft(graph, tree)
    pieces: list[Piece] = []
    tops = [draft.root]
    for top in tops:
        pieces.append(draft.piece(top, _PIECE_TENSORS))
        tops += [leaf for leaf in pieces[-1].leaves if leaf in draft.children]
    total = sum(draft.costs)
    shares = [(draft.cost(piece) / total, piece) for piece in pieces if len(piece.steps) > 1]
    chosen = sorted((each for each in shares if each[0] > _LEAST_PIECE_SHARE), reverse=True)
    for number, (share, piece) in enumerate(chosen):
        if not (seconds := budget.left() * share / sum(share for share, _ in chosen[number:])):
            break
        part, subtree = draft.graph(piece), draft.subtree(piece)
        arena = Arena(part, Goal(), greedy.log_multiply_adds(part, subtree), budget.stop)
        better = Tournament(arena, budget, random).polish([Order(subtree)], seconds)
        draft.replace(piece, better.tree)
    return draft.tree()
