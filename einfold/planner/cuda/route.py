"""How one step runs, by a short rule: its kernel, its result's layout, and any copies around it."""

from collections.abc import Sequence
from typing import NamedTuple

from einfold.cache import MIB, cached
from einfold.planner.cuda import gemm, general
from einfold.planner.cuda.cost import Gpu, copy_microseconds
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.general import Choice, General, GeneralDirect
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    Loop,
    Loops,
    Types,
    by_stride,
    elements,
    is_windowed,
    merged,
    round_up,
)
from einfold.planner.cuda.nest import LoopNest, nest_of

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
    """A launch. Its tensors are `LEFT`, `RIGHT`, `RESULT`, or after those a temporary."""

    kernel: Kernel
    reads: tuple[int, ...]
    writes: int


class Route(NamedTuple):
    microseconds: float
    result: tuple[int, ...]
    """The result's stride along each of the task's loops."""
    launches: tuple[RouteLaunch, ...]
    temporaries: tuple[int, ...]
    """Their sizes, in bytes."""
    description: str


@cached(16 * MIB, lambda route, task, _: _LOOP_BYTES * (4 + len(task.loops)) * len(route.launches))
def route_for(task: Task, gpu: Gpu) -> Route:
    """A general kernel, unless cuBLAS is quicker even with the copies that it needs."""
    loops, types = task.loops, task.types
    if types.semiring.add == "logaddexp" and all(loop.result for loop in loops):
        # Of one term, the logarithm of the sum is the greatest, and that is quicker to find.
        types = types._replace(semiring=types.semiring._replace(add="maximum"))
        task = task._replace(types=types)
    nest = nest_of(loops if task.fixed else _following_inputs(loops, False), types)
    if nest.outputs * nest.sizes[3] > _MOST_ELEMENTS:
        choice = Choice(float("inf"), None, 1)
        kernel = GeneralDirect(nest, choice, nest.kept, nest.groups[3], 1, 1, False)
        return _with_copies(task, choice.microseconds, kernel, nest.loops, types, 1, gpu)

    choice = general.choose(nest, gpu)
    if choice.tile and nest.groups[0] and not task.fixed:
        nest = nest_of(_following_inputs(loops, True), types)
    microseconds = choice.microseconds * _SPECIALISED_SHARE
    if choice.tile:  # A specialised tile also has no columns to spare.
        microseconds *= max(nest.sizes[2] / round_up(nest.sizes[2], choice.tile.columns), 0.8)
    host = _LIBRARY_HOST_MICROSECONDS * (task.moving is None)
    if packing := gemm.packing_for(nest, task.fixed, task.moving or (), microseconds - host, gpu):
        call = packing.kernel
        total = packing.microseconds + host
        return _with_copies(task, total, call, packing.loops, call.types, call.splits, gpu)

    loops = _right_following_left(nest, microseconds)
    if choice.splits > 1:  # Partial sums are dense and never rounded, whatever the result is.
        kept = sorted(_kept(loops), key=lambda at: abs(nest.loops[at].result))
        loops = _with_dense(loops, RESULT, kept)
        types = types if types.result is types.value else types._replace(result=types.value)
    if loops != nest.loops or types is not nest.types:
        nest = nest_of(loops, types)
    launch = general.launch_for(nest, choice, gpu)
    return _with_copies(task, microseconds, launch, loops, types, choice.splits, gpu)


def _kept(loops: Loops) -> list[int]:
    return [at for at, loop in enumerate(loops) if loop.result]


def _following_inputs(loops: Loops, batch_slowest: bool) -> Loops:
    """The loops with a dense result in the order of the inputs' memory."""

    def rank(at: int) -> tuple[bool, bool, int]:
        _, left, right, *_ = loops[at]
        return batch_slowest and bool(left and right), not left, abs(left or right)

    return _with_dense(loops, RESULT, sorted(_kept(loops), key=rank))


def _right_following_left(nest: LoopNest, microseconds: float) -> Loops:
    """The loops with a copy of the right input, if it is far smaller and the orders clash."""
    loops, nbytes = nest.loops, nest.nbytes[RIGHT]
    is_cheap = copy_microseconds(2 * nbytes) < microseconds * _REPACKING_GAIN
    if not is_cheap or not _LEAST_REPACKED_BYTES < nbytes < nest.nbytes[LEFT] // 4:
        return loops
    shared = [loop for loop in loops if loop.left and loop.right]
    if by_stride(shared, LEFT)[:1] == by_stride(shared, RIGHT)[:1] or is_windowed(loops, RIGHT):
        return loops
    stored = [at for at, loop in enumerate(loops) if loop.right]
    stored.sort(key=lambda at: (not loops[at].left, abs(loops[at].left)))
    return _with_dense(loops, RIGHT, stored)


def _with_dense(loops: Loops, side: int, order: Sequence[int]) -> Loops:
    """The loops with one tensor dense. Its labels are at these positions, fastest first."""
    result, stride = list(loops), 1
    for at in order:
        loop = loops[at]
        if loop[side] != stride:
            result[at] = Loop._make((*loop[:side], stride, *loop[side + 1 :]))
        stride *= loop.size
    return tuple(result)


def _with_copies(
    task: Task,
    microseconds: float,
    kernel: Kernel,
    loops: Loops,
    types: Types,
    splits: int,
    gpu: Gpu,
) -> Route:
    """Put copies before a kernel, and a sum or a copy after it, where the `loops` and `types` that
    it works on are not the task's."""
    launches, temporaries = list[RouteLaunch](), list[int]()
    description = kernel.describe()

    def temporary(nbytes: int) -> int:
        temporaries.append(nbytes)
        return RESULT + len(temporaries)

    def add_copy(copy_loops: Loops, copy_types: Types, source: int, target: int) -> None:
        route = route_for(Task(merged(copy_loops), copy_types._replace(tf32=False), True), gpu)
        names = {LEFT: source, RESULT: target}
        names |= {RESULT + 1 + at: temporary(size) for at, size in enumerate(route.temporaries)}
        for each in route.launches:
            launches.append(RouteLaunch(each.kernel, (names[each.reads[0]],), names[each.writes]))

    final = task.loops if task.fixed else loops

    def differs(side: int, given: Loops) -> bool:
        if types is not task.types and types[side] != task.types[side]:
            return True
        return loops is not given and [n[side] for n in loops] != [n[side] for n in given]

    reads = []
    for side, source in ((LEFT, task.types.left), (RIGHT, task.types.right)):
        if source is None:
            break
        reads.append(side)
        if differs(side, task.loops) or (isinstance(kernel, Gemm) and side in (task.moving or ())):
            reads[-1] = temporary(elements(loops, side) * types.itemsize(side))
            pairs = zip(task.loops, loops)
            copy = tuple(Loop(old.size, old[side], 0, new[side]) for old, new in pairs if new[side])
            stored = types.right if side == RIGHT and types.right else types.left
            add_copy(copy, types._replace(left=source, right=None, result=stored), side, reads[-1])
            description += f", after copying the {'larger' if side == LEFT else 'smaller'} input"

    if splits > 1 or differs(RESULT, final):
        size = elements(loops, RESULT)
        partial = temporary(size * splits * types.result.itemsize)
        launches.append(RouteLaunch(kernel, tuple(reads), partial))
        copy = tuple(Loop(a.size, a.result, 0, b.result) for a, b in zip(loops, final) if b.result)
        copy_types = task.types._replace(left=types.result, right=None)
        add_copy((*copy, Loop(splits, size, 0, 0)), copy_types, partial, RESULT)
        description += ", then a copy" * (splits == 1)
    else:
        launches.append(RouteLaunch(kernel, tuple(reads), RESULT))
    strides = tuple([loop.result for loop in final])
    return Route(microseconds, strides, tuple(launches), tuple(temporaries), description)
