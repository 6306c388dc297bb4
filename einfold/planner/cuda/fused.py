"""The fused kernel, which takes each tile of a chain through all its steps in shared memory.

One by one, the steps would read and write the whole of the large tensor each time. With no steps it
is a copy that transposes through shared memory.
"""

from collections.abc import Iterator, Sequence
from math import fsum
from typing import NamedTuple

from einfold.planner.cuda.chain import Chain, chain_of, moved_bytes, tilings
from einfold.planner.cuda.cost import REGISTERS, Gpu, Work, beyond_cache
from einfold.planner.cuda.fused_steps import FusedStep, Layout, bank_conflicts, step_work, steps_on
from einfold.planner.cuda.loops import (
    LEFT,
    LINE_BYTES,
    RESULT,
    RIGHT,
    SECTOR_BYTES,
    WARP,
    Loop,
    Loops,
    by_stride,
    count,
    leading,
    merged,
    touched,
    vector_width,
)
from einfold.planner.cuda.nest import LoopNest
from einfold.planner.cuda.types import Types

# The threads of a block, and the most bytes of a tile, whose sums must fit their registers.
_SIZES = ((128, 2**14), (128, 2**15), (256, 2**15), (512, 2**16))
_LEAST_BYTES = 2**20  # A smaller tensor has too few tiles to fill a GPU.
_MOST_MATRIX_BYTES = 2**16
_MOST_HELD_WORDS = 64
_REGISTERS_PER_THREAD = 128


class Fused(NamedTuple):
    """A launch of `fused.cu`."""

    types: Types
    tiles: Loops
    loads: Loops
    """They lead from the input, on their left, to shared memory."""
    steps: tuple[FusedStep, ...]
    stores: Loops
    """They lead from shared memory to the result."""
    threads: int
    incoming_size: int
    working_size: int
    """The most elements that a tile takes in shared memory, before the first step and after it."""
    moved_bytes: float
    """What a tile costs in global memory."""
    gpu: Gpu

    @property
    def shared_bytes(self) -> int:
        matrices = sum(step.matrix_size for step in self.steps)
        return (self.incoming_size + self.working_size + matrices) * self.types.register_bytes

    @property
    def resident_blocks(self) -> int:
        by_registers = REGISTERS // (_REGISTERS_PER_THREAD * self.threads)
        return min(self.gpu.shared_bytes // (self.shared_bytes + 1024), by_registers)

    @property
    def blocks(self) -> int:
        return min(count(self.tiles), self.gpu.multiprocessors * self.resident_blocks)

    def width(self, side: int) -> int:
        """Elements per access to the input or the result."""
        loops, in_shared = (self.loads, RESULT) if side == LEFT else (self.stores, LEFT)
        return min(
            vector_width(loops, self.tiles, side, self.types.itemsize(side)),
            vector_width(loops, (), in_shared, self.types.register_bytes),
        )


def takes(nest: LoopNest) -> bool:
    """Whether a step multiplies a large tensor by a small matrix."""
    return (
        nest.types.right is not None
        and not nest.groups[0]
        and all(loop.left or (loop.right and loop.result) for loop in nest.loops)
        and nest.nbytes[RIGHT] <= _MOST_MATRIX_BYTES
        and max(nest.nbytes[LEFT], nest.nbytes[RESULT]) >= _LEAST_BYTES
    )


def transposing(nest: LoopNest, gpu: Gpu) -> Fused | None:
    """The kernel for a step that copies a tensor into another order, if that is too large for the
    cache. Long runs are then all that counts, so it has the largest size of tile."""
    is_copy = nest.types.right is None and all(loop.left and loop.result for loop in nest.loops)
    if (
        not is_copy
        or nest.fastest[LEFT] == nest.fastest[RESULT]
        or nest.nbytes[0] < gpu.cache_bytes
    ):
        return None
    if nest.types.left.is_converted_to(nest.types.value):
        return None  # It could not be copied to shared memory in the background.
    kernels = candidates([nest], gpu)
    return min(kernels, key=lambda n: (-n.threads, count(n.tiles) * n.moved_bytes), default=None)


def candidates(nests: Sequence[LoopNest], gpu: Gpu) -> Iterator[Fused]:
    """A kernel for each size of tile that can hold the labels of a chain of steps."""
    chain = chain_of(nests)
    sum_bytes = chain.types.sum_bytes
    for threads, most_bytes in _SIZES:
        for tile, tiles in tilings(chain, most_bytes // sum_bytes):
            steps, layouts = steps_on(tile, threads, gpu)
            kernel = _kernel(tile, tiles, steps, layouts, threads, gpu)
            is_held = all(step.held * sum_bytes <= 4 * _MOST_HELD_WORDS for step in steps)
            if kernel.resident_blocks and is_held:
                yield kernel


def _kernel(
    tile: Chain,
    tiles: Loops,
    steps: list[FusedStep],
    layouts: list[Layout],
    threads: int,
    gpu: Gpu,
) -> Fused:
    sizes, first, last = tile.sizes, layouts[0].strides, layouts[-1].strides
    loads = (Loop(sizes[n], stride, 0, first[n]) for n, stride in tile.left.items())
    stores = (Loop(sizes[n], last[n], 0, stride) for n, stride in tile.result.items())
    return Fused(
        tile.types,
        tiles,
        merged(by_stride(loads, LEFT)),
        tuple(steps),
        merged(by_stride(stores, RESULT)),
        threads,
        layouts[0].size,
        max((layout.size for layout in layouts[1:]), default=0),
        moved_bytes(tile),
        gpu,
    )


def work(kernel: Fused, gpu: Gpu) -> Work:
    """A tile counts as a block."""
    types, threads, tiles = kernel.types, kernel.threads, count(kernel.tiles)
    instructions, cycles, products = map(fsum, zip((0, 0, 0), *map(step_work, kernel.steps)))
    words, sectors, wavefronts = types.register_bytes // 4, [], 0.0
    for side, in_shared, loops in ((LEFT, RESULT, kernel.loads), (RESULT, LEFT, kernel.stores)):
        width, itemsize = kernel.width(side), types.itemsize(side)
        requests, warp = count(loops) / width / WARP, leading(loops, WARP * width)
        sectors.append(requests * touched(warp, side, itemsize, SECTOR_BYTES))
        wavefronts += requests * touched(warp, side, itemsize, LINE_BYTES)
        instructions += requests * WARP / threads * (2 + len(loops))
        cycles += count(loops) / threads * words * bank_conflicts(loops, in_shared, width, words)
    return Work(
        memory_bytes=beyond_cache(tiles * kernel.moved_bytes, gpu),
        blocks=tiles,
        threads=threads,
        shared_bytes=kernel.shared_bytes,
        registers=_REGISTERS_PER_THREAD,
        sectors_read=sectors[0],
        sectors_written=sectors[1],
        wavefronts=wavefronts,
        shared_cycles=cycles * threads / WARP,
        instructions=instructions,
        arithmetic=products * threads,
        round_trips=1,
        barriers=2 * len(kernel.steps) + 1,
    )
