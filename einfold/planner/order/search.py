"""What `optimize=` means."""

from collections.abc import Hashable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from einfold.errors import ArgumentError
from einfold.lazy import loading
from einfold.options import Options, read_options
from einfold.planner.bind import Network
from einfold.planner.order.foreign import ask_opt_einsum, is_cotengra_tree, read_cotengra_tree
from einfold.planner.order.goal import Goal, Order, SearchReport
from einfold.planner.order.paths import read_path, tree_from_path
from einfold.planner.plan import Plan, SavedOrder, saved_order


def read_options_and_strategy(given: Mapping[str, Any]) -> Options:
    """Checked options, with `optimize` as `read_strategy` gives it. NumPy's
    `optimize=(name, n)` becomes that strategy with `max_size=n`."""
    checked = read_options(given)
    match checked.optimize:
        case [str(name), Real() as size]:
            limits = checked.max_size, read_options({"max_size": size}).max_size
            checked = checked._replace(optimize=name, max_size=min(filter(None, limits)))
    return checked._replace(optimize=read_strategy(checked.optimize))


def read_strategy(optimize: Any) -> Hashable:
    """`optimize` in a form that can key a cache: a name, False, a path, an order or a callable."""
    if optimize is None or isinstance(optimize, bool | np.bool_):
        return "auto" if optimize else False
    if is_cotengra_tree(optimize):
        return read_cotengra_tree(optimize)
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
            "optimize must be a bool, a strategy's name, a path, a plan, a tree or an optimiser, "
            f"not {type(optimize).__name__}"
        )
    is_numpy_path = bool(optimize) and isinstance(optimize[0], str) and optimize[0] == "einsum_path"
    return read_path(optimize[is_numpy_path:])


def choose_order(
    network: Network,
    strategy: Any,
    goal: Goal,
    workers: int = 1,
    report: SearchReport | None = None,
) -> Order:
    """The order that a strategy from `read_strategy` gives, sliced to fit the goal."""
    count = len(network.operands)
    if network.is_empty and not isinstance(strategy, SavedOrder):
        # Nothing will run, so a quick order will do. It must still suit whoever takes the path.
        filled = network._replace(sizes=tuple(size or 2 for size in network.sizes))
        if strategy in ("auto", "anneal"):
            with loading():
                from einfold.planner.order.auto import quick_tree

            return Order(quick_tree(filled, goal))
        return choose_order(filled, strategy, Goal())
    if isinstance(strategy, SavedOrder):
        strategy.require_fit(network)
        order = Order(tree_from_path(strategy.path, count))
    elif isinstance(strategy, tuple):
        order = Order(tree_from_path(strategy, count))
    elif strategy not in ("auto", "anneal", False):
        order = Order(ask_opt_einsum(network, strategy))
    elif strategy is False or count < 3:
        order = Order(tree_from_path([range(count)], count))
    else:
        # A script that multiplies two matrices should not wait for the searches to load.
        with loading():
            from einfold.planner.order.auto import searched_order

        return searched_order(network, strategy, goal, workers, report)
    if goal.max_size is None or network.is_empty:
        return order
    with loading():
        from einfold.planner.order.slicing import Fitter

    return Fitter(network, goal).slice(order)
