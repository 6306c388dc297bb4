"""What is settled before the operands' strides are known: the network, its order, its backend."""

from collections.abc import Hashable, Mapping
from math import log2
from typing import Any, NamedTuple

from einfold.cache import MIB, cached
from einfold.executor.backend import Array, ArrayForm, Backend
from einfold.executor.backends import choose_backend
from einfold.executor.devices import Device
from einfold.executor.host import worker_count
from einfold.executor.schedules import target_of
from einfold.lazy import loading
from einfold.options import Options
from einfold.planner.bind import Labels, Network
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Step, Tensor
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import as_saved, path_from_tree
from einfold.planner.order.search import choose_order
from einfold.planner.pairing import Pairing, pair_up
from einfold.planner.passes.slices.split import Limits
from einfold.planner.passes.target import Target
from einfold.planner.plan import SavedOrder
from einfold.progress import reporting

_ALIVE = 3  # Intermediates at once: a step's two inputs and its result.
# Lower limits share one tree, so that the least limit, which depends on the tree, is one number.
_LEAST_SEARCHED_BYTES = 2**14
_MOST_REVIEWED = 1000  # Operands. Past this, each lowering takes as long as the search did.
_PAIR_BYTES = 128
_SEARCH_TICKS = 100
_STEP_BYTES, _LABEL_BYTES = 1024, 128  # With the strides that lowering gives them.


class Ordered(NamedTuple):
    """A network with its order and its backend, not yet lowered."""

    network: Network
    options: Options
    backend: Backend
    tree: Tree
    pairings: tuple[Pairing, ...]
    """The steps that every call runs."""
    variables: tuple[int, ...]
    """The positions in the equation of the operands that a call passes."""
    home: Device
    """Where the arrays were that it was ordered for."""
    constants: tuple[tuple[Tensor, Array], ...] = ()
    """The other tensors that `pairings` read, ready for the backend."""
    folded: tuple[Step, ...] = ()
    """The steps on constants alone, which have run already."""
    originals: Mapping[int, Array] = {}
    """By position, the constants as they were given, for whatever cannot use the folded steps."""
    constant_forms: tuple[ArrayForm, ...] = ()
    """The forms that the constants had before they were copied."""
    result_order: str = "any"
    """What `planner.layout` gives for a call. An executable fills in this and the next two."""
    is_scaled: bool = False
    uses_disk: bool = False
    is_rescaled: bool = False
    """Whether it is for `scaled_einsum`."""
    sliced: Labels = ()
    """What the search would slice, or a saved plan did."""
    max_size: int | None = None
    """The most elements that the limits and the device allow in an intermediate."""
    fits_device: bool = True
    """Whether it is also sliced if the device lacks the room."""

    @property
    def remote_backend(self) -> str:
        """The name of the backend that a cluster's workers use."""
        if self.backend.name == "numpy" or self.options.backend == "cpu":
            return self.backend.name
        return "cuda" if self.options.backend == "cuda" or self.home is not None else "cpu"

    @property
    def nbytes(self) -> int:
        """About how much host memory it holds, beside its constants."""
        return _bytes(self.network, self.pairings)

    @property
    def rearranges(self) -> bool:
        """Whether the result is just the elements of one operand, with no arithmetic."""
        changes = (
            self.is_scaled or self.is_rescaled or self.network.conjugated or self.pairings[0].summed
        )
        return not (self.tree or changes or self.uses_disk) and self.network.is_plain


def order_network(
    network: Network,
    options: Options,
    device: Device,
    constants: frozenset[int] = frozenset(),
    fits_device: bool = True,
    found: Order | None = None,
    is_paired: bool = True,
) -> Ordered:
    """Order a network for operands on `device`. `options.optimize` is from `read_strategy`.
    `found` is what an earlier search gave for the same arguments. Unless it `is_paired`, it
    comes without `pairings`, which `paired` adds."""
    dtypes = {operand.dtype for operand in network.operands}
    # A cluster's workers lower for their own devices, and this machine need not have a GPU.
    name = options.backend if options.executor is None or options.backend == "numpy" else "cpu"
    backend = choose_backend(name, device, network.dtype, *dtypes)
    nbytes = options.memory_limit
    if fits_device and _could_outgrow(network, backend.capacity):
        nbytes = min(nbytes or backend.capacity, backend.capacity)
    max_size = _size_bound(network, options, nbytes)
    is_saved = isinstance(options.optimize, SavedOrder)
    goal = Goal(
        minimize=options.minimize,
        constants=constants,
        # A saved plan gets more slices only if lowering shows that it needs them.
        max_size=None if is_saved else max_size,
        time_limit=options.time_limit,
        seed=options.seed,
    )
    if found is not None:
        order = _searched(network, path_from_tree(found.tree), Goal(constants=constants))
        order = order._replace(sliced=found.sliced)
    elif _has_rivals(network, options):
        limits = Limits(options.memory_limit, options.max_size, options.time_limit)
        target = target_of(backend)
        if _shows_search(options):
            order = _review(network, options, goal, limits, target)
        else:
            order = _reviewed(network, Options(options.optimize), goal, limits, target)
    else:
        order = find_order(network, options, goal)
    if is_saved:
        order = order._replace(sliced=tuple(label for label, _ in options.optimize.slices))
    variables = tuple(at for at in range(len(network.operands)) if at not in constants)
    ordered = Ordered(
        network,
        options,
        backend,
        order.tree,
        (),
        variables,
        device,
        sliced=order.sliced,
        max_size=max_size,
        fits_device=fits_device,
    )
    return paired(ordered) if is_paired else ordered


def paired(ordered: Ordered) -> Ordered:
    """With the steps of its tree."""
    network, pairings = steps_of(ordered.network, ordered.tree)
    return ordered._replace(network=network, pairings=pairings)


@cached(16 * MIB, lambda found, *_: _bytes(*found))
def steps_of(network: Network, tree: Tree) -> tuple[Network, tuple[Pairing, ...]]:
    """The network with any further labels that its windows need, and the steps of the tree."""
    if network.is_plain:
        return network, pair_up(network, tree)
    with loading():
        from einfold.planner.passes.windows.pairing import Pairer

    pairer = Pairer(network)
    pairings = pairer.pairings(tree)
    return pairer.network, pairings


def _has_rivals(network: Network, options: Options) -> bool:
    """Whether the order is einfold's to choose, and a memory limit could make another better."""
    limit, count = options.memory_limit or 0, len(network.operands)
    return (
        options.optimize in ("auto", "anneal")
        and options.minimize != "size"
        and network.commutes
        and network.is_plain
        and not network.is_empty
        and 2 < count <= _MOST_REVIEWED
        and limit >= _LEAST_SEARCHED_BYTES
        and _could_outgrow(network, limit)
    )


def _could_outgrow(network: Network, nbytes: int) -> bool:
    """Whether some order has intermediates that take this much."""
    elements = sum(log2(size or 1) for size in network.sizes)
    return elements > log2(nbytes / _ALIVE / working_dtype(network.dtype).itemsize)


def _size_bound(network: Network, options: Options, nbytes: int | None) -> int | None:
    """The most elements that the search should allow in an intermediate."""
    if nbytes is None:
        return options.max_size
    bound = max(nbytes, _LEAST_SEARCHED_BYTES) // _ALIVE // working_dtype(network.dtype).itemsize
    return min(bound, options.max_size or bound)


def find_order(network: Network, options: Options, goal: Goal) -> Order:
    """The order that `options.optimize` gives."""
    if not _shows_search(options):
        return _searched(network, options.optimize, goal)
    with reporting(options.progress, "Search", _SEARCH_TICKS) as report:
        found = _search(
            network, "anneal", goal, lambda share, _: report(int(share * _SEARCH_TICKS))
        )
        report(_SEARCH_TICKS)
    return found


def _shows_search(options: Options) -> bool:
    """A search that reports its progress is not cached."""
    return options.progress is not False and options.optimize == "anneal"


def _bytes(network: Network, pairings: tuple[Pairing, ...]) -> int:
    labels = sum(len(step.kept) + len(step.summed) for step in pairings)
    return network.nbytes + _STEP_BYTES * len(pairings) + _LABEL_BYTES * labels


_cached_order = cached(
    16 * MIB, lambda order, network, *_: network.nbytes + _PAIR_BYTES * len(order.tree)
)


def _search(network: Network, strategy: Hashable, goal: Goal, report: Any = None) -> Order:
    if network.is_plain:
        order = choose_order(network, strategy, goal, worker_count(), report)
    else:
        with loading():
            from einfold.planner.order.windowed import choose_windowed_order

        order = choose_windowed_order(network, strategy, goal)
    order = order._replace(tree=as_saved(order.tree))
    if not network.commutes:
        if (tree := _as_written(order.tree)) is None:
            return _search(network, False, goal)
        order = order._replace(tree=tree)
    return order


_searched = _cached_order(_search)


def _review(
    network: Network, options: Options, goal: Goal, limits: Limits, target: Target
) -> Order:
    with loading():
        from einfold.planner.order.review import reviewed

    def search(own: Goal) -> Order:
        is_first = own.max_size == goal.max_size
        return find_order(network, options if is_first else Options(options.optimize), own)

    return reviewed(network, search, goal, limits, target)


_reviewed = _cached_order(_review)


def _as_written(tree: Tree) -> Tree | None:
    """The tree with the earlier operands on the left of each step, so that factors keep their
    written order. None if a step joins operands that are not neighbours in the equation."""
    spans = [(at, at + 1) for at in range(len(tree) + 1)]
    pairs = []
    for pair in tree:
        left, right = sorted(pair, key=spans.__getitem__)
        if spans[left][1] != spans[right][0]:
            return None
        spans.append((spans[left][0], spans[right][1]))
        pairs.append((left, right))
    return tuple(pairs)
