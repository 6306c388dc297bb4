"""A second look at an order that was searched under a memory limit.

The search bounds only the largest intermediate. If what is alive at once is still past the limit,
the labels that are then added to a fixed tree can cost far more than a search under a lower bound.
"""

from collections.abc import Callable
from math import inf, log2

from einfold.errors import OutOfMemoryError
from einfold.planner.bind import Network
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem, Tensor, dense_strides
from einfold.planner.order.goal import Order
from einfold.planner.order.slicing import largest_intermediate
from einfold.planner.pairing import pair_up
from einfold.planner.passes.slices.estimate import Estimator
from einfold.planner.passes.slices.fit import Limits, fit
from einfold.planner.passes.slices.split import Sliceable
from einfold.planner.passes.target import Target

RETRIES = 2
_TOLERATED = log2(1.2)  # More work than this from added labels is worth another search.
_HOPELESS = 80  # No machine gets through 2**80 multiply-adds, however they are improved.
_MOST_OPERANDS = 1000  # Past this, each lowering takes as long as the search did.


def reviewed(
    network: Network,
    order: Order,
    search: Callable[[int], Order],
    limits: Limits,
    target: Target,
) -> Order:
    """The cheapest order once it is fitted. `search` finds another under a bound in elements."""
    if len(network.operands) > _MOST_OPERANDS:
        return order
    best, least = order, inf
    for retries_left in range(RETRIES, -1, -1):
        source = _with_dense_operands(network, order)
        searched = dict.fromkeys(order.sliced, 1)
        cost = Estimator(source, target.is_gpu).multiply_adds
        if cost(searched) > _HOPELESS:
            break
        try:
            fitted = dict.fromkeys(fit(source, searched, limits, target).widths, 1)
        except OutOfMemoryError:
            break
        if cost(fitted) < least:
            best, least = order._replace(sliced=tuple(sorted(fitted))), cost(fitted)
        bound = largest_intermediate(network, order) // 2
        if least < cost(searched) + _TOLERATED or not (bound and retries_left):
            break
        order = search(bound)
    return best


def _with_dense_operands(network: Network, order: Order) -> Sliceable:
    sizes, dtype = network.sizes, working_dtype(network.dtype)
    tensors = tuple(
        Tensor(number, dense_strides(operand.labels, sizes), dtype)
        for number, operand in enumerate(network.operands)
    )
    steps, result = pair_up(network, order.tree), dense_strides(network.kept, sizes)
    problem = Problem(sizes, tensors, steps, dtype, result, "highest", network.semiring)
    return Sliceable(problem, dtype)
