"""Fusion: steps that share kept labels run piece by piece, so their intermediates stay in cache.

Only labels that every step of a cluster keeps are cut, so no arithmetic is repeated. What it costs
is reading again, for each piece, the inputs that lack those labels.
"""

from collections.abc import Iterator, Mapping
from math import log, prod
from typing import NamedTuple

from einfold.planner.cpu.machine import Machine
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem
from einfold.planner.pairing import Pairing

# Cycles of one core to move a byte that its own cache holds, and one that only main memory does.
_NEAR_BYTE, _FAR_BYTE = 0.02, 0.2
_FAR_CACHES = 32  # A tensor of this many caches' size is in main memory.
_REREAD_BYTE = 0.05  # An input that is read again is usually packed again too.
_STEP_OVERHEAD = 300  # Cycles, for each step of each piece.
_HANDOVER = 4000  # Cycles that the workers lose at the end of a step that is not fused.
_SHORTEST_RUN_BYTES = 1024  # Pieces of a fixed layout in shorter runs waste memory bandwidth.
_PIECE_SHARES = (1 / 16, 1 / 4, 1, 4)  # Of the cache: the sizes tried for the largest intermediate.
_MOST_STEPS = 256  # In a cluster, which bounds the search.
_SMALLEST_SHARE = 1 / 16  # Of the cache. Smaller intermediates are not worth a search.


class Cluster(NamedTuple):
    """Steps that run together. Only the last one's result outlives a piece."""

    pairings: tuple[Pairing, ...]
    cuts: Mapping[int, int]
    """How much of each cut label a piece covers: 1, except perhaps for the last."""


def clusters(problem: Problem, machine: Machine) -> list[Cluster]:
    """All the steps, in clusters, in an order in which they can run."""
    if len(problem.pairings) == 1:
        return [Cluster(problem.pairings, {})]
    search = _Search(problem, machine)
    found: list[Cluster] = []
    taken: set[int] = set()
    for pairing in reversed(problem.pairings):
        if pairing.result not in taken:
            found.append(search.best_ending_in(pairing))
            taken.update(member.result for member in found[-1].pairings)
    return found[::-1]


class _Search:
    def __init__(self, problem: Problem, machine: Machine) -> None:
        self._sizes, self._machine = problem.sizes, machine
        self._itemsize = working_dtype(problem.dtype).itemsize
        self._tile_width = 4 * machine.isa.lanes(working_dtype(problem.dtype))
        self._makers = {pairing.result: pairing for pairing in problem.pairings}
        self._fixed = {tensor.number: tensor.strides for tensor in problem.operands}
        if problem.result is not None:
            self._fixed[problem.pairings[-1].result] = problem.result
        self._labels = {number: frozenset(pairing.kept) for number, pairing in self._makers.items()}
        self._labels |= {number: frozenset(strides) for number, strides in self._fixed.items()}
        self._bytes = {
            number: prod([problem.sizes[label] for label in labels]) * self._itemsize
            for number, labels in self._labels.items()
        }
        self._byte_costs = {number: self._byte_cost(n) for number, n in self._bytes.items()}

    def best_ending_in(self, root: Pairing) -> Cluster:
        best, best_gain = Cluster((root,), {}), 0.0
        smallest = self._machine.cache_bytes * _SMALLEST_SHARE
        if any(self._bytes[n] > smallest for n in root.inputs if n in self._makers):
            for cluster in self._candidates(root):
                gain = self._gain(cluster)
                if gain > best_gain:
                    best, best_gain = cluster, gain
        return best._replace(pairings=tuple(sorted(best.pairings, key=lambda step: step.result)))

    def _candidates(self, root: Pairing) -> Iterator[Cluster]:
        """Cut one more label at a time, each time the one that promises most."""
        cuts: dict[int, int] = {}
        cache = self._machine.cache_bytes
        while True:
            options = [
                Cluster(self._members(root, {*cuts, label}), {**cuts, label: 1})
                for label in root.kept
                if label not in cuts
            ]
            options = [option for option in options if len(option.pairings) > 1]
            if not options:
                return
            cluster = max(options, key=self._promise)
            *_, label = cluster.cuts
            largest = max(self._bytes[step.result] for step in cluster.pairings[1:])
            thinnest = largest // self._pieces(cluster.cuts)
            for extent in {self._round(share * cache / thinnest) for share in _PIECE_SHARES}:
                if extent < self._sizes[label]:
                    yield cluster._replace(cuts={**cuts, label: extent})
            if thinnest <= cache * _PIECE_SHARES[0]:
                return
            cuts[label] = 1

    def _members(self, root: Pairing, cut: set[int]) -> tuple[Pairing, ...]:
        members = [root]
        for member in members:
            for number in member.inputs:
                if (
                    number in self._makers
                    and cut <= self._labels[number]
                    and len(members) < _MOST_STEPS
                ):
                    members.append(self._makers[number])
        return tuple(members)

    def _round(self, extent: float) -> int:
        """Whole tiles if it is that long, and otherwise a power of two."""
        whole = max(int(extent), 1)
        return whole // self._tile_width * self._tile_width or 1 << whole.bit_length() - 1

    def _promise(self, cluster: Cluster) -> float:
        """What the cluster would gain if further cuts were free, with its last label cut in few."""
        *_, label = cluster.cuts
        coarse = cluster._replace(cuts={**cluster.cuts, label: max(self._sizes[label] // 8, 1)})
        inside = (step.result for step in cluster.pairings[1:])
        saved = sum([2 * self._bytes[n] * (self._byte_costs[n] - _NEAR_BYTE / 2) for n in inside])
        return saved - self._loss(coarse)

    def _gain(self, cluster: Cluster) -> float:
        pieces, workers = self._pieces(cluster.cuts), self._machine.workers
        saved = 0.0
        for step in cluster.pairings[1:]:
            nbytes = self._bytes[step.result]
            traffic = 2 * nbytes * (self._byte_cost(nbytes) - self._byte_cost(nbytes // pieces))
            # Prefetching hides traffic behind arithmetic, where there is enough of that.
            saved += traffic * traffic / (traffic + self._work(step))
            saved += _HANDOVER * (nbytes > self._machine.cache_bytes * _SMALLEST_SHARE)
        # Workers take whole pieces, so some may stand idle at the end.
        work = sum(map(self._work, cluster.pairings))
        idle = (work + saved) * (-pieces % workers) / pieces
        return saved - idle - self._loss(cluster)

    def _loss(self, cluster: Cluster) -> float:
        cuts, made = cluster.cuts, {step.result for step in cluster.pairings}
        counts = {label: self._pieces({label: extent}) for label, extent in cuts.items()}
        pieces, cut = prod(counts.values()), frozenset(cuts)
        loss: float = pieces * len(made) * _STEP_OVERHEAD
        outside = [n for step in cluster.pairings for n in step.inputs if n not in made]
        for number in (*outside, cluster.pairings[0].result):
            nbytes, own = self._bytes[number], cut & self._labels[number]
            rereads = pieces // prod(map(counts.__getitem__, own))
            loss += nbytes * (rereads - 1) * (_REREAD_BYTE + self._byte_costs[number])
            if not own or number not in self._fixed:
                continue
            piece_bytes, strides = nbytes // pieces * rereads, self._fixed[number]
            runs = [abs(strides[n]) * cuts[n] * self._itemsize for n in own if strides[n]]
            run = min(runs, default=piece_bytes)
            if run < min(piece_bytes, _SHORTEST_RUN_BYTES):
                loss += nbytes * self._byte_costs[number] * _SHORTEST_RUN_BYTES / 4 / run
        return loss

    def _work(self, step: Pairing) -> float:
        return step.terms(self._sizes) * 2 / self._tile_width

    def _pieces(self, cuts: Mapping[int, int]) -> int:
        return prod([-(-self._sizes[label] // extent) for label, extent in cuts.items()])

    def _byte_cost(self, nbytes: int) -> float:
        """Rises with the logarithm of a tensor's size, from a quarter of the cache on."""
        near = self._machine.cache_bytes / 4
        distance = log(max(nbytes / near, 1)) / log(4 * _FAR_CACHES)
        return _NEAR_BYTE + (_FAR_BYTE - _NEAR_BYTE) * min(distance, 1)
