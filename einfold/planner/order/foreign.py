"""Orders from opt_einsum's strategies, and from any optimiser that follows its protocol."""

import reprlib
from typing import Any

from einfold.errors import OptionError
from einfold.lazy import loading
from einfold.planner.bind import Network
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import read_path, tree_from_path


def ask_opt_einsum(network: Network, strategy: Any) -> Tree:
    """The tree from one of its optimisers, or from the name of one."""
    with loading():
        from opt_einsum import get_symbol, paths

    if isinstance(strategy, str):
        try:
            strategy = paths.get_path_fn(strategy)
        except KeyError:
            raise OptionError(
                f"optimize={reprlib.repr(strategy)} is neither 'auto', 'anneal' nor a strategy of "
                "opt_einsum, such as 'greedy', 'dp' or 'optimal'"
            ) from None
    count = len(network.operands)
    if count < 3:
        return tree_from_path([range(count)], count)
    terms = [frozenset(map(get_symbol, operand.labels)) for operand in network.operands]
    # Sizes of 1 stay out: no term has them, and they stall opt_einsum's dynamic programming.
    sizes = {get_symbol(label): size for label, size in enumerate(network.sizes) if size != 1}
    path = strategy(terms, frozenset(map(get_symbol, network.kept)), sizes, None)
    return tree_from_path(read_path(path), count)
