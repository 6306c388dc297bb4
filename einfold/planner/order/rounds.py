"""The search of `"auto"` for a contraction that is too short for the annealer of `anneal.py`."""

from collections.abc import Sequence
from math import inf

from einfold.planner.order.baseline import baseline_tree
from einfold.planner.order.core import absorbing_steps, core_after, core_tree_of, whole_tree
from einfold.planner.order.exact import exact_seconds
from einfold.planner.order.graph import Tree
from einfold.planner.order.greedy import GROWTH, MEMORY_FREED, RULES, elimination_tree, greedy_tree
from einfold.planner.order.log_graph import ROUNDING, LogGraph, without_lone_labels
from einfold.planner.order.mutable_tree import MutableTree, Scored
from einfold.planner.order.pieces import refine_pieces
from einfold.planner.order.random_stream import RandomStream
from einfold.planner.order.remainder import work_of
from einfold.planner.order.rotations import anneal_tree, sweep_seconds
from einfold.planner.order.spectral import dissection_tree, sweep_tree

_MOST_FOR_BASELINE = 600  # Operands. Its search is quadratic where labels are shared.
_MOST_FOR_ELIMINATION = 2000  # Likewise, on graphs with no thin cut.
# Tuned on chains, lattices, circuits, random graphs and graphical models of 12 to 500 tensors.
_FRESH_SHARE, _REHEATING_SHARE, _PIECES_SHARE = 0.4, 0.4, 0.2  # Of a round.
_SWEEPS_PER_RUN, _MOST_RUNS = 300, 12
_NOISE = 0.5  # Bits.
_NARROW_PIECES, _NARROW_SECONDS_PER_TENSOR = 6, 3e-6
_WIDE_PIECES = (8, 10)
_LEAST_WIDE_PIECES = 4

SWEEP, ELIMINATION, DISSECTION, GREEDY = STARTS = 0, 1, 2, 3
"""The kinds of `starting_tree`. Each wins on some networks."""
_FIRST_STARTS = SWEEP, ELIMINATION


def starting_tree(graph: LogGraph, kind: int, random: RandomStream) -> Tree:
    """A tree that one rule builds from nothing, and that differs from call to call."""
    if kind == SWEEP:
        return sweep_tree(graph, random)
    if kind == DISSECTION:
        return dissection_tree(graph, random)
    if kind == ELIMINATION and len(graph.terms) <= _MOST_FOR_ELIMINATION:
        return elimination_tree(graph, random)
    return greedy_tree(graph, RULES[random.integer() % len(RULES)], _NOISE, random)


def first_round(graph: LogGraph, vast: float, random: RandomStream) -> Scored:
    """The best of a few greedy trees, with their pieces solved.

    If even a sweep takes over `vast` multiply-adds, in bits, the tree with the fewest is given
    infinite scores, since the labels of all its steps could fill the memory.
    """
    live = without_lone_labels(graph)
    trees = [greedy_tree(live, rule, 0.0, random) for rule in (GROWTH, MEMORY_FREED)]
    if len(graph.terms) <= _MOST_FOR_BASELINE:
        trees.append(baseline_tree(graph))
    if all(work_of(live, tree) > vast for tree in trees):
        trees.append(sweep_tree(live, random))
    fair = [_polished(live, tree, 0.0, random) for tree in trees if work_of(live, tree) <= vast]
    return _best(live, fair) if fair else Scored(_least_work(live, trees), inf, inf, inf)


def later_round(
    graph: LogGraph, tree: Tree, number: int, seconds: float, random: RandomStream
) -> Scored:
    """Anneal fresh trees for the graph's core, reheat the best so far, and solve wider pieces."""
    graph = without_lone_labels(graph)
    steps = absorbing_steps(graph, work_of(graph, tree), inf)
    if steps:
        core, core_tree = core_after(steps, graph), core_tree_of(steps, graph, tree)
        annealed = whole_tree(steps, _best_annealed(core, core_tree, number, seconds, random))
        tree = _best(graph, [_scored(graph, tree), _polished(graph, annealed, 0.0, random)]).tree
    else:
        tree = _best_annealed(graph, tree, number, seconds, random)
    best = MutableTree(graph, tree)
    for width in _WIDE_PIECES:
        if _LEAST_WIDE_PIECES * exact_seconds(width) < _PIECES_SHARE * seconds:
            refine_pieces(best, width, _PIECES_SHARE * seconds / len(_WIDE_PIECES))
    return best.scored()


def _best_annealed(
    graph: LogGraph, tree: Tree, number: int, seconds: float, random: RandomStream
) -> Tree:
    current = MutableTree(graph, tree)
    found, sweeps = [current.scored()], seconds / sweep_seconds(current)
    runs = min(max(int(_FRESH_SHARE * sweeps / _SWEEPS_PER_RUN), 1), _MOST_RUNS)
    for run in range(runs):
        if number == run == 0:  # The only run that a short contraction gets.
            start = _least_work(graph, [starting_tree(graph, n, random) for n in _FIRST_STARTS])
            found.append(_scored(graph, start))
        else:
            start = starting_tree(graph, STARTS[(number + run) % len(STARTS)], random)
        found.append(_polished(graph, start, _FRESH_SHARE * sweeps / runs, random))
    found.append(_polished(graph, _best(graph, found).tree, _REHEATING_SHARE * sweeps, random))
    return _best(graph, found).tree


def _polished(graph: LogGraph, start: Tree, sweeps: float, random: RandomStream) -> Scored:
    """Anneal a tree, and then solve its narrow pieces."""
    tree = MutableTree(graph, start)
    anneal_tree(tree, int(sweeps), random)
    refine_pieces(tree, _NARROW_PIECES, _NARROW_SECONDS_PER_TENSOR * len(graph.terms))
    return tree.scored()


def _scored(graph: LogGraph, tree: Tree) -> Scored:
    return MutableTree(graph, tree).scored()


def _least_work(graph: LogGraph, trees: Sequence[Tree]) -> Tree:
    return min(trees, key=lambda tree: work_of(graph, tree))


def _best(graph: LogGraph, found: Sequence[Scored]) -> Scored:
    """The cheapest. To minimize size, it is the cheapest of the narrowest."""
    widest = min(each.widest for each in found) if graph.objective.minimizes_size else inf
    return min(found, key=lambda each: (each.widest > widest + ROUNDING, each.cost))
