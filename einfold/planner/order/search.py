"""What `optimize=` means, and the search behind `"auto"`."""

from collections.abc import Hashable, Mapping
from functools import partial
from operator import index
from typing import Any

import numpy as np

from einfold.errors import ArgumentError, OptionError, PathError
from einfold.planner.bind import Network
from einfold.planner.order import greedy
from einfold.planner.order.exact import cheapest_tree, splits
from einfold.planner.order.goal import Goal, Order, Report
from einfold.planner.order.graph import Graph, Tree, mask_of
from einfold.planner.order.paths import Path, tree_from_path
from einfold.planner.order.refine import refine
from einfold.planner.order.slicing import fit, slice_further
from einfold.planner.plan import Plan, SavedOrder, saved_order

# Effort is counted in splits weighed, not in seconds, so the same network gets the same tree.
_ALWAYS_EXACT = 10  # Operands. At most 30,000 splits, some 20 ms.
_MULTIPLY_ADDS_PER_SPLIT = 4_000  # So a search may take about ten times as long as one run.
_MOST_SPLITS = 2_000_000  # A second or two.
_LEAST_SPLITS_PER_OPERAND = 150  # About what a greedy tree costs anyway.
_MOST_FOR_OPT_EINSUM = 600  # Operands. Its greedy search is quadratic where labels are shared.
_WINDOW_WIDTHS = (4, 6, 8, 10)


def read_strategy(optimize: Any) -> Hashable:
    """`optimize` in a form that can key a cache: a name, False, a path, an order or a callable."""
    if optimize is None or isinstance(optimize, bool | np.bool_):
        return "auto" if optimize else False
    if isinstance(optimize, str) or (callable(optimize) and isinstance(optimize, Hashable)):
        return optimize
    if isinstance(optimize, SavedOrder):
        return optimize
    if callable(optimize):
        return partial(optimize)  # Hashed by identity.
    if isinstance(optimize, Plan | Mapping):
        return saved_order(optimize)
    if not isinstance(optimize, list | tuple):
        raise ArgumentError(
            "optimize must be a bool, a strategy's name, a path, a plan or an optimiser, "
            f"not {type(optimize).__name__}"
        )
    is_numpy_path = bool(optimize) and isinstance(optimize[0], str) and optimize[0] == "einsum_path"
    return _read_path(optimize[is_numpy_path:])


def _read_path(entries: Any) -> Path:
    try:
        return tuple(tuple(map(index, entry)) for entry in entries)
    except TypeError:
        raise PathError("a path must be a list of tuples of positions, such as [(0, 1)]") from None


def choose_order(
    network: Network, strategy: Any, goal: Goal, workers: int = 1, report: Report | None = None
) -> Order:
    """The order that a strategy from `read_strategy` gives, sliced to fit the goal."""
    count = len(network.operands)
    if isinstance(strategy, SavedOrder):
        strategy.require_fit(network)
        order = Order(tree_from_path(strategy.path, count))
    elif isinstance(strategy, tuple):
        order = Order(tree_from_path(strategy, count))
    elif strategy not in ("auto", False):
        order = Order(_ask_opt_einsum(network, strategy))
    elif strategy is False or count < 3 or network.is_empty:
        order = Order(tree_from_path([range(count)], count))
    else:
        graph = Graph(network, goal.minimize, goal.constants)
        return fit(graph, Order(_search(network, graph)), goal, reshape=True)
    return slice_further(network, order, goal)


def _search(network: Network, graph: Graph) -> Tree:
    count = len(graph.terms)

    def effort_for(tree: Tree) -> int:
        earned = graph.running_time(tree) // _MULTIPLY_ADDS_PER_SPLIT
        return min(earned + _LEAST_SPLITS_PER_OPERAND * count, _MOST_SPLITS)

    tree = greedy.greedy_tree(graph, greedy.memory_freed)
    if count <= _ALWAYS_EXACT or splits(count) <= effort_for(tree):
        constants = mask_of(graph.constants)
        return cheapest_tree(graph, graph.terms, graph.output, constants, graph.total(tree)) or tree

    trees = [tree, *(greedy.greedy_tree(graph, s) for s in (greedy.growth, greedy.result_size))]
    if count <= _MOST_FOR_OPT_EINSUM:  # So that switching from its default never costs.
        trees.append(_ask_opt_einsum(network, "greedy"))
    for width in _WINDOW_WIDTHS:
        trees.sort(key=graph.total)
        effort = effort_for(trees[0]) // len(_WINDOW_WIDTHS)
        if 4 * effort < splits(width) * count:
            break
        # Wider windows cost more, so fewer of the trees go on to them.
        trees = trees[: max(1, effort // (splits(width) * count))]
        trees = [refine(graph, tree, width, effort // len(trees)) for tree in trees]
    return min(trees, key=graph.total)


def _ask_opt_einsum(network: Network, strategy: Any) -> Tree:
    from opt_einsum import get_symbol, paths

    if isinstance(strategy, str):
        try:
            strategy = paths.get_path_fn(strategy)
        except KeyError:
            raise OptionError(
                f"optimize={strategy!r} is neither 'auto' nor a strategy of opt_einsum, "
                "such as 'greedy', 'dp' or 'optimal'"
            ) from None
    count = len(network.operands)
    if count < 3 or network.is_empty:
        return tree_from_path([range(count)], count)
    terms = [frozenset(map(get_symbol, operand.labels)) for operand in network.operands]
    # Sizes of 1 stay out: no term has them, and they stall opt_einsum's dynamic programming.
    sizes = {get_symbol(label): size for label, size in enumerate(network.sizes) if size != 1}
    path = strategy(terms, frozenset(map(get_symbol, network.kept)), sizes, None)
    return tree_from_path(_read_path(path), count)
