"""The general kernels, which take a step's loops as arguments, and the rule that picks one.

They are a small family for each dtype: two that read straight from memory, and a few sizes of tile.
"""

from functools import cache
from math import hypot, inf
from typing import NamedTuple

from einfold.planner.cuda.cost import Gpu, copy_microseconds
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    Loops,
    Types,
    power_of_two_above,
)
from einfold.planner.cuda.nest import (
    LoopNest,
    are_rows_fastest,
    is_batch_fastest,
    least_splits,
    lies_along_first,
    output_lanes,
    output_orders,
    rows_as_written,
    term_orders,
    tile_orders,
)

THREADS = 256
"""A block of a direct kernel has this many threads."""
OUTPUTS_HELD = 4
"""Each thread of the direct kernel for short sums has this many outputs."""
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

    rows: int
    columns: int
    terms: int
    row_warps: int
    column_warps: int
    tensor_cores: bool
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


class GeneralDirect(NamedTuple):
    """A launch of `general_direct.cu`."""

    nest: LoopNest
    choice: Choice
    outputs: Loops
    terms: Loops
    output_lanes: int
    """How many neighbouring threads have different outputs, before the first that shares one."""
    sum_threads: int
    """The threads of a block that share a sum."""
    is_short: bool
    """Whether the sums are short and so many that each thread could have several."""

    def without_terms(self) -> "GeneralDirect":
        """A launch that writes the semiring's zero to the same outputs."""
        return self._replace(nest=self.nest._replace(sizes=(*self.nest.sizes[:3], 0)))

    def describe(self) -> str:
        sum_threads = self.sum_threads * self.choice.splits
        return "direct" + (f", sum over {sum_threads} threads" if sum_threads > 1 else "")


class GeneralTiled(NamedTuple):
    """A launch of `general_tiled.cu`."""

    nest: LoopNest
    choice: Choice
    tile: TileShape
    groups: tuple[Loops, Loops, Loops, Loops]
    """The batch, rows, columns and terms."""
    switches: tuple[bool, bool, bool, bool, bool]
    """Whether threads go along the terms in the left input and in the right, and along the columns
    in the result, and whether neighbouring blocks differ in batch, or else in rows."""
    row_period: int
    """How many rows apart the result's neighbours are."""

    def describe(self) -> str:
        splits = self.choice.splits
        words = "tiled" + " on tensor cores" * self.tile.tensor_cores
        return words + (f", sum over {splits} blocks" if splits > 1 else "")


General = GeneralDirect | GeneralTiled


@cache
def tile_shapes(types: Types, gpu: Gpu) -> tuple[TileShape, ...]:
    """The family's tiles that fit a GPU."""
    cores, itemsize = gpu.multiplies_on_tensor_cores(types), types.register_bytes
    padding = (2 if cores else 1) * VECTOR_BYTES // itemsize
    multiply_add = types.instructions * (_TENSOR_CORE_MULTIPLY_ADD if cores else _MULTIPLY_ADD)
    shapes = []
    for rows, columns, terms, row_warps, column_warps in _TILES[types.sum_bytes]:
        elements = max(STAGES * terms * (rows + columns + 2 * padding), (rows + 1) * columns)
        threads = WARP * row_warps * column_warps
        held_words = rows * columns // threads * types.sum_bytes // 4
        resident = (768 if held_words <= 16 and itemsize <= 8 else 512) // threads
        unrolls = types.instructions <= 5 and (cores or held_words <= 32)
        step = (rows + columns) * itemsize * _LOADED_BYTE + rows * columns * multiply_add
        times = terms * step, _BLOCK + rows * columns * itemsize * _WRITTEN_BYTE
        figures = cores, padding, elements * itemsize, resident, unrolls, *times
        shapes.append(TileShape(rows, columns, terms, row_warps, column_warps, *figures))
    return tuple(each for each in shapes if each.shared_bytes + _TABLE_BYTES <= gpu.shared_bytes)


def is_product(nest: LoopNest) -> bool:
    """Whether tiles could be of use."""
    _, rows, columns, terms = nest.sizes
    return rows >= 8 and columns >= 3 and terms >= 3 and nest.outputs * terms >= _LEAST_TILED_TERMS


def choose(nest: LoopNest, gpu: Gpu) -> Choice:
    """The kernel whose estimate is the least."""
    terms, memory = nest.sizes[3], nest.nbytes[0] * _MEMORY_BYTE
    # In a long sum the lanes seldom suit both inputs.
    per_output = terms * _DIRECT_TERM * (1 if terms <= 16 else 2) + _DIRECT_OUTPUT
    direct = 2 * _LAUNCH + hypot(nest.outputs * per_output / gpu.multiprocessors, memory)
    if is_product(nest) and (tiled := _choose_tile(nest, gpu)).microseconds < direct:
        return tiled
    return Choice(direct, None, _direct_splits(nest, gpu))


def _choose_tile(nest: LoopNest, gpu: Gpu) -> Choice:
    """A launch takes a smooth maximum of its arithmetic, its waits and its memory traffic."""
    (batch, rows, columns, terms), multiprocessors = nest.sizes, gpu.multiprocessors
    memory = nest.nbytes[0] * _MEMORY_BYTE
    for side in (LEFT, RIGHT, RESULT) if batch > 1 else ():
        memory += nest.nbytes[side] * _BATCH_FASTEST_BYTE * (nest.fastest[side] in nest.groups[0])
    needed, copy_bytes = least_splits(nest, 1, True), nest.outputs * nest.types.register_bytes
    best: tuple[float, TileShape | None, int] = (inf, None, 1)
    for tile in tile_shapes(nest.types, gpu):
        height, width, depth = tile[:3]
        if width >= 2 * columns > 32 or (height > 32 >= rows):
            continue
        blocks = batch * -(-rows // height) * -(-columns // width)
        choices = [needed]
        if blocks < 2 * multiprocessors and terms >= 64:
            for waves in (1, 2, 4):
                if (splits := min(multiprocessors * waves // blocks, terms // 32)) > choices[-1]:
                    choices.append(splits)
        for splits in choices:
            steps, queued = -(-terms // (splits * depth)), -(-blocks * splits // multiprocessors)
            busy = queued * (steps * tile.step_microseconds + tile.block_microseconds)
            waiting = -(-queued // tile.resident_blocks) * steps * _ROUND_TRIP
            microseconds = _LAUNCH + hypot(busy, waiting, memory)
            if splits > 1:
                microseconds += _LAUNCH + copy_microseconds(splits * copy_bytes)
            if microseconds < best[0]:
                best = microseconds, tile, splits
    return Choice(*best)


def _sharing(nest: LoopNest, gpu: Gpu) -> tuple[int, int]:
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
    lanes, sum_threads = _sharing(nest, gpu)
    filling = (
        gpu.multiprocessors
        * _THREADS_PER_MULTIPROCESSOR
        // (max(nest.outputs, lanes) * sum_threads)
    )
    # A second launch takes as long as a thread does for a few dozen terms.
    splits = min(filling, terms // (sum_threads * 8)) if terms > 48 * sum_threads else 1
    return max(splits, least_splits(nest, sum_threads, False))


def direct_launch(nest: LoopNest, choice: Choice, gpu: Gpu) -> GeneralDirect:
    """It can run any choice, so it also replaces a tiled kernel that is not yet compiled."""
    lanes, sum_threads = _sharing(nest, gpu)
    if choice.tile and least_splits(nest, sum_threads, False) > choice.splits:
        lanes, sum_threads = 1, THREADS
    # A second tensor has a say in the order only if it is about as large as the first.
    outputs = output_orders(nest, max(nest.nbytes[1:]) // 8)[:2][-1]
    is_short = sum_threads == 1 and nest.outputs >= 2 * gpu.multiprocessors * THREADS * OUTPUTS_HELD
    return GeneralDirect(nest, choice, outputs, term_orders(nest)[-1], lanes, sum_threads, is_short)


def launch_for(nest: LoopNest, choice: Choice, gpu: Gpu) -> General:
    """If the choice splits its sums, the nest's result must be dense."""
    if (tile := choice.tile) is None:
        return direct_launch(nest, choice, gpu)
    groups = batch, rows, columns, terms = tile_orders(nest)
    written, period = rows_as_written(rows, tile.rows)
    along_rows = lies_along_first(written, columns, RESULT)
    switches = (
        not lies_along_first(rows, terms, LEFT),
        not lies_along_first(columns, terms, RIGHT),
        not along_rows,
        is_batch_fastest(batch, nest.types),
        are_rows_fastest(along_rows, nest.sizes[2], nest.sizes[3]),
    )
    return GeneralTiled(nest, choice, tile, groups, switches, period)
