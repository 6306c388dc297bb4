"""Orders from opt_einsum's strategies and optimisers, and from cotengra's trees."""

import reprlib
from itertools import chain
from typing import Any

from einfold.errors import OptionError, PathError
from einfold.lazy import loading
from einfold.planner.bind import Network
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import read_path, tree_from_path
from einfold.planner.plan import SavedOrder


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


def is_cotengra_tree(value: Any) -> bool:
    return hasattr(value, "sliced_inds") and hasattr(value, "get_path")


def read_cotengra_tree(tree: Any) -> SavedOrder:
    """Its path and its slices, for the network that it has, whatever the labels are called."""
    numbers = {name: at for at, name in enumerate(dict.fromkeys(chain(*tree.inputs, tree.output)))}
    for name, info in tree.sliced_inds.items():
        if info.project is not None:
            raise PathError(f"the tree fixes {name!r} at one index; index the operands instead")
    if not tree.is_complete():
        raise PathError("the tree is not complete; call its autocomplete() first")
    return SavedOrder(
        read_path(tree.get_path()),
        tuple(
            (tuple(numbers[name] for name in term), tuple(int(tree.size_dict[n]) for n in term))
            for term in tree.inputs
        ),
        tuple(numbers[name] for name in tree.output),
        tuple((numbers[name], 1) for name in tree.sliced_inds),
    )
