"""A graph's core: what is left once the steps that cannot matter have been taken."""

from math import inf

from einfold.planner.order.graph import Tree
from einfold.planner.order.log_graph import ROUNDING, LogGraph, size_of
from einfold.planner.order.remainder import GONE, Remainder

_NEGLIGIBLE_BITS = 7
_LEAST_CORE = 4  # Tensors.


def absorbing_steps(graph: LogGraph, work: float, max_bits: float) -> Tree:
    """Contract neighbours whose product is no larger than one of them, nor than `max_bits`.

    If those steps matter beside `work`, the multiply-adds of any fair tree in bits, then so does
    their order, and none is taken.
    """
    remainder = Remainder(graph)
    sizes = remainder.sizes
    waiting = sorted(range(len(sizes)), key=lambda slot: sizes[slot])
    for slot in waiting:  # Each result joins the end of the queue.
        if remainder.tensors[slot] == GONE:
            continue
        least, best = inf, slot
        for other in remainder.neighbours(slot):
            growth = remainder.products[other] - min(max(sizes[slot], sizes[other]), max_bits)
            if (growth, other) < (least, best):
                least, best = growth, other
        if least <= ROUNDING:
            waiting.append(remainder.contract(slot, best))
    if remainder.work + _NEGLIGIBLE_BITS > work or len(remainder.slots()) < _LEAST_CORE:
        return ()
    return tuple(remainder.pairs)


def tensors_after(steps: Tree, count: int) -> list[int]:
    """The tensors that the first steps of a tree over `count` terms leave: the core's terms."""
    is_left = [True] * (count + len(steps))
    for left, right in steps:
        is_left[left] = is_left[right] = False
    return [tensor for tensor in range(len(is_left)) if is_left[tensor]]


def core_after(steps: Tree, graph: LogGraph) -> LogGraph:
    remainder = Remainder(graph)
    remainder.follow(steps)
    slots = sorted(remainder.slots(), key=lambda slot: remainder.tensors[slot])
    return graph._replace(
        terms=[remainder.labels[slot] for slot in slots],
        kinds=[remainder.kinds[slot] for slot in slots],
    )


def core_tree_of(steps: Tree, graph: LogGraph, tree: Tree) -> Tree:
    """A tree over the core, in which each tensor takes the place of the largest term in it."""
    count, sizes = len(graph.terms), [size_of(term, graph.bits) for term in graph.terms]
    largest = list(range(count))
    for pair in steps:
        largest.append(max([largest[tensor] for tensor in pair], key=lambda term: sizes[term]))
    numbers, left_over = [GONE] * count, tensors_after(steps, count)
    for number, tensor in enumerate(left_over):
        numbers[largest[tensor]] = number
    pairs: list[tuple[int, int]] = []
    for left, right in tree:
        if numbers[left] == GONE or numbers[right] == GONE:
            numbers.append(max(numbers[left], numbers[right]))
        else:
            pairs.append((numbers[left], numbers[right]))
            numbers.append(len(left_over) + len(pairs) - 1)
    return tuple(pairs)


def whole_tree(steps: Tree, core_tree: Tree) -> Tree:
    """The first steps, and then a tree over the core that they leave."""
    count = len(steps) + len(core_tree) + 1
    numbers = tensors_after(steps, count) + list(range(count + len(steps), 2 * count))
    return steps + tuple([(numbers[left], numbers[right]) for left, right in core_tree])
