"""The cost model: which kind of tile suits a step, and which tensors are packed for it.

Costs are cycles of one core that does two vector multiply-adds and two vector loads per cycle.
They leave out main memory, which costs every choice about the same.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from einfold.planner.cpu.machine import Isa, tile_shapes
from einfold.planner.cpu.nest import (
    BATCH,
    LEFT,
    PACKED_GROUPS,
    RESULT,
    RIGHT,
    SUMMED,
    VECTOR_GROUP,
    Axis,
    Group,
    Groups,
    Pack,
    by_stride,
    run_length,
    vector_count,
    volume,
)
from einfold.planner.dtypes import DType

_ADD_LATENCY = 4
_TILE_OVERHEAD = 5
_PACK_OVERHEAD = 30
_STORE = 1.5
_ADD_LANES = 4
# A right factor read in place is misaligned and scattered, and each row of tiles pays for that.
_IN_PLACE_DRAG = 1.1
_TWO_VECTOR_DRAG = 1.25
# Rows that are not neighbours along the sum take a new cache line for every few terms.
_STRIDED_LEFT_DRAG = 1.03
# A packed left factor this small stays packed from one block to the next.
_REUSED_ELEMENTS = 512


class Task(NamedTuple):
    """One step, before anything is decided. Every axis's extent is its size."""

    groups: Groups
    dtype: DType
    ones: int | None
    """The input that stands for the constant 1, in a step that only sums."""
    is_free: bool
    """Whether the result's strides are still to be chosen."""
    cold: tuple[bool, ...]
    """Whether each tensor is likely to be far from the core."""

    def swapped(self) -> "Task":
        batch, rows, columns, summed = (
            tuple([Axis(n, size, (b, a, c), extent) for n, size, (a, b, c), extent in group])
            for group in self.groups
        )
        cold = self.cold[RIGHT], self.cold[LEFT], self.cold[RESULT]
        ones = None if self.ones is None else 1 - self.ones
        return Task((batch, columns, rows, summed), self.dtype, ones, self.is_free, cold)

    def elements(self) -> list[int]:
        """How many elements left, right and result have."""
        batch, rows, columns, summed = map(volume, self.groups)
        counts = [batch * rows * summed, batch * columns * summed, batch * rows * columns]
        return [1 if tensor == self.ones else count for tensor, count in enumerate(counts)]


class Choice(NamedTuple):
    """A way to run a task."""

    cycles: float
    kind: str
    task: Task
    is_swapped: bool
    groups: Groups
    """As the kind wants them, with the vectors' group in its final order."""
    unbroken: tuple[int, ...]
    packed: tuple[int, ...]


def choices(task: Task, isa: Isa) -> Iterator[Choice]:
    """Every sensible way to run a task."""
    yield scalar_choice(task)
    for is_swapped, side in enumerate((task, task.swapped())):
        batch, rows, columns, summed = side.groups
        if columns:
            yield from _vector_choices("outer", side, bool(is_swapped), side.groups, isa)
        if batch and volume(columns) >= volume(rows) and side.ones != RIGHT:
            merged = ((), rows, batch + columns, summed)
            yield from _vector_choices("stream", side, bool(is_swapped), merged, isa)
    batch, rows, columns, summed = task.groups
    if batch and (rows or columns):
        yield from _vector_choices("lanes", task, False, task.groups, isa)
    if summed:
        yield from _vector_choices("dot", task, False, task.groups, isa)


def scalar_choice(task: Task) -> Choice:
    batch, rows, columns, summed = task.groups
    kept = batch + rows + columns
    parts = 2 if task.dtype.kind == "c" else 1
    per_term = parts * 1.2 if volume(kept) >= 4 else _ADD_LATENCY
    cycles = volume(kept) * (2.5 + per_term * volume(summed))
    return Choice(cycles, "scalar", task, False, ((), (), kept, summed), (), ())


def _vector_choices(
    kind: str, task: Task, is_swapped: bool, groups: Groups, isa: Isa
) -> Iterator[Choice]:
    along, lanes = VECTOR_GROUP[kind], isa.lanes(task.dtype)
    holders = [
        tensor
        for tensor, (vectors, _, _) in enumerate(PACKED_GROUPS[kind])
        if vectors == along and tensor != task.ones and not (tensor == RESULT and task.is_free)
    ]
    for order in dict.fromkeys(by_stride(groups[along], tensor) for tensor in holders or [RIGHT]):
        ordered = (*groups[:along], order, *groups[along + 1 :])
        volumes = list(map(volume, ordered))
        runs = {tensor: run_length(order, (tensor,)) for tensor in holders}
        # Vectors break wherever a tensor read in place does. Packing it can make them fewer.
        fewest = None
        for shortest in sorted({*runs.values(), volumes[along] + 1} - {1}):
            unbroken = tuple(tensor for tensor in holders if runs[tensor] >= shortest)
            vectors = vector_count(order, unbroken, lanes)
            if fewest is not None and vectors >= fewest:
                continue
            fewest = vectors
            counts = (*volumes[:along], vectors, *volumes[along + 1 :])
            cycles = best_tile(kind, isa, task.dtype, *counts)[0]
            packed = [tensor for tensor in holders if tensor not in unbroken]
            if kind == "outer" and RIGHT in unbroken:
                copying = vectors * volumes[SUMMED] * volumes[BATCH] * 2 + _PACK_OVERHEAD
                if copying < cycles * (_IN_PLACE_DRAG - 1) and volumes[SUMMED] > 2:
                    packed.append(RIGHT)
                else:
                    cycles *= _IN_PLACE_DRAG
            if kind == "outer" and all(axis.strides[LEFT] > 1 for axis in groups[SUMMED]):
                cycles *= _STRIDED_LEFT_DRAG
            for tensor in packed:
                _, first, second = PACKED_GROUPS[kind][tensor]
                lines = volumes[first] * volumes[second]
                sorted_groups = [g if g is order else by_stride(g, tensor) for g in ordered]
                per_vector = best_pack(kind, sorted_groups, tensor, unbroken, isa, lanes)[0]
                copied = vectors
                if kind == "stream" and tensor == LEFT:
                    varying = volume(axis for axis in order if axis.strides[LEFT])
                    if varying * lines <= _REUSED_ELEMENTS:
                        copied = min(vectors, max(varying, 64))
                cycles += per_vector * copied * lines + _PACK_OVERHEAD
            yield Choice(cycles, kind, task, is_swapped, ordered, unbroken, tuple(packed))


@lru_cache(maxsize=4096)
def best_tile(
    kind: str, isa: Isa, dtype: DType, batch: int, rows: int, columns: int, summed: int
) -> tuple[float, tuple[int, int]]:
    """The cycles and the shape of the best tile. The vectors' group is counted in vectors."""
    shapes = tile_shapes(isa, dtype, kind)
    parts = 2 if dtype.kind == "c" else 1

    def cycles(height: int, width: int) -> float:
        sums = height * width
        loads = {"outer": height * parts / 2 + width, "stream": 2 * width}.get(kind, height + width)
        per_term = max(sums * parts / 2, (loads + 1) / 1.6) + (height + width) / 20
        if kind != "outer":  # Both factors are vectors, which mostly straddle cache lines.
            per_term *= _TWO_VECTOR_DRAG
        if kind != "dot" and summed > 8:  # Short sums overlap with the next tile's.
            per_term = max(per_term, _ADD_LATENCY)
        per_sum = (_ADD_LANES if kind == "dot" else _STORE) + parts - 1
        return summed * per_term + sums * per_sum + _TILE_OVERHEAD + height + width

    options = []
    for width in {width for _, width in shapes if width <= columns}:
        tallest = max(h for h, w in shapes if w == width and h <= rows)
        balanced = -(-rows // -(-rows // tallest))
        tile = (balanced if (balanced, width) in shapes else tallest, width)
        total = sum(
            down * across * cycles(h, w)
            for (h, w), _, _, down, across in cover(shapes, tile, rows, columns)
        )
        options.append((total * batch, tile))
    return min(options)


def cover(
    shapes: Sequence[tuple[int, int]], tile: tuple[int, int], rows: int, columns: int
) -> Iterator[tuple[tuple[int, int], int, int, int, int]]:
    """Cover a block with `tile`, and its edges with smaller shapes.

    Yields a shape, its first row and column, and how many of it go down and across.
    """
    column = 0
    while column < columns:
        width = max(w for _, w in shapes if w <= min(tile[1], columns - column))
        across, row = (columns - column) // width, 0
        while row < rows:
            most = rows - row if column else min(tile[0], rows - row)
            height = max(h for h, w in shapes if w == width and h <= most)
            down = (rows - row) // height
            yield (height, width), row, column, down, across
            row += down * height
        column += across * width


def best_pack(
    kind: str, groups: Sequence[Group], tensor: int, unbroken: Sequence[int], isa: Isa, lanes: int
) -> tuple[float, Pack]:
    """The cycles per vector of the best way to pack a tensor, and that way."""
    along, first, second = PACKED_GROUPS[kind][tensor]
    if volume(groups[first]) == 1 or 0 < _pace(groups[second], tensor) < _pace(
        groups[first], tensor
    ):
        first, second = second, first
    if tensor in unbroken or _holds_whole_vectors(groups[along], tensor, unbroken, lanes):
        return 2, Pack("copy", first)
    options = [(0.7 * lanes + 1, Pack("gather", first))]
    run = run_length(groups[first], (tensor,))
    if run > 1:
        squares = -(-run // lanes) * lanes / run
        options.append(((lanes.bit_length() + 1) * 0.6 * squares, Pack("transpose", first)))
    if isa.free_masks and tensor != RESULT:
        options.append((1.5 + 2 * _windows(groups[along], tensor, lanes), Pack("shuffle", first)))
    return min(options)


def _holds_whole_vectors(group: Group, tensor: int, unbroken: Sequence[int], lanes: int) -> bool:
    """Whether every vector is neighbours in a tensor that did not ask for it, edges included."""
    axes = [axis for axis in group if axis.extent > 1]
    if unbroken or not axes or axes[0].strides[tensor] != 1:
        return False
    if axes[0].size % lanes == axes[0].extent % lanes == 0:
        return True
    is_one_run = run_length(axes, (tensor,)) == volume(axes)
    return is_one_run and all(axis.extent == axis.size for axis in axes[:-1])


def _pace(group: Group, tensor: int) -> int:
    return next((abs(axis.strides[tensor]) for axis in group if axis.extent > 1), 0)


def _windows(group: Group, tensor: int, lanes: int) -> int:
    """How many vector-wide windows of a tensor hold the worst of a group's first few vectors."""
    offsets = [0]
    for axis in group:
        if len(offsets) >= 3 * lanes:
            break
        steps = range(min(axis.extent, -(-3 * lanes // len(offsets))))
        offsets = [step * axis.strides[tensor] + offset for step in steps for offset in offsets]
    most = 1
    for start in range(0, min(len(offsets), 3 * lanes), lanes):
        count, end = 0, None
        for offset in sorted(offsets[start : start + lanes]):
            if end is None or offset >= end:
                count, end = count + 1, offset + lanes
        most = max(most, count)
    # Runs that do not divide into vectors are sooner or later straddled.
    return max(most, 2) if 1 < run_length(group, (tensor,)) < volume(group) else most
