"""What is settled before the operands' strides are known: the network, its order, its backend."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

from einfold.api.placement import Device, choose_backend
from einfold.executor.backend import Array, Backend
from einfold.options import Options
from einfold.planner.bind import Network
from einfold.planner.lowering import Step, Tensor
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import Tree
from einfold.planner.order.search import choose_tree
from einfold.planner.pairing import Pairing, pair_up


class Blueprint(NamedTuple):
    """A contraction that is ordered and not yet lowered."""

    network: Network
    options: Options
    backend: Backend
    tree: Tree
    pairings: tuple[Pairing, ...]
    """The steps that every call runs."""
    variables: tuple[int, ...]
    """The positions in the equation of the operands that a call passes."""
    home: Device
    """Where the arrays were that it was drawn up for."""
    constants: tuple[tuple[Tensor, Array], ...] = ()
    """The other tensors that `pairings` read, ready for the backend."""
    folded: tuple[Step, ...] = ()
    """The steps on constants alone, which have run already."""

    @property
    def rearranges(self) -> bool:
        """Whether the result is just the elements of one operand, with no arithmetic."""
        return not self.tree and not self.pairings[0].summed and self.network.is_plain


def draw_up(
    network: Network, options: Options, device: Device, constants: Mapping[int, Array]
) -> Blueprint:
    """Order a network for operands on `device`. `options.optimize` is from `read_strategy`."""
    dtypes = {operand.dtype for operand in network.operands}
    backend = choose_backend(options.backend, device, network.dtype, *dtypes)
    if not network.is_plain:
        from einfold.executor.windows import WindowBackend

        backend = WindowBackend(backend)
    tree, pairings = _ordered(network, options.optimize, options.minimize, frozenset(constants))
    variables = tuple(at for at in range(len(network.operands)) if at not in constants)
    return Blueprint(network, options, backend, tree, pairings, variables, device)


@lru_cache(maxsize=128)
def _ordered(
    network: Network, strategy: Hashable, minimize: str, constants: frozenset[int]
) -> tuple[Tree, tuple[Pairing, ...]]:
    if not network.is_plain:
        from einfold.planner.windows.joining import Joiner
        from einfold.planner.windows.order import choose_windowed_order

        tree = choose_windowed_order(network, strategy, Goal(minimize, constants)).tree
        return tree, Joiner(network).pairings(tree)
    tree = choose_tree(network, strategy, minimize, constants)
    return tree, pair_up(network, tree)
