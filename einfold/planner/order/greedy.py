"""Greedy trees: always contract the pair of neighbours that looks best now."""

from collections import defaultdict
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import islice

from einfold.planner.order.graph import Graph, Tree, bits

Score = Callable[[int, int, int], int]
"""From the sizes of two tensors and of their result to a rank; the lowest goes first."""

# A label shared by thousands of tensors would make the candidates quadratic, so a tensor is
# paired through each label only with this many of its most recent holders.
_NEIGHBOURS_PER_LABEL = 12


def memory_freed(left: int, right: int, result: int) -> int:
    """Favour the pair that shrinks the network most."""
    return result - left - right


def growth(left: int, right: int, result: int) -> int:
    """Favour the pair whose result is smallest relative to its inputs."""
    return (result << 16) // (left + right + 1)


def result_size(left: int, right: int, result: int) -> int:
    """Favour the pair with the smallest result."""
    return result


def greedy_tree(graph: Graph, score: Score) -> Tree:
    """Contract neighbours by `score`, then join what is left, smallest first."""
    count, size = len(graph.terms), graph.size
    alive: dict[int, int] = {}
    holders: defaultdict[int, dict[int, None]] = defaultdict(dict)  # Ordered sets of tensors.
    candidates: list[tuple[int, int, int]] = []
    pairs: list[tuple[int, int]] = []

    def result_of(left: int, right: int) -> int:
        labels = alive[left] | alive[right]
        for label in bits(alive[left] & alive[right] & ~graph.output):
            if len(holders[label]) == 2:
                labels ^= 1 << label
        return labels

    def enter(tensor: int, labels: int) -> None:
        alive[tensor] = labels
        for label in bits(labels):
            holders[label][tensor] = None

    def propose(tensor: int) -> None:
        neighbours: set[int] = set()
        for label in bits(alive[tensor]):
            neighbours.update(islice(reversed(holders[label]), _NEIGHBOURS_PER_LABEL))
        for other in neighbours - {tensor}:
            rank = score(size(alive[tensor]), size(alive[other]), size(result_of(tensor, other)))
            heappush(candidates, (rank, min(tensor, other), max(tensor, other)))

    def contract(left: int, right: int) -> int:
        labels = result_of(left, right)
        for tensor in (left, right):
            for label in bits(alive.pop(tensor)):
                del holders[label][tensor]
        pairs.append((left, right))
        enter(count + len(pairs) - 1, labels)
        return count + len(pairs) - 1

    for tensor, labels in enumerate(graph.terms):
        enter(tensor, labels)
    for tensor in range(count):
        propose(tensor)
    while candidates:
        _, left, right = heappop(candidates)
        if left in alive and right in alive:
            propose(contract(left, right))

    parts = [(size(labels), tensor) for tensor, labels in alive.items()]
    heapify(parts)
    while len(parts) > 1:
        joined = contract(heappop(parts)[1], heappop(parts)[1])
        heappush(parts, (size(alive[joined]), joined))
    return tuple(pairs)
