"""The shapes that a specialised kernel's tiles may have, and their layout in shared memory."""

from functools import lru_cache
from itertools import product
from math import lcm

from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.loops import LEFT, VECTOR_BYTES, Loops, count, is_windowed
from einfold.planner.cuda.nest import LoopNest
from einfold.planner.cuda.types import Types

TERMS_PER_STEP = 4  # The depth of one tensor-core instruction, and the floats in one vector.
_HALVES_PER_STEP = 16  # That depth in half precision.
_ROW_LIMITS = (16, 32, 64, 128, 256)
_COLUMN_LIMITS = (8, 16, 32, 64, 128)
_MOST_WARPS = 9
_LONGEST_SHORT_LOOP = 64  # Splitting a longer one of the result's wastes little.
_LONGEST_RUN = 512  # A longer run would not fit a tile.

# Pricing a kernel in full is slow, so only this many are, after a rough price that is within a
# factor of two: microseconds per byte loaded, per multiply-add and per block, and the blocks' worth
# of time that a multiprocessor loses at the start and the end.
_SHAPES_PRICED, _WHOLE_RUN_SHAPES_PRICED = 8, 3
_ROUGH_BYTE, _ROUGH_PRODUCT, _ROUGH_BLOCK, _ROUGH_IDLE = 1.2e-5, 4e-6, 0.15, 0.5

Shape = tuple[int, int, int, int]
"""The rows and columns of a block's tile, and of its grid of warps."""


def holds_halves(types: Types, cores: bool) -> bool:
    """Whether the inputs stay in half precision in shared memory."""
    return cores and types.multiplies_halves


def held_bytes(types: Types, cores: bool) -> int:
    """The size of an input's elements in shared memory."""
    return 2 if holds_halves(types, cores) else types.register_bytes


def terms_per_step(types: Types, cores: bool) -> int:
    return _HALVES_PER_STEP if holds_halves(types, cores) else TERMS_PER_STEP


def warp_units(cores: bool) -> tuple[int, int]:
    """The least rows and columns of a warp: one instruction's tile, or one value for each lane."""
    return (16, 8) if cores else (8, 4)


def padded_pitch(length: int, along_first: bool, itemsize: int, by_tensor_cores: bool) -> int:
    """The distance between a tile's lines, which spreads those that a warp reads at once over all
    the banks. Tensor cores read single elements, but for halves, and all else reads vectors."""
    period = 2 * VECTOR_BYTES // itemsize
    if by_tensor_cores and itemsize > 2:
        period = 64 // itemsize if along_first else 8
    return round_up(length - period // 2, period) + period // 2


def result_run(group: Loops) -> int:
    """How many indices of a group it takes to go once along the result's fastest loop. It is 1 if
    that loop is long, or is not an early one of this group, which a tile's edge could split."""
    for at, loop in enumerate(group[:-1]):
        run = count(group[: at + 1])
        if loop.result == 1 and loop.size <= _LONGEST_SHORT_LOOP and run <= _LONGEST_RUN:
            return run
    return 1


def promising_shapes(
    nest: LoopNest, groups: tuple[Loops, Loops, Loops, Loops], splits: int, gpu: Gpu
) -> list[tuple[Shape, bool]]:
    """The shapes that are worth pricing, each with whether its blocks are too few to fill a GPU."""
    types, (batches, height, width, depth) = nest.types, map(count, groups)
    cores, windowed = gpu.multiplies_on_tensor_cores(types), is_windowed(nest.loops, LEFT)

    def best(runs: tuple[int, int], most: int) -> list[tuple[Shape, bool]]:
        found = []
        for shape in _shapes((height, width), runs, types, cores, windowed):
            blocks = batches * divide_up(height, shape[0]) * divide_up(width, shape[1]) * splits
            time = _rough_time(shape, blocks, depth / splits, types, gpu)
            found.append((time, shape, blocks <= 2 * gpu.multiprocessors))
        return [(shape, scarce) for _, shape, scarce in sorted(found)[:most]]

    runs = result_run(groups[1]), result_run(groups[2])
    return list(dict.fromkeys(best((1, 1), _SHAPES_PRICED) + best(runs, _WHOLE_RUN_SHAPES_PRICED)))


def _rough_time(shape: Shape, blocks: int, depth: float, types: Types, gpu: Gpu) -> float:
    """Microseconds for the busiest multiprocessor's loads and arithmetic, for a shortlist."""
    rows, columns, row_warps, column_warps = shape
    loads = (rows + columns) + (rows * column_warps + columns * row_warps) / 8
    products = rows * columns * types.instructions
    cores = gpu.multiplies_on_tensor_cores(types)
    arithmetic = products * _ROUGH_PRODUCT / (4 if holds_halves(types, cores) else 1)
    per_term = loads * held_bytes(types, cores) * _ROUGH_BYTE + arithmetic
    queued = divide_up(blocks, gpu.multiprocessors)
    return (queued + _ROUGH_IDLE) * (depth * per_term + _ROUGH_BLOCK)


@lru_cache(maxsize=256)
def _shapes(
    sizes: tuple[int, int], runs: tuple[int, int], types: Types, cores: bool, windowed: bool
) -> list[Shape]:
    """Shapes that fit a step with little waste, and whose sides are multiples of the `runs`."""
    # A warp's largest tile takes 64 registers a thread, or half of that to fit more warps.
    # On windows, whose terms take registers to locate, the half ran an eighth faster.
    largest = {
        4: ((32, 32),) if windowed else ((64, 32), (32, 32)),
        8: ((32, 32), (32, 16), *[(64, 32)] * cores),
        16: ((32, 16), (16, 16)),
    }
    shapes: dict[Shape, None] = {}
    for limits in product(_ROW_LIMITS, _COLUMN_LIMITS, largest[types.sum_bytes]):
        sides = map(_side, sizes, runs, limits[:2], limits[2], warp_units(cores))
        (rows, row_warps), (columns, column_warps) = sides
        lopsided = rows > 4 * columns < sizes[1] or columns > 2 * rows < sizes[0]
        if row_warps * column_warps <= _MOST_WARPS and not lopsided:
            shapes[rows, columns, row_warps, column_warps] = None
    return list(shapes)


def _side(size: int, run: int, limit: int, per_warp: int, unit: int) -> tuple[int, int]:
    """A tile's length near `limit`, and the warps along it."""
    even = divide_up(size, divide_up(size, limit))
    warps = divide_up(even, per_warp)
    if (length := round_up(even, warps * unit)) % run == 0:
        return length, warps
    period = lcm(run, unit)
    length = max(round(even / period), 1) * period
    fewest = divide_up(length, per_warp)
    return length, next(n for n in range(fewest, length + 1) if length % (n * unit) == 0)
