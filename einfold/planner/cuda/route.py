"""How one step runs, by a short rule: its kernel, its result's layout, and any copies around it."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from einfold.cache import MIB, cached
from einfold.planner.arithmetic import round_up
from einfold.planner.cuda import gemm, general
from einfold.planner.cuda.cost import Gpu, copy_microseconds
from einfold.planner.cuda.gemm import SCRATCH_BYTES, Gemm, Packing
from einfold.planner.cuda.general import Choice, General
from einfold.planner.cuda.loops import (
    LEFT,
    LINE_BYTES,
    RESULT,
    RIGHT,
    Loop,
    Loops,
    by_stride,
    elements,
    is_windowed,
    merged,
    with_dense,
)
from einfold.planner.cuda.nest import LoopNest, nest_of
from einfold.planner.cuda.types import Number, Types

Kernel = General | Gemm

_LIBRARY_HOST_MICROSECONDS = 18.0  # What cuBLAS takes to choose a kernel, unless in a graph.
_SPECIALISED_SHARE = 0.9  # Of a general kernel's time, that one compiled for the step takes.
_LEAST_REPACKED_BYTES = 2**16  # A smaller input stays in the first-level cache in any order.
_REPACKING_GAIN = 0.1  # The share of a step's time that its inputs' agreeing on an order saves.
_MOST_ELEMENTS = 2**60  # No index is this large, so such a step is only described.
_LOOP_BYTES = 512


class Task(NamedTuple):
    """One step, with a loop per label. Its left input is the larger."""

    loops: Loops
    types: Types
    fixed: bool
    """Whether the result must have these strides. If not, they only tell kept from summed."""
    moving: tuple[int, ...] | None = None
    """In a graph, the inputs whose addresses change with each call, which cuBLAS cannot follow."""


class RouteLaunch(NamedTuple):
    """A launch of one of two kinds. In a route its buffers are `LEFT`, `RIGHT`, `RESULT`, or after
    those a temporary."""

    general: General | None
    gemm: Gemm | None
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    """Its result, and for cuBLAS also its scratch space."""

    def renamed(self, names: Sequence[int]) -> "RouteLaunch":
        reads, writes = [names[n] for n in self.reads], [names[n] for n in self.writes]
        return RouteLaunch(self.general, self.gemm, tuple(reads), tuple(writes))

    @property
    def kernel(self) -> Kernel:
        kernel = self.general or self.gemm
        assert kernel
        return kernel


class Route(NamedTuple):
    microseconds: float
    result: tuple[int, ...]
    """The result's stride along each of the task's loops."""
    launches: tuple[RouteLaunch, ...]
    temporaries: tuple[int, ...]
    """Their sizes, in bytes."""
    main: int
    """The position of the launch that is no copy."""

    def describe(self) -> str:
        main = self.launches[self.main]
        words = main.kernel.describe()
        for read, name in zip(main.reads, ("larger", "smaller")):
            words += f", after copying the {name} input" * (read > RESULT)
        return words + ", then a copy" * (main.writes[0] > RESULT and "sum" not in words)


@cached(16 * MIB, lambda route, task, _: _LOOP_BYTES * (4 + len(task.loops)) * len(route.launches))
def route_for(task: Task, gpu: Gpu) -> Route:
    """A general kernel, unless cuBLAS is quicker even with the copies that it needs."""
    if all(loop.result for loop in task.loops):
        task = task._replace(types=task.types.for_one_term())
    types = task.types
    nest = nest_of(task.loops if task.fixed else _following_inputs(task.loops, False), types)
    if nest.outputs * nest.sizes[3] > _MOST_ELEMENTS:
        return _RouteBuilder(task, gpu).general(nest, Choice(inf, None, 1), inf)

    choice = general.choose(nest, gpu)
    microseconds = choice.microseconds * _SPECIALISED_SHARE
    if choice.tile is not None:
        # A specialised tile also has no columns to spare.
        microseconds *= max(nest.sizes[2] / round_up(nest.sizes[2], choice.tile.columns), 0.8)
        if nest.groups[0] and not task.fixed:
            nest = nest_of(_following_inputs(task.loops, True), types)
    host = _LIBRARY_HOST_MICROSECONDS * (task.moving is None)
    packing = gemm.packing_for(nest, task.fixed, task.moving or (), microseconds - host, gpu)
    if packing is not None:
        return _RouteBuilder(task, gpu).library(packing, packing.microseconds + host)

    loops = _right_following_left(nest, microseconds)
    if types.right is not None and types.right not in (types.value, types.converted):
        loops, types = _right_dense(loops), types._replace(right=types.value)
    if choice.splits > 1:  # Partial sums are dense and never rounded, whatever the result is.
        kept = sorted(_kept(loops), key=lambda at: abs(nest.loops[at].result))
        loops, types = with_dense(loops, RESULT, kept), types.for_partial_sums()
    if loops != nest.loops or types != nest.types:
        nest = nest_of(loops, types)
    return _RouteBuilder(task, gpu).general(nest, choice, microseconds)


def _kept(loops: Loops) -> list[int]:
    return [at for at, loop in enumerate(loops) if loop.result]


def _following_inputs(loops: Loops, batch_slowest: bool) -> Loops:
    """The loops with a dense result in the order of the inputs' memory."""
    ranks = [(batch_slowest and n.group == 0, not n.left, abs(n.left or n.right)) for n in loops]
    return with_dense(loops, RESULT, sorted(_kept(loops), key=lambda at: ranks[at]))


def _right_following_left(nest: LoopNest, microseconds: float) -> Loops:
    """The loops with a copy of the right input, if it is far smaller and the orders clash."""
    loops, nbytes = nest.loops, nest.nbytes[RIGHT]
    is_cheap = copy_microseconds(2 * nbytes) < microseconds * _REPACKING_GAIN
    if not is_cheap or not _LEAST_REPACKED_BYTES < nbytes < nest.nbytes[LEFT] // 4:
        return loops
    fastest = nest.fastest[RIGHT]
    if not fastest.left and fastest.size * nest.types.itemsize(RIGHT) >= 2 * LINE_BYTES:
        return loops  # It is read in long runs along its own columns.
    shared = [loop for loop in loops if loop.left and loop.right]
    if by_stride(shared, LEFT)[:1] == by_stride(shared, RIGHT)[:1] or is_windowed(loops, RIGHT):
        return loops
    return _right_dense(loops)


def _right_dense(loops: Loops) -> Loops:
    """The loops with a dense right input, in the order of the left one."""
    stored = [at for at, loop in enumerate(loops) if loop.right]
    return with_dense(loops, RIGHT, sorted(stored, key=lambda at: abs(loops[at].left) or inf))


class _RouteBuilder:
    """It puts copies before a kernel, and a sum or a copy after it, wherever the loops and the
    types that the kernel works on are not the task's."""

    def __init__(self, task: Task, gpu: Gpu) -> None:
        self._task, self._gpu = task, gpu
        self._launches: list[RouteLaunch] = []
        self._temporaries: list[int] = []

    def general(self, nest: LoopNest, choice: Choice, microseconds: float) -> Route:
        reads = self._inputs(nest.loops, nest.types, ())
        main = RouteLaunch(General(nest, choice), None, reads, ())
        return self._finish(main, nest.loops, nest.types, choice.splits, microseconds)

    def library(self, packing: Packing, microseconds: float) -> Route:
        call, loops = packing.kernel, packing.loops
        reads = self._inputs(loops, call.types, self._task.moving or ())
        main = RouteLaunch(None, call, reads, (self._temporary(SCRATCH_BYTES),))
        return self._finish(main, loops, call.types, call.splits, microseconds)

    def _inputs(self, loops: Loops, types: Types, moving: Sequence[int]) -> tuple[int, ...]:
        """The buffers that the kernel reads."""
        task, reads = self._task, [LEFT] if types.right is None else [LEFT, RIGHT]
        for at, side in enumerate(list(reads)):
            if side in moving or self._differs(side, loops, types, task.loops):
                reads[at] = self._temporary(elements(loops, side) * types.itemsize(side))
                copy = _copy_loops(task.loops, loops, side)
                self._add_copy(copy, task.types.stored(side), types.stored(side), side, reads[at])
        return tuple(reads)

    def _finish(
        self, main: RouteLaunch, loops: Loops, types: Types, splits: int, microseconds: float
    ) -> Route:
        task, position, target = self._task, len(self._launches), RESULT
        final, size = task.loops if task.fixed else loops, elements(loops, RESULT)
        if splits > 1 or self._differs(RESULT, loops, types, final):
            target = self._temporary(size * splits * types.result.itemsize)
            if main.gemm is not None:  # Only the launch that writes the result scales.
                unscaled = main.gemm._replace(types=types._replace(is_scaled=False))
                main = main._replace(gemm=unscaled)
        self._launches.append(main._replace(writes=(target, *main.writes)))
        if target != RESULT:
            copy = (*_copy_loops(loops, final, RESULT), Loop(splits, size, 0, 0))
            self._add_copy(copy, types.result, task.types.result, target, RESULT)
        strides = tuple([loop.result for loop in final])
        launches, temporaries = tuple(self._launches), tuple(self._temporaries)
        return Route(microseconds, strides, launches, temporaries, position)

    def _differs(self, side: int, loops: Loops, types: Types, given: Loops) -> bool:
        is_converted = types.stored(side) != self._task.types.stored(side)
        return is_converted or any(a[side] != b[side] for a, b in zip(loops, given))

    def _add_copy(
        self, loops: Loops, given: Number, made: Number, source: int, target: int
    ) -> None:
        step = self._task.types
        is_scaled = step.is_scaled and target == RESULT
        types = Types(step.value, given, None, made, step.semiring, False, is_scaled)
        route = route_for(Task(merged(loops), types, True), self._gpu)
        names = [0, source, source, target] + [self._temporary(n) for n in route.temporaries]
        self._launches.extend([launch.renamed(names) for launch in route.launches])

    def _temporary(self, nbytes: int) -> int:
        self._temporaries.append(nbytes)
        return RESULT + len(self._temporaries)


def _copy_loops(source: Loops, target: Loops, side: int) -> Loops:
    """The loops that take one tensor from its strides in `source` to those in `target`."""
    return tuple([Loop(a.size, a[side], 0, b[side]) for a, b in zip(source, target) if b[side]])
