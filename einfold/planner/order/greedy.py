"""Trees built step by step, always taking what looks best now. Sizes are in bits."""

from heapq import heappop, heappush
from math import exp2, inf

from einfold.planner.order.graph import Tree
from einfold.planner.order.log_graph import FLOAT_BITS, ROUNDING, LogGraph, log_sum
from einfold.planner.order.random_stream import RandomStream
from einfold.planner.order.remainder import Remainder

MEMORY_FREED, GROWTH, RESULT_SIZE = RULES = 0, 1, 2
"""Which pair goes first: the one that shrinks the network most, the one whose result is smallest
relative to its inputs, or the one with the smallest result."""

_Proposal = tuple[float, int, int, int, int]
"""A score, two tensors, and their slots."""


def greedy_tree(graph: LogGraph, rule: int, noise: float, random: RandomStream) -> Tree:
    """Contract neighbours by a rule. Up to `noise` is added to sizes, which breaks ties."""
    remainder = Remainder(graph)
    tensors = remainder.tensors
    proposals: list[_Proposal] = []
    for slot in range(len(tensors)):
        _propose(proposals, remainder, slot, rule, noise * random.uniform())
    while proposals:
        _, tensor, partner, slot, other = heappop(proposals)
        if tensors[slot] == tensor:
            if tensors[other] == partner:
                slot = remainder.contract(slot, other)
            _propose(proposals, remainder, slot, rule, noise * random.uniform())
    return remainder.finish()


def _propose(
    proposals: list[_Proposal], remainder: Remainder, slot: int, rule: int, noise: float
) -> None:
    sizes, tensors = remainder.sizes, remainder.tensors
    least, best = inf, slot
    for other in remainder.neighbours(slot):
        score = _score(rule, sizes[slot] + noise, sizes[other], remainder.products[other])
        if (score, tensors[other]) < (least, tensors[best]):
            least, best = score, other
    if best != slot:
        heappush(proposals, (least, tensors[slot], tensors[best], slot, best))


def _score(rule: int, left: float, right: float, result: float) -> float:
    if rule == MEMORY_FREED:
        scale = FLOAT_BITS / max(left, right, result, FLOAT_BITS)
        return exp2(result * scale) - exp2(left * scale) - exp2(right * scale)
    return result - log_sum(left, right) if rule == GROWTH else result


def elimination_tree(graph: LogGraph, random: RandomStream) -> Tree:
    """Sum the labels one by one, next the one whose holders have the smallest product. This suits
    graphical models, where many tensors share each label."""
    remainder, everyone = Remainder(graph), len(graph.terms)
    is_summed = [count > 1 for count in remainder.counts]
    for label in graph.output:
        is_summed[label] = False
    waiting: list[tuple[float, float, int]] = []
    for label in range(len(is_summed)):
        if is_summed[label]:
            size, noise = remainder.union_size(remainder.holders(label, everyone)), random.uniform()
            heappush(waiting, (size + noise / 2, size, label))
    while waiting:
        score, earlier, label = heappop(waiting)
        if remainder.counts[label] > 1:
            holders = remainder.holders(label, everyone)
            size = remainder.union_size(holders)
            if size > earlier + ROUNDING:
                heappush(waiting, (score + size - earlier, size, label))
            else:
                remainder.merge(holders)
    return remainder.finish()
