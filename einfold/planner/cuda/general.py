"""The general kernels, which take a step's loops as arguments, and the rule that picks one.

They are a small family for each dtype: two that read straight from memory, one that transposes, and
a few sizes of tile.
"""

from functools import cache
from math import sqrt
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.cost import Gpu, copy_microseconds
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    power_of_two_above,
)
from einfold.planner.cuda.nest import LoopNest, least_splits, output_lanes
from einfold.planner.cuda.tiles import held_bytes, holds_halves
from einfold.planner.cuda.types import Types

THREADS = 256
"""A block of a direct kernel has this many threads."""
OUTPUTS_HELD = 4
"""Each thread of the direct kernel for short sums has this many outputs."""
SIMPLEST, SHORT_SUMS, TRANSPOSE, FIRST_TILE = range(4)
"""The numbers of a family's members."""
HALF_VECTOR = VECTOR_BYTES // 2
STAGES = 3
"""Pairs of tiles in shared memory: one that is multiplied, and two on their way."""

_LEAST_TILED_TERMS = 2**14  # A smaller step is over before a tile could be filled.
_THREADS_PER_MULTIPROCESSOR = 1024  # With this many, their waits for memory overlap enough.
_TABLE_BYTES = 12 * 1024  # A tiled kernel's offsets, at most.
# Rows, columns and terms, then warps along the rows and the columns, by the bytes of a running sum.
_WIDE_TILES = (
    (128, 64, 16, 4, 2),
    (64, 64, 16, 2, 2),
    (128, 32, 16, 4, 1),
    (128, 16, 16, 4, 1),
    (32, 32, 32, 2, 2),
)
_HALF_TERMS = 32
_TILES = {
    4: _WIDE_TILES,
    8: _WIDE_TILES,
    16: ((64, 64, 8, 2, 4), (64, 32, 8, 2, 2), (128, 16, 8, 4, 1), (32, 32, 16, 2, 2)),
}


# Microseconds, fitted to some 3,500 timings on an H200. All but the first three are for one
# multiprocessor. A tile wastes most of each sector of a tensor whose fastest label is the batch's.
_LAUNCH, _MEMORY_BYTE, _BATCH_FASTEST_BYTE = 1.0, 2.6e-7, 1.7e-6
_DIRECT_TERM, _DIRECT_OUTPUT = 3e-4, 5e-5
_LOADED_BYTE, _WRITTEN_BYTE, _BLOCK, _ROUND_TRIP = 2.1e-5, 1.7e-5, 0.13, 0.55
_MULTIPLY_ADD, _TENSOR_CORE_MULTIPLY_ADD = 5.9e-6, 3e-6


class TileShape(NamedTuple):
    """One of the family's tiled kernels."""

    member: int
    rows: int
    columns: int
    terms: int
    row_warps: int
    column_warps: int
    tensor_cores: bool
    in_halves: bool
    """Whether the inputs stay in half precision in shared memory."""
    padding: int
    """Elements between the lines of an input's tile, which spread them over the banks."""
    shared_bytes: int
    resident_blocks: int
    """How many blocks should fit a multiprocessor, which bounds the compiler's registers."""
    unrolls: bool
    """Whether the code for a whole tile of terms fits the registers and the instruction cache."""
    step_microseconds: float
    """What a multiprocessor takes to load and multiply one pair of tiles."""
    block_microseconds: float
    """What it takes to start a block and to write its result."""

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.column_warps


class Choice(NamedTuple):
    """Which general kernel runs a step."""

    microseconds: float
    tile: TileShape | None
    """A direct kernel has none."""
    splits: int
    """How many blocks share a sum. If several, each writes its own copy of the result."""


class General(NamedTuple):
    """A step on a general kernel. If the choice splits its sums, the nest's result is dense."""

    nest: LoopNest
    choice: Choice

    def without_terms(self) -> "General":
        """A launch that writes the semiring's zero to the same outputs."""
        return self._replace(nest=self.nest._replace(sizes=(*self.nest.sizes[:3], 0)))

    def describe(self) -> str:
        _, tile, splits = self.choice
        words = "tiled" + " on tensor cores" * tile.tensor_cores if tile else "direct"
        return words + (f", sum over {splits} blocks" if splits > 1 else "")


@cache
def tile_shapes(types: Types, gpu: Gpu) -> tuple[TileShape, ...]:
    """The family's tiles that fit a GPU."""
    cores, itemsize = gpu.multiplies_on_tensor_cores(types), types.register_bytes
    held, in_halves = held_bytes(types, cores), holds_halves(types, cores)
    padding = (2 if cores else 1) * VECTOR_BYTES // itemsize
    multiply_add = types.instructions * (_TENSOR_CORE_MULTIPLY_ADD if cores else _MULTIPLY_ADD)
    multiply_add /= 1 + in_halves
    shapes: list[TileShape] = []
    for rows, columns, terms, row_warps, column_warps in _TILES[types.sum_bytes]:
        terms = _HALF_TERMS if in_halves else terms
        stage = (terms + padding * in_halves) * (rows + columns + 2 * padding)
        shared_bytes = max(STAGES * stage * held, (rows + 1) * columns * itemsize)
        if shared_bytes + _TABLE_BYTES > gpu.shared_bytes:
            continue
        threads = WARP * row_warps * column_warps
        held_words = rows * columns // threads * types.sum_bytes // 4
        per_term = (rows + columns) * held * _LOADED_BYTE + rows * columns * multiply_add
        shape = TileShape(
            FIRST_TILE + len(shapes),
            rows,
            columns,
            terms,
            row_warps,
            column_warps,
            tensor_cores=cores,
            in_halves=in_halves,
            padding=padding,
            shared_bytes=shared_bytes,
            resident_blocks=(768 if held_words <= 16 and itemsize <= 8 else 512) // threads,
            unrolls=types.instructions <= 5 and (cores or held_words <= 32),
            step_microseconds=terms * per_term,
            block_microseconds=_BLOCK + rows * columns * itemsize * _WRITTEN_BYTE,
        )
        shapes.append(shape)
    return tuple(shapes)


def transposed_side(itemsize: int) -> int:
    """The side of the transposing kernel's tile, which has to fit 48 KiB of shared memory."""
    return 64 if itemsize <= 8 else 32


def is_product(nest: LoopNest) -> bool:
    """Whether tiles could be of use."""
    _, rows, columns, terms = nest.sizes
    return rows >= 8 and columns >= 3 and terms >= 3 and nest.outputs * terms >= _LEAST_TILED_TERMS


def choose(nest: LoopNest, gpu: Gpu) -> Choice:
    """The kernel whose estimate is the least."""
    terms, memory = nest.sizes[3], nest.nbytes[0] * _MEMORY_BYTE
    # In a long sum the lanes seldom suit both inputs.
    per_output = terms * _DIRECT_TERM * (1 if terms <= 16 else 2) + _DIRECT_OUTPUT
    busy = nest.outputs * per_output / gpu.multiprocessors
    best = Choice(
        2 * _LAUNCH + sqrt(busy * busy + memory * memory), None, _direct_splits(nest, gpu)
    )
    if not is_product(nest):
        return best
    batch, rows, columns, _ = nest.sizes
    for side in (LEFT, RIGHT, RESULT):
        if nest.fastest[side] in nest.groups[0]:
            elements = nest.nbytes[side] / nest.types.itemsize(side)
            memory += elements * max(nest.types.itemsize(side), 4) * _BATCH_FASTEST_BYTE
    for tile in tile_shapes(nest.types, gpu):
        if tile.columns >= 2 * columns > 32 or tile.rows > 32 >= rows:
            continue
        blocks = batch * divide_up(rows, tile.rows) * divide_up(columns, tile.columns)
        for splits in _tiled_splits(nest, blocks, gpu):
            microseconds = _tiled_microseconds(nest, tile, blocks, splits, memory, gpu)
            if microseconds < best.microseconds:
                best = Choice(microseconds, tile, splits)
    return best


def _tiled_splits(nest: LoopNest, blocks: int, gpu: Gpu) -> list[int]:
    """The fewest splits that keep a sum's digits, and those that fill the GPU a few times over."""
    choices, terms = [least_splits(nest, 1, True)], nest.sizes[3]
    if blocks < 2 * gpu.multiprocessors:
        for waves in (1, 2, 4):
            splits = min(gpu.multiprocessors * waves // blocks, terms // 32)
            if splits > choices[-1]:
                choices.append(splits)
    return choices


def _tiled_microseconds(
    nest: LoopNest, tile: TileShape, blocks: int, splits: int, memory: float, gpu: Gpu
) -> float:
    """A smooth maximum of the arithmetic, the waits and the time for `memory`."""
    steps = divide_up(nest.sizes[3], splits * tile.terms)
    queued = divide_up(blocks * splits, gpu.multiprocessors)
    busy = queued * (steps * tile.step_microseconds + tile.block_microseconds)
    if tile.in_halves and any(nest.fastest[side].size % HALF_VECTOR for side in (LEFT, RIGHT)):
        busy *= 2  # They are then loaded one by one.
    waiting = divide_up(queued, tile.resident_blocks) * steps * _ROUND_TRIP
    microseconds = _LAUNCH + sqrt(busy * busy + waiting * waiting + memory * memory)
    if splits == 1:
        return microseconds
    partial_bytes = splits * nest.outputs * nest.types.register_bytes
    return microseconds + _LAUNCH + copy_microseconds(partial_bytes)


def sharing(nest: LoopNest, gpu: Gpu) -> tuple[int, int]:
    """A direct kernel's `output_lanes` and `sum_threads`. Threads share a sum so that they read the
    left input in whole sectors, or if the outputs alone are too few to fill the GPU."""
    outputs, terms = nest.outputs, nest.sizes[3]
    filling = gpu.multiprocessors * _THREADS_PER_MULTIPROCESSOR / outputs
    if terms <= 4 or (terms <= 32 and filling <= 2):
        return 1, 1
    lanes = output_lanes(nest.kept, nest.groups[3])
    in_sector = SECTOR_BYTES / lanes / nest.types.left.itemsize
    wanted = max(min(max(filling, in_sector), terms / 4), min(WARP / lanes, terms / 64))
    sum_threads = min(power_of_two_above(wanted), THREADS // lanes)
    return (lanes if sum_threads > 1 else 1), sum_threads


def _direct_splits(nest: LoopNest, gpu: Gpu) -> int:
    terms = nest.sizes[3]
    if terms < 256:
        return 1
    lanes, sum_threads = sharing(nest, gpu)
    filling = (
        gpu.multiprocessors
        * _THREADS_PER_MULTIPROCESSOR
        // (max(nest.outputs, lanes) * sum_threads)
    )
    # A second launch takes as long as a thread does for a few dozen terms.
    splits = min(filling, terms // (sum_threads * 8)) if terms > 48 * sum_threads else 1
    return max(splits, least_splits(nest, sum_threads, False))
