"""Fusion: steps that share kept labels run piece by piece, so their intermediates stay in cache.

Only labels that every step of a cluster keeps are cut, so no arithmetic is repeated. What it costs
is reading again, for each piece, the inputs that lack those labels.
"""

from collections.abc import Sequence
from math import log, prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, size_of
from einfold.planner.cpu.problem import CpuProblem
from einfold.planner.lowering import Strides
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


class Cut(NamedTuple):
    label: int
    extent: int
    """How much of the label a piece covers."""


class Cluster(NamedTuple):
    """Steps that run together. Only the last one's result outlives a piece."""

    pairings: Sequence[Pairing]
    cuts: Sequence[Cut]
    """All but the last have extent 1."""

    def with_last_extent(self, extent: int) -> "Cluster":
        return self._replace(cuts=[*self.cuts[:-1], Cut(self.cuts[-1].label, extent)])


def clusters(problem: CpuProblem) -> list[Cluster]:
    """All the steps, in clusters, in an order in which they can run."""
    machine, steps = problem.machine, problem.pairings
    if len(steps) == 1:
        return [Cluster(steps, ())]
    smallest = machine.cache_bytes * _SMALLEST_SHARE / machine.itemsize
    large = {step.result: 1 for step in steps[:-1] if size_of(step.kept, problem.sizes) > smallest}
    if not large:
        return [Cluster((step,), ()) for step in steps]
    search = _Search(problem)
    found: list[Cluster] = []
    taken: dict[int, bool] = {}
    for root in reversed(steps):
        if root.result not in taken:
            is_worth_it = any(number in large for number in root.inputs)
            found.append(search.best_ending_in(root) if is_worth_it else Cluster((root,), ()))
            for member in found[-1].pairings:
                taken[member.result] = True
    return list(reversed(found))


class _Tensor(NamedTuple):
    labels: Sequence[int]
    nbytes: int
    byte_cost: float
    strides: Strides | None
    """None if the layout is lowering's to choose."""


class _Search:
    """Its clusters have their last step first."""

    def __init__(self, problem: CpuProblem) -> None:
        self._sizes, self._machine = problem.sizes, problem.machine
        self._tile_width = 4 * problem.machine.lanes
        self._makers = {step.result: step for step in problem.pairings}
        self._tensors: dict[int, _Tensor] = {}
        for operand in problem.operands:
            self._add(operand.number, list(operand.strides), operand.strides)
        for step in problem.pairings:
            self._add(step.result, step.kept, None)
        if problem.result is not None:
            self._add(problem.pairings[-1].result, list(problem.result), problem.result)

    def best_ending_in(self, root: Pairing) -> Cluster:
        best, best_gain = Cluster((root,), ()), 0.0
        for cluster in self._candidates(root):
            gain = self._gain(cluster)
            if gain > best_gain:
                best, best_gain = cluster, gain
        return best._replace(pairings=sorted(best.pairings, key=lambda step: step.result))

    def _add(self, number: int, labels: Sequence[int], strides: Strides | None) -> None:
        nbytes = size_of(labels, self._sizes) * self._machine.itemsize
        self._tensors[number] = _Tensor(labels, nbytes, self._byte_cost(nbytes), strides)

    def _candidates(self, root: Pairing) -> list[Cluster]:
        """Cut one more label at a time, each time the one that promises most."""
        found: list[Cluster] = []
        cuts: Sequence[Cut] = []
        cache = self._machine.cache_bytes
        while True:
            more = [[*cuts, Cut(label, 1)] for label in root.kept if Cut(label, 1) not in cuts]
            options = [Cluster(self._members(root, each), each) for each in more]
            options = [option for option in options if len(option.pairings) > 1]
            if not options:
                return found
            cluster = max(options, key=self._promise)
            cuts = cluster.cuts
            largest = max(self._tensors[step.result].nbytes for step in cluster.pairings[1:])
            thinnest, tried = largest // self._pieces(cuts), 0
            for share in _PIECE_SHARES:
                extent = self._round(share * cache / thinnest)
                if tried < extent < self._sizes[cuts[-1].label]:
                    found.append(cluster.with_last_extent(extent))
                    tried = extent
            if thinnest <= cache * _PIECE_SHARES[0]:
                return found

    def _members(self, root: Pairing, cuts: Sequence[Cut]) -> list[Pairing]:
        members = [root]
        for member in members:
            for number in member.inputs:
                labels, has_room = self._tensors[number].labels, len(members) < _MOST_STEPS
                if has_room and number in self._makers and all(n in labels for n, _ in cuts):
                    members.append(self._makers[number])
        return members

    def _round(self, extent: float) -> int:
        """Whole tiles if it is that long, and otherwise a power of two."""
        whole = max(int(extent), 1)
        return whole // self._tile_width * self._tile_width or 1 << whole.bit_length() - 1

    def _promise(self, cluster: Cluster) -> float:
        """What the cluster would gain if further cuts were free, with its last label cut in few."""
        saved = 0.0
        for step in cluster.pairings[1:]:
            made = self._tensors[step.result]
            saved += 2 * made.nbytes * (made.byte_cost - _NEAR_BYTE / 2)
        coarse = max(self._sizes[cluster.cuts[-1].label] // 8, 1)
        return saved - self._loss(cluster.with_last_extent(coarse))

    def _gain(self, cluster: Cluster) -> float:
        pieces, workers = self._pieces(cluster.cuts), self._machine.workers
        saved, work = 0.0, self._work(cluster.pairings[0])
        for step in cluster.pairings[1:]:
            _, nbytes, byte_cost, _ = self._tensors[step.result]
            traffic = 2 * nbytes * (byte_cost - self._byte_cost(nbytes // pieces))
            # Prefetching hides traffic behind arithmetic, where there is enough of that.
            saved += traffic * traffic / (traffic + self._work(step))
            saved += _HANDOVER * (nbytes > self._machine.cache_bytes * _SMALLEST_SHARE)
            work += self._work(step)
        # Workers take whole pieces, so some may stand idle at the end.
        idle = (work + saved) * (-pieces % workers) / pieces
        return saved - idle - self._loss(cluster)

    def _loss(self, cluster: Cluster) -> float:
        made = {step.result: True for step in cluster.pairings}
        pieces = self._pieces(cluster.cuts)
        loss = float(pieces) * len(made) * _STEP_OVERHEAD
        outside = [n for step in cluster.pairings for n in step.inputs if n not in made]
        for number in (*outside, cluster.pairings[0].result):
            labels, nbytes, byte_cost, strides = self._tensors[number]
            own = [cut for cut in cluster.cuts if cut.label in labels]
            rereads = pieces // self._pieces(own)
            loss += float(nbytes) * (rereads - 1) * (_REREAD_BYTE + byte_cost)
            if strides is None:
                continue
            runs = [abs(strides[n]) * extent * self._machine.itemsize for n, extent in own]
            runs = [run for run in runs if run]
            if runs and min(runs) < min(nbytes // pieces * rereads, _SHORTEST_RUN_BYTES):
                loss += nbytes * byte_cost * _SHORTEST_RUN_BYTES / 4 / min(runs)
        return loss

    def _work(self, step: Pairing) -> float:
        return float(step.terms(self._sizes)) * 2 / self._tile_width

    def _pieces(self, cuts: Sequence[Cut]) -> int:
        return prod(divide_up(self._sizes[label], extent) for label, extent in cuts)

    def _byte_cost(self, nbytes: int) -> float:
        """Rises with the logarithm of a tensor's size, from a quarter of the cache on."""
        near = self._machine.cache_bytes / 4
        if nbytes <= near:
            return _NEAR_BYTE
        distance = log(nbytes / near) / log(4 * _FAR_CACHES)
        return _NEAR_BYTE + (_FAR_BYTE - _NEAR_BYTE) * min(distance, 1)
