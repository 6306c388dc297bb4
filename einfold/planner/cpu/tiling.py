"""From one step's labels and strides to its tiling, and to the layout of its result."""

from collections.abc import Callable, Sequence
from math import prod
from operator import attrgetter
from typing import NamedTuple

from einfold.planner.bind import Labels
from einfold.planner.cpu.blocking import Block
from einfold.planner.cpu.choice import Choice, Task, best_pack, best_tile, choices, scalar_choice
from einfold.planner.cpu.machine import Machine
from einfold.planner.cpu.nest import (
    BATCH,
    COLUMNS,
    LEFT,
    PACKED_GROUPS,
    RESULT,
    RIGHT,
    ROWS,
    SUMMED,
    TENSORS,
    VECTOR_GROUP,
    Axis,
    Group,
    Groups,
    Pack,
    Tiling,
    by_stride,
    run_length,
    vector_count,
    volume,
)
from einfold.planner.lowering import Sizes, Strides, dense_strides

# Handing work to another core and hearing back takes about a microsecond.
CYCLES_WORTH_SHARING = 16_000
# Below this no vector kernel is worth weighing.
_SCALAR_TERMS = 32
_BYTES_PER_CYCLE = 16  # From the shared cache, to one core.
# Rounding error grows with the length of a chain of additions, so long sums are split.
_MOST_SUMMED_TURNS = 32
_PARTIAL_ELEMENTS = 2**16  # Partial results may always take this much.
_RESULT_RUN_BYTES = 512
_FETCH = (0, 1, 2)
_FETCH_SHARE = 0.4
_STREAM_CACHES = 16
_VECTORS_WORTH_PACKING_LEFT = 12


class Setting(NamedTuple):
    """What a step's tiling depends on, beyond the step."""

    machine: Machine
    urgency: Callable[[int], int]
    """Ranks labels for the result's layout. The lowest should be the fastest in memory."""
    stored_sizes: Sizes
    """The sizes of the result as it is stored, of which the step may write only a piece."""
    scalar_only: bool


class Tiled(NamedTuple):
    """A tiling, with what the caller needs to give it addresses."""

    tiling: Tiling
    is_swapped: bool
    result: Strides
    """If the tiling has splits, these are the strides of one partial result."""


def tile(task: Task, setting: Setting) -> Tiled:
    """Choose a kernel, a block, loops and, if it is free, the result's layout."""
    machine = setting.machine
    terms = volume(axis for group in task.groups for axis in group)
    if setting.scalar_only or terms <= _SCALAR_TERMS:
        choice = scalar_choice(task)
    else:
        choice = min(choices(task, machine.isa), key=attrgetter("cycles"))
    task = choice.task
    elements = task.elements()
    cycles = choice.cycles + sum(elements) * task.dtype.itemsize / _BYTES_PER_CYCLE

    groups = _ordered(choice, elements, setting)
    block = Block(choice, groups, machine)
    splits = 1
    if choice.kind != "scalar" or terms > 2 * _SCALAR_TERMS**2:
        block.fill()
        splits = _share(
            block, task, elements, machine.workers if cycles > CYCLES_WORTH_SHARING else 1
        )
        groups = block.groups()
    if splits > 1 and not task.is_free:  # The partial results may have any layout.
        free = task._replace(is_free=True)
        again = tile(free.swapped() if choice.is_swapped else free, setting)
        if again.tiling.splits > 1:
            return again
        splits = 1
    return _finish(choice, groups, splits, cycles, setting)


def _ordered(choice: Choice, elements: Sequence[int], setting: Setting) -> Groups:
    """Each group in the memory order of the tensor to which that matters most."""
    task, along = choice.task, VECTOR_GROUP[choice.kind]
    ranked = sorted(TENSORS, key=lambda tensor: (tensor not in choice.packed, -elements[tensor]))
    groups = list(choice.groups)
    for at, group in enumerate(groups):
        if len(group) > 1 and (at != along or choice.kind == "scalar"):
            holders = (
                tensor
                for tensor in ranked
                if at in PACKED_GROUPS[choice.kind][tensor]
                and not (tensor == RESULT and task.is_free)
            )
            groups[at] = by_stride(group, next(holders, RIGHT))
    return tuple(groups)


def _share(block: Block, task: Task, elements: Sequence[int], workers: int) -> int:
    """Make enough blocks to keep the workers busy, and return into how many the sum is split."""
    kept = (BATCH, ROWS, COLUMNS)
    summed_turns = block.turns((SUMMED,))
    most_splits = (
        max(_PARTIAL_ELEMENTS, (elements[LEFT] + elements[RIGHT]) // 16) // elements[RESULT]
    )
    most_splits = max(1, min(most_splits, summed_turns))
    splits = 1
    if task.dtype.kind in "fc" and summed_turns > 2 * _MOST_SUMMED_TURNS:
        splits = min(-(-summed_turns // _MOST_SUMMED_TURNS), most_splits)

    def is_uneven() -> bool:
        shares = block.turns(kept) * splits
        return shares % workers != 0 and shares < 6 * workers

    if workers > 1 and most_splits >= 2 * workers and block.turns(kept) * splits < 4 * workers:
        # Splitting the sum repeats no packing, and lets each worker read its own stretch of memory.
        splits = min(most_splits, 4 * workers) // workers * workers
    while is_uneven() and block.halve():
        pass
    return splits


def _finish(choice: Choice, groups: Groups, splits: int, cycles: float, setting: Setting) -> Tiled:
    kind, task, isa = choice.kind, choice.task, setting.machine.isa
    along, elements = VECTOR_GROUP[kind], task.elements()
    lanes = 1 if kind == "scalar" else isa.lanes(task.dtype)
    packed, unbroken = choice.packed, choice.unbroken
    if kind == "outer" and _left_is_worth_packing(groups, task, lanes):
        packed += (LEFT,)

    # Loops along which the packed right block does not change come first, so it is packed once.
    leader = max((LEFT, RIGHT), key=lambda tensor: elements[tensor])
    keeper = {"outer": RIGHT, "stream": LEFT}.get(kind, leader)
    keeper = keeper if keeper in packed else leader

    def loops(*chosen: int) -> Group:
        axes = (axis for at in chosen for axis in groups[at] if axis.extent < axis.size)
        return tuple(sorted(axes, key=lambda a: (a.strides[keeper] != 0, abs(a.strides[leader]))))

    if task.is_free:
        layout = _layout(groups, kind, loops(BATCH, ROWS, COLUMNS), task, setting)
        sizes = {axis.label: axis.size for group in groups for axis in group}
        result = dense_strides(layout, sizes if splits > 1 else setting.stored_sizes)
        groups = tuple(
            tuple([Axis(n, size, (a, b, result.get(n, 0)), e) for n, size, (a, b, _), e in group])
            for group in groups
        )
        if kind not in ("dot", "scalar"):
            unbroken += (RESULT,)
    else:
        result = {axis.label: axis.strides[RESULT] for group in groups[:SUMMED] for axis in group}

    counts = [volume(group) for group in groups]
    counts[along] = vector_count(groups[along], unbroken, lanes)
    shape = best_tile(kind, isa, task.dtype, *counts)[1]
    packs: list[Pack | None] = [None, None, None]
    for tensor in packed:
        whole = unbroken if PACKED_GROUPS[kind][tensor][0] == along else ()
        packs[tensor] = best_pack(kind, groups, tensor, whole, isa, lanes)[1]
    kept_loops = loops(BATCH, ROWS, COLUMNS)
    cache = setting.machine.cache_bytes // task.dtype.itemsize
    streams = (
        elements[RESULT] > cache * _STREAM_CACHES
        and RESULT in unbroken
        and RESULT not in packed
        and not loops(SUMMED)
        and lanes * task.dtype.itemsize == 64
        and all(
            axis.strides[RESULT] % lanes == 0
            or (
                axis in groups[along] and axis.strides[RESULT] < run_length(groups[along], unbroken)
            )
            for group in groups[:SUMMED]
            for axis in group
        )
    )
    fetched = tuple(
        tensor
        for tensor in _FETCH
        if task.cold[tensor]
        and not (streams and tensor == RESULT)
        and prod(volume(groups[at]) for at in PACKED_GROUPS[kind][tensor]) <= cache * _FETCH_SHARE
    )
    chunk = 1
    if keeper in packed and RESULT not in packed:
        for axis in kept_loops:
            chunk *= 1 if axis.strides[keeper] else axis.turns
    tiling = Tiling(
        kind,
        groups,
        shape,
        tuple(packs),
        unbroken,
        fetched,
        streams,
        kept_loops,
        loops(SUMMED),
        chunk,
        splits,
        cycles,
    )
    return Tiled(tiling, choice.is_swapped, result)


def _left_is_worth_packing(groups: Groups, task: Task, lanes: int) -> bool:
    """Read in place, rows that lie side by side would take a new cache line for every term."""
    return (
        task.ones != LEFT
        and volume(groups[COLUMNS]) >= _VECTORS_WORTH_PACKING_LEFT * lanes
        and volume(groups[SUMMED]) >= 32
        and run_length(groups[SUMMED], (LEFT,)) < 4
        and abs(groups[SUMMED][0].strides[LEFT]) > 4 * lanes
    )


def _layout(groups: Groups, kind: str, loops: Group, task: Task, setting: Setting) -> Labels:
    """The vectors' labels are the fastest. Then come the block's, until it is written in runs."""
    along = VECTOR_GROUP[kind]
    order = dict.fromkeys((along, COLUMNS, ROWS, BATCH))
    inside = [axis for at in order if at != SUMMED for axis in groups[at] if axis.extent > 1]
    written = inside + [axis for axis in loops if axis.extent == 1]
    fixed = 0
    if kind not in ("dot", "scalar"):
        run = 1
        for axis in written:
            if run * task.dtype.itemsize >= _RESULT_RUN_BYTES:
                break
            fixed, run = fixed + 1, run * axis.size
    labels = [axis.label for axis in written]
    labels[fixed:] = sorted(labels[fixed:], key=setting.urgency)
    return tuple(reversed(labels))
