"""A CPU's groups: how to cut one into pieces, by an estimate of its time in cycles."""

from collections.abc import Collection, Iterator, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.cpu.machine import CACHE_LINE, CYCLES_WORTH_WAKING
from einfold.planner.graphs.operations import STORED_SHARE, Access, Choice, Cut, Group, Operation

MOST_CUTS = 3
_FIRST_CACHE_BYTES = 2**15
_SHARED_CACHES = 8  # A core's share of the last cache is about this many times its own.
# What moving a byte costs in the first cache, the core's own, the shared one, and main memory.
_CYCLES_PER_BYTE = (1 / 64, 1 / 24, 1 / 12, 1 / 4)
_PACKING_CYCLES = 1 / 12  # For a byte of a factor, which each piece of a contraction packs anew.
_TERM_BYTES_PER_CYCLE = 64
_ELEMENT_BYTES_PER_CYCLE = 16  # Between an addition and an exponential.
_LAUNCH_CYCLES, _CONTRACTION_CYCLES, _SHARING_CYCLES = 400, 600, 4000
_LINES_LOST = 8  # At the start of each run of elements, until the processor fetches ahead.
_TASKS_PER_WORKER = 8  # So that one who is held up leaves its last ones to the others.
_WHOLE_TILES = (48, 16, 8, 4)  # An extent is a multiple of the first of these that it reaches.


class CachePolicy(NamedTuple):
    cache_bytes: int
    """The largest cache that a core has to itself."""
    workers: int
    most_bytes: int | None = None
    alignment: int = CACHE_LINE
    adds_in_memory: bool = True

    @property
    def least_bytes(self) -> int:
        """What is smaller stays in the first cache anyway."""
        return min(_FIRST_CACHE_BYTES, (self.most_bytes or 2**63) // STORED_SHARE)

    def choose(
        self, operations: tuple[Operation, ...], axes: Sequence[Labels], private: Collection[int]
    ) -> Choice:
        whole, most = Group(operations), self.most_bytes
        if len(operations) == 1 and operations[0].is_contraction:
            return _estimate(whole, (), self)  # It has blocks and workers of its own.
        cuts = [*[()] * (len(operations) == 1), *dict.fromkeys(_candidates(whole, axes, self))]
        choices = [_estimate(whole._replace(cuts=each), private, self) for each in cuts]
        return min(choices, key=lambda x: (max(x.nbytes, most // 4) if most else 0, x.cycles))


def _candidates(
    whole: Group, axes: Sequence[Labels], policy: CachePolicy
) -> Iterator[tuple[Cut, ...]]:
    """Pieces for each level of cache, cut first along each axis in turn and then outermost."""
    operations = whole.operations
    nbytes, at, largest = max(
        (access.nbytes(operation.sizes), at, access.strides)
        for at, operation in enumerate(operations)
        for access in operation.accesses
    )
    ordered = sorted(axes, key=lambda labels: -abs(largest[labels[at]]))
    # A piece has about three arrays of the largest size in use at a time.
    wanted = [_FIRST_CACHE_BYTES // 4, *(policy.cache_bytes * n // 16 for n in (1, 4, 32))]
    if policy.most_bytes:
        wanted += [max(policy.most_bytes // policy.workers // n, 1) for n in (16, 128)]
    counts = {max(divide_up(nbytes, each), 2 * policy.workers) for each in wanted}
    for first in ordered[:MOST_CUTS]:
        order = [first, *(labels for labels in ordered if labels is not first)][:MOST_CUTS]
        for count in sorted(counts):
            cuts = []
            for labels in order:
                size = operations[0].sizes[labels[0]]
                extent = max(size // count, 1)
                extent -= next((extent % n for n in _WHOLE_TILES if extent >= n), 0)
                cuts.append(Cut(labels, size, extent))
                if (count := count // size) < 2:
                    break
            yield tuple(cuts)


def _estimate(group: Group, private: Collection[int], policy: CachePolicy) -> Choice:
    operations, pieces = group.operations, prod([cut.count for cut in group.cuts])
    sizes = list(map(group.piece_sizes, range(len(operations))))
    held, private_bytes = _most_held(operations, sizes, private)
    recent, seen = _cycles_per_byte(held, policy), set()
    cycles, partial_bytes = 0.0, 0
    for at, (operation, own) in enumerate(zip(operations, sizes)):
        cycles += _arithmetic(operation, own)
        for access in operation.accesses:
            nbytes, whole = access.nbytes(own), access.nbytes(operation.sizes)
            if access.buffer in private or access.buffer in seen:
                cycles += nbytes * recent
            else:
                cycles += nbytes * _cycles_per_byte(whole, policy) * _waste(access, own)
            if operation.is_contraction:
                cycles += nbytes * _PACKING_CYCLES
            seen.add(access.buffer)
        if group.sums_along_cuts(at):
            partial_bytes += operation.result.nbytes(operation.sizes)
    cycles *= prod([cut.size / cut.extent for cut in group.cuts])
    may_share = pieces if group.cuts else policy.workers * all(x.is_contraction for x in operations)
    workers = max(int(min(policy.workers, may_share, 1 + cycles / CYCLES_WORTH_WAKING)), 1)
    is_cheap = partial_bytes * _TASKS_PER_WORKER < policy.cache_bytes and not policy.most_bytes
    tasks = min(pieces, workers * (_TASKS_PER_WORKER if is_cheap or not partial_bytes else 1))
    if group.cuts:  # The workers wait for the one with the most pieces.
        cycles *= divide_up(pieces, workers) * workers / pieces
    cycles += 3 * tasks * partial_bytes * _cycles_per_byte(tasks * partial_bytes, policy)
    return Choice(
        group._replace(workers=workers, tasks=tasks),
        cycles / workers + _SHARING_CYCLES * (workers > 1),
        workers * private_bytes + tasks * partial_bytes,
    )


def _most_held(
    operations: Sequence[Operation], sizes: Sequence[Sequence[int]], private: Collection[int]
) -> tuple[int, int]:
    """The most bytes that a piece has in use at once: in all, and in private buffers."""
    ends = {access.buffer: at for at, each in enumerate(operations) for access in each.accesses}
    held: dict[int, int] = {}
    most = most_private = 0
    for at, (operation, own) in enumerate(zip(operations, sizes)):
        held |= {access.buffer: access.nbytes(own) for access in operation.accesses}
        most = max(most, sum(held.values()))
        most_private = max(most_private, sum([n for key, n in held.items() if key in private]))
        held = {key: n for key, n in held.items() if ends[key] > at}
    return most, most_private


def _arithmetic(operation: Operation, sizes: Sequence[int]) -> float:
    itemsize = operation.result.dtype.itemsize
    if not operation.is_contraction:
        return _LAUNCH_CYCLES + prod(sizes) * itemsize / _ELEMENT_BYTES_PER_CYCLE
    terms = sum([step.terms(sizes) for step in operation.function.pairings])
    return _CONTRACTION_CYCLES + terms * itemsize / _TERM_BYTES_PER_CYCLE


def _cycles_per_byte(nbytes: int, policy: CachePolicy) -> float:
    own = policy.cache_bytes
    level = (nbytes > _FIRST_CACHE_BYTES) + (nbytes > own) + (nbytes > _SHARED_CACHES * own)
    return _CYCLES_PER_BYTE[level]


def _waste(access: Access, sizes: Sequence[int]) -> float:
    """A short run of neighbouring elements brings in whole lines, and is not fetched ahead."""
    run = access.dtype.itemsize
    for stride, size in sorted(zip(map(abs, access.strides), sizes)):
        if stride == run:
            run *= size
    return 1 + _LINES_LOST * CACHE_LINE / run
