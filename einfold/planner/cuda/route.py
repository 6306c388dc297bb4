"""The quickest way to run one step: its kernel, its result's layout, and any passes around it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from einfold.cache import MIB, cached
from einfold.planner.cuda import cost, direct, gemm, tiled
from einfold.planner.cuda.cost import Gpu, pass_microseconds
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    Loop,
    Loops,
    Types,
    by_stride,
    count,
    elements,
    is_windowed,
    merged,
)
from einfold.planner.cuda.tiled import Tiled

Kernel = Direct | Tiled | Gemm
_Generated = TypeVar("_Generated", Direct, Tiled)

_LIBRARY_HOST_MICROSECONDS = 18.0  # What cuBLAS takes to choose a kernel, unless in a graph.
_LEAST_REPACKED_TERMS = 2**24  # In a smaller step, a copy's launch costs more than it can save.
_LEAST_REPACKED_ELEMENTS = 2**14  # A smaller input stays in the first-level cache in any order.
_LEAST_TILED_TERMS = 2**14  # A smaller step is over before a tile could be filled.
_LOOP_BYTES = 512
_MOST_ELEMENTS = 2**40  # No GPU holds such a tensor, so its step is described and not tuned.


class Task(NamedTuple):
    """One step, with a loop per label."""

    loops: Loops
    types: Types
    fixed: bool
    """Whether the result must have these strides. If not, they only tell kept from summed."""
    precision: str
    moving: tuple[int, ...] | None = None
    """In a graph, the inputs whose addresses change with each call, which cuBLAS cannot follow."""


class Option(NamedTuple):
    """A main kernel for a task."""

    microseconds: float
    """With a rough price for the passes around it."""
    kernel: Kernel
    loops: Loops
    """The task's loops, with the strides that the kernel reads and writes."""


class Call(NamedTuple):
    """A launch. Its tensors are `LEFT`, `RIGHT`, `RESULT`, or after those a temporary."""

    kernel: Kernel
    reads: tuple[int, ...]
    writes: int


class Route(NamedTuple):
    microseconds: float
    result: tuple[int, ...]
    """The result's stride along each of the task's loops."""
    calls: tuple[Call, ...]
    temporaries: tuple[int, ...]
    """Their sizes, in bytes."""
    description: str


@cached(16 * MIB, lambda route, task, _: _LOOP_BYTES * len(task.loops) * (1 + len(route.calls)))
def best_route(task: Task, gpu: Gpu) -> Route:
    """The left input should be the larger."""
    if task.types.semiring.add == "logaddexp" and all(loop.result for loop in task.loops):
        # Of one term, the logarithm of the sum is the greatest, and that is quicker to find.
        semiring = task.types.semiring._replace(add="maximum")
        task = task._replace(types=task.types._replace(semiring=semiring))
    if max(elements(task.loops, side) for side in (LEFT, RESULT)) > _MOST_ELEMENTS:
        loops = task.loops if task.fixed else _layouts(task.loops)[0]
        kept, summed = (tuple(n for n in loops if bool(n.result) == k) for k in (True, False))
        kernel = Direct(task.types, kept, summed, (), (), 256, 1, 1, 1, 0)
        return route_of(task, Option(float("inf"), kernel, loops), gpu)
    return route_of(task, min(options(task, gpu), key=lambda option: option.microseconds), gpu)


def options(task: Task, gpu: Gpu, slack: float = 1.0) -> Iterator[Option]:
    """The kernels that are worth pricing: all but some that take `slack` times the best or more."""
    layouts = [task.loops] if task.fixed else _layouts(task.loops)
    tileable = layouts[-1:]
    if task.types.right is None or count(task.loops) < _LEAST_TILED_TERMS:
        tileable = []
    elif repacked := _right_following_left(layouts[0]):
        layouts, tileable = [*layouts, repacked], [*tileable, repacked]

    best = float("inf")

    def priced(microseconds: float, kernel: Kernel, loops: Loops) -> Option:
        nonlocal best
        option = Option(microseconds + passes_microseconds(task, kernel, loops), kernel, loops)
        best = min(best, option.microseconds)
        return option

    for layout in tileable[:1]:
        for call, loops in gemm.candidates(layout, task.types, task.fixed, task.precision, gpu):
            yield priced(
                gemm.microseconds(call, gemm.RATES[gemm.rate_class(call)], gpu), call, loops
            )
    for tiles, loops in _generated(tiled.candidates, tileable, task.types, gpu):
        yield priced(cost.microseconds(tiled.work(tiles, gpu), cost.TILED_RATES, gpu), tiles, loops)
    for kernel, loops in _generated(direct.candidates, layouts, task.types, gpu):
        if direct.least_microseconds(kernel, gpu) < slack * best:
            work = direct.work(kernel, gpu)
            yield priced(cost.microseconds(work, cost.DIRECT_RATES, gpu), kernel, loops)


def passes_microseconds(task: Task, kernel: Kernel, loops: Loops) -> float:
    """A rough price for the launches before and after the main one."""
    is_library = isinstance(kernel, Gemm)
    time = _LIBRARY_HOST_MICROSECONDS * (is_library and task.moving is None)
    for side in (LEFT, RIGHT, RESULT):
        if _needs_pass(task, kernel, loops, side):
            if side != RESULT and is_windowed(task.loops, side):
                return float("inf")  # A window is never unfolded in memory.
            copies = kernel.splits + 1 if side == RESULT else 2
            time += pass_microseconds(elements(loops, side) * task.types.itemsize(side) * copies)
    return time


def _generated(
    candidates: Callable[[Loops, Types, Gpu], Iterator[_Generated]],
    layouts: Sequence[Loops],
    types: Types,
    gpu: Gpu,
) -> Iterator[tuple[_Generated, Loops]]:
    """One family's kernels. Partial sums are dense and never rounded, whatever the result is."""
    for loops in layouts:
        dense = _with_result(loops, sorted(_kept(loops), key=lambda at: abs(loops[at].result)))
        whole, partial = (loops, types), (dense, types._replace(result=types.value))
        for form in dict.fromkeys((whole, partial)):
            for kernel in candidates(*form, gpu):
                if form == (partial if kernel.splits > 1 else whole):
                    yield kernel, form[0]


def _kept(loops: Loops) -> list[int]:
    return [at for at, loop in enumerate(loops) if loop.result]


def _layouts(loops: Loops) -> list[Loops]:
    """Results that follow the inputs' memory, the last one with its batch labels slowest."""

    def following(at: int) -> tuple[bool, int]:
        return not loops[at].left, abs(loops[at].left or loops[at].right)

    order = sorted(_kept(loops), key=following)
    grouped = sorted(order, key=lambda at: bool(loops[at].left and loops[at].right))
    return list(dict.fromkeys((_with_result(loops, order), _with_result(loops, grouped))))


def _right_following_left(loops: Loops) -> Loops | None:
    """The loops with a copy of the right input, if it is far smaller and the orders clash."""
    if count(loops) < _LEAST_REPACKED_TERMS or is_windowed(loops, RIGHT):
        return None
    shared = [loop for loop in loops if loop.left and loop.right]
    is_small = _LEAST_REPACKED_ELEMENTS < elements(loops, RIGHT) < elements(loops, LEFT) // 4
    if not is_small or by_stride(shared, LEFT)[:1] == by_stride(shared, RIGHT)[:1]:
        return None
    result, stride = list(loops), 1
    for at in sorted(range(len(loops)), key=lambda at: (not loops[at].left, abs(loops[at].left))):
        if loops[at].right:
            result[at] = loops[at]._replace(right=stride)
            stride *= loops[at].size
    return tuple(result)


def _with_result(loops: Loops, order: Sequence[int]) -> Loops:
    """The loops with a dense result, whose labels are at these positions, fastest first."""
    result, stride = list(loops), 1
    for at in order:
        result[at] = loops[at]._replace(result=stride)
        stride *= loops[at].size
    return tuple(result)


def _needs_pass(task: Task, kernel: Kernel, loops: Loops, side: int) -> bool:
    """Whether the kernel works on a temporary in place of one of the task's tensors."""
    if kernel.types[side] != task.types[side] or (side == RESULT and kernel.splits > 1):
        return True
    if side in (task.moving or ()) and isinstance(kernel, Gemm):
        return True
    if loops is task.loops or (side == RESULT and not task.fixed):
        return False
    return any(given[side] != used[side] for given, used in zip(task.loops, loops))


def route_of(task: Task, option: Option, gpu: Gpu) -> Route:
    """Put copies before an option's kernel, and a sum or a copy after it, as it needs."""
    _, kernel, loops = option
    types, calls, temporaries = task.types, list[Call](), list[int]()
    description = kernel.describe()

    def temporary(nbytes: int) -> int:
        temporaries.append(nbytes)
        return RESULT + len(temporaries)

    def add_pass(pass_loops: Loops, pass_types: Types, source: int, target: int) -> None:
        route = best_route(Task(merged(pass_loops), pass_types, True, task.precision), gpu)
        names = {LEFT: source, RESULT: target}
        names |= {RESULT + 1 + at: temporary(size) for at, size in enumerate(route.temporaries)}
        for call in route.calls:
            calls.append(Call(call.kernel, (names[call.reads[0]],), names[call.writes]))

    reads = []
    for side in (LEFT, RIGHT) if types.right else (LEFT,):
        reads.append(side)
        if _needs_pass(task, kernel, loops, side):
            reads[-1] = temporary(elements(loops, side) * kernel.types.itemsize(side))
            pairs = zip(task.loops, loops)
            copy = tuple(Loop(old.size, old[side], 0, new[side]) for old, new in pairs if new[side])
            source = types.right if side == RIGHT and types.right else types.left
            add_pass(
                copy,
                types._replace(left=source, right=None, result=kernel.types.left),
                side,
                reads[-1],
            )
            description += f", after copying the {'larger' if side == LEFT else 'smaller'} input"

    final = task.loops if task.fixed else loops
    if _needs_pass(task, kernel, loops, RESULT):
        size = elements(loops, RESULT)
        partial = temporary(size * kernel.splits * kernel.types.result.itemsize)
        calls.append(Call(kernel, tuple(reads), partial))
        copy = tuple(Loop(a.size, a.result, 0, b.result) for a, b in zip(loops, final) if b.result)
        pass_types = types._replace(left=kernel.types.result, right=None)
        add_pass((*copy, Loop(kernel.splits, size, 0, 0)), pass_types, partial, RESULT)
        description += ", then a copy" * (kernel.splits == 1)
    else:
        calls.append(Call(kernel, tuple(reads), RESULT))
    strides = tuple(loop.result for loop in final)
    return Route(option.microseconds, strides, tuple(calls), tuple(temporaries), description)
