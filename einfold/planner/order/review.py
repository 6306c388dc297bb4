"""A second look at an order that was searched under a memory limit.

The search bounds only the largest intermediate. If what is alive at once is still past the limit,
the labels that are then added to a fixed tree can cost far more than a search under a lower bound.
"""

from collections.abc import Callable
from math import inf, log2

from einfold.errors import OutOfMemoryError
from einfold.planner.bind import Network
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.slicing import Fitter, with_dense_operands
from einfold.planner.passes.slices.estimate import Estimator
from einfold.planner.passes.slices.fit import fit
from einfold.planner.passes.slices.split import Limits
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
        source = with_dense_operands(network, order.tree)
        searched, estimator = dict.fromkeys(order.sliced, 1), Estimator(source)
        searched_cost = estimator.cost(estimator.of(searched))
        if searched_cost > _HOPELESS:
            break
        try:
            fitted = dict.fromkeys(fit(source, searched, limits, target).widths, 1)
        except OutOfMemoryError:
            break
        if (cost := estimator.cost(estimator.of(fitted))) < least:
            best, least = order._replace(sliced=tuple(sorted(fitted))), cost
        bound = Fitter(network, Goal()).largest(order) // 2
        if least < searched_cost + _TOLERATED or not (bound and retries_left):
            break
        order = search(bound)
    return best
