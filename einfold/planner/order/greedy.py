"""Trees built step by step, always taking what looks best now. Sizes here are logarithms."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush
from itertools import islice
from math import inf, log2
from random import Random

from einfold.planner.order.graph import Graph, Tree

Score = Callable[[float, float, float], float]
"""From the sizes of two tensors and of their result to a rank; the lowest goes first."""

# A label shared by thousands of tensors would make the candidates quadratic, so a tensor is
# paired through each label only with this many of its most recent holders.
_NEIGHBOURS_PER_LABEL = 12
_LARGEST_EXPONENT = 1000.0  # Within a float's range.
_ROUNDING = 1e-9
_NEGLIGIBLE_BITS = 7


def memory_freed(left: float, right: float, result: float) -> float:
    """Favour the pair that shrinks the network most."""
    scale = min(1.0, _LARGEST_EXPONENT / max(left, right, result, 1.0))
    return float(2 ** (result * scale) - 2 ** (left * scale) - 2 ** (right * scale))


def growth(left: float, right: float, result: float) -> float:
    """Favour the pair whose result is smallest relative to its inputs."""
    return result - _log_sum(left, right)


def result_size(left: float, right: float, result: float) -> float:
    """Favour the pair with the smallest result."""
    return result


SCORES = (memory_freed, growth, result_size)


def _log_sum(first: float, second: float) -> float:
    return max(first, second) + log2(1 + 2 ** -abs(first - second))


class Remainder:
    """What is left of a graph as pairs are contracted. A result takes over the slot of the input
    with more labels, so a step takes time only for the labels of the other."""

    def __init__(self, graph: Graph) -> None:
        self._output = graph.output
        self._weights = {n: log2(graph.sizes[n]) for term in graph.terms for n in term}
        self.labels = {slot: set(term) for slot, term in enumerate(graph.terms)}
        self.sizes = [self.size(term) for term in graph.terms]
        self.tensors = list(self.labels)
        """The tree's number for what each slot holds."""
        self.holders: defaultdict[int, dict[int, None]] = defaultdict(dict)  # Ordered sets.
        for slot, term in enumerate(graph.terms):
            for label in term:
                self.holders[label][slot] = None
        self.pairs: list[tuple[int, int]] = []
        self.work = 0.0
        """The multiply-adds so far."""

    def size(self, labels: Iterable[int]) -> float:
        """The size of a tensor with these labels."""
        return sum(map(self._weights.__getitem__, labels))

    def results(self, slot: int) -> dict[int, float]:
        """The size of a tensor's product with each of its neighbours."""
        sizes, own = self.sizes, self.sizes[slot]
        found: dict[int, float] = {}
        crowded = []
        for label in self.labels[slot]:
            holders, weight = self.holders[label], self._weights[label]
            if len(holders) > _NEIGHBOURS_PER_LABEL:
                crowded.append(label)
                continue
            if len(holders) == 2 and label not in self._output:
                weight *= 2
            for other in holders:
                found[other] = found.get(other, own + sizes[other]) - weight
        for label in crowded:
            for other in islice(reversed(self.holders[label]), _NEIGHBOURS_PER_LABEL):
                found.setdefault(other, own + sizes[other])
        found.pop(slot, None)
        if crowded:
            shared = set(crowded)
            for other in found:
                found[other] -= self.size(shared & self.labels[other])
        return found

    def contract(self, first: int, second: int) -> int:
        """Take one step, and return the slot of its result."""
        self.pairs.append((self.tensors[first], self.tensors[second]))
        if len(self.labels[first]) < len(self.labels[second]):
            first, second = second, first
        labels, step, summed = self.labels[first], self.sizes[first], 0.0
        for label in self.labels.pop(second):
            holders = self.holders[label]
            del holders[second]
            if label not in labels:
                labels.add(label)
                holders[first] = None
                step += self._weights[label]
            elif len(holders) == 1 and label not in self._output:
                labels.remove(label)
                holders.clear()
                summed += self._weights[label]
        self.sizes[first] = step - summed
        self.tensors[first] = len(self.tensors) + len(self.pairs) - 1
        self.work = _log_sum(self.work, step)
        return first

    def merge(self, slots: Iterable[int]) -> int:
        """Contract these tensors into one, the smallest first."""
        waiting = [(self.sizes[slot], slot) for slot in slots]
        heapify(waiting)
        while len(waiting) > 1:
            slot = self.contract(heappop(waiting)[1], heappop(waiting)[1])
            heappush(waiting, (self.sizes[slot], slot))
        return waiting[0][1]

    def finish(self) -> Tree:
        """Join the parts that are left."""
        self.merge(self.labels)
        return tuple(self.pairs)


def log_multiply_adds(graph: Graph, tree: Tree) -> float:
    """A tree's arithmetic, in about linear time however wide its tensors are."""
    remainder = Remainder(graph)
    slots = list(range(len(graph.terms)))
    for left, right in tree:
        slots.append(remainder.contract(slots[left], slots[right]))
    return remainder.work


def greedy_tree(graph: Graph, score: Score, random: Random | None = None) -> Tree:
    """Contract neighbours by `score`. With `random`, ties are broken by chance."""
    remainder = Remainder(graph)
    sizes, tensors = remainder.sizes, remainder.tensors
    best_pairs: list[tuple[float, int, int, int, int]] = []

    def propose(slot: int) -> None:
        if results := remainder.results(slot):
            own = sizes[slot] + (random.random() / 8 if random else 0)
            rank, tensor, other = min(
                (score(own, sizes[other], result), tensors[other], other)
                for other, result in results.items()
            )
            heappush(best_pairs, (rank, tensors[slot], tensor, slot, other))

    for slot in remainder.labels:
        propose(slot)
    while best_pairs:
        _, tensor, partner, slot, other = heappop(best_pairs)
        if tensors[slot] == tensor and slot in remainder.labels:
            is_current = tensors[other] == partner and other in remainder.labels
            propose(remainder.contract(slot, other) if is_current else slot)
    return remainder.finish()


def elimination_tree(graph: Graph, random: Random) -> Tree:
    """Sum the labels one by one, next the one whose holders have the smallest product. This suits
    graphical models, where many tensors share each label."""
    remainder = Remainder(graph)
    noise = {label: random.random() / 2 for label in remainder.holders}

    def rank(label: int) -> float:
        holders = remainder.holders[label]
        widest = max(holders, key=remainder.sizes.__getitem__)
        others = set().union(*[remainder.labels[slot] for slot in holders if slot != widest])
        beyond = others - remainder.labels[widest]
        return remainder.sizes[widest] + remainder.size(beyond) + noise[label]

    waiting = [(rank(label), label) for label in noise if label not in graph.output]
    heapify(waiting)
    while waiting:
        earlier, label = heappop(waiting)
        if not remainder.holders[label]:
            continue
        if (now := rank(label)) > earlier + _ROUNDING:
            heappush(waiting, (now, label))
        else:
            remainder.merge(remainder.holders[label])
    return remainder.finish()


def absorb(
    graph: Graph, log_cost: float, max_size: int | None = None
) -> tuple[Graph, Callable[[Tree], Tree]]:
    """Contract neighbours whose product is no larger than one of them, nor than `max_size`.
    Returns the core that is left, and a function from its trees to those of the whole graph.

    If those steps matter beside `log_cost`, so does their order, and the core is the whole graph.
    """
    remainder = Remainder(graph)
    sizes, most = remainder.sizes, log2(max_size) if max_size else inf
    waiting = deque(sorted(remainder.labels, key=sizes.__getitem__))
    while waiting:
        if (slot := waiting.popleft()) in remainder.labels:
            gains = (
                (result - min(max(sizes[slot], sizes[other]), most), other)
                for other, result in remainder.results(slot).items()
            )
            gain, other = min(gains, default=(inf, slot))
            if gain <= _ROUNDING:
                waiting.append(remainder.contract(slot, other))

    if remainder.work + _NEGLIGIBLE_BITS > log_cost or len(remainder.labels) < 4:
        return graph, tuple
    absorbed = tuple(remainder.pairs)
    tensors = [remainder.tensors[slot] for slot in remainder.labels]
    constant = graph.constant_along(absorbed)
    core = graph._replace(
        terms=[frozenset(labels) for labels in remainder.labels.values()],
        constants=frozenset(at for at, tensor in enumerate(tensors) if constant[tensor]),
    )
    numbers = [*tensors, *range(len(constant), 2 * len(graph.terms))]
    return core, lambda tree: absorbed + tuple((numbers[a], numbers[b]) for a, b in tree)
