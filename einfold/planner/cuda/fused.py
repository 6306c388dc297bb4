"""The fused kernel, which takes each tile of a chain through all its steps in shared memory.

One by one, the steps would read and write the whole of the large tensor each time. With no steps it
is a copy that transposes through shared memory.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import fsum, gcd, prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cuda.chain import Chain, chain_of, moved_bytes, stages, tilings
from einfold.planner.cuda.cost import REGISTERS, Gpu, Work, beyond_cache
from einfold.planner.cuda.loops import (
    LEFT,
    LINE_BYTES,
    RESULT,
    RIGHT,
    SECTOR_BYTES,
    VECTOR_BYTES,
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
from einfold.planner.cuda.tiles import TERMS_PER_STEP, padded_pitch, warp_units
from einfold.planner.cuda.types import Types
from einfold.planner.lowering import Strides, dense_strides

# The threads of a block, and the most bytes of a tile, whose sums must fit their registers.
_SIZES = ((128, 2**14), (128, 2**15), (256, 2**15), (512, 2**16))
_LEAST_BYTES = 2**20  # A smaller tensor has too few tiles to fill a GPU.
_MOST_MATRIX_BYTES = 2**16
_MOST_HELD_WORDS = 64
_REGISTERS_PER_THREAD = 128
_MOST_UNROLLED_PRODUCTS = 512


class FusedStep(NamedTuple):
    """Its loops' result strides lead to the places from which the next step reads."""

    types: Types
    rows: Loops
    columns: Loops
    terms: Loops
    tensor_cores: bool
    tile: tuple[int, int, int]
    """The rows, columns and terms, rounded up to what its warps cover."""
    warps: tuple[int, int]
    """Along the rows and along the columns."""

    def pitch(self, side: int) -> int:
        """Elements from one term to the next in the tile, for `LEFT`, or in the matrix."""
        length = self.tile[side - LEFT]
        return padded_pitch(length, True, self.types.register_bytes, self.tensor_cores)

    @property
    def matrix_size(self) -> int:
        return self.pitch(RIGHT) * self.tile[2]

    @property
    def held(self) -> int:
        """The sums of one thread."""
        return self.tile[0] * self.tile[1] // (WARP * prod(self.warps))

    @property
    def unroll(self) -> int:
        products = self.held * self.types.instructions * TERMS_PER_STEP
        return max(min(_MOST_UNROLLED_PRODUCTS // products, self.tile[2] // TERMS_PER_STEP), 1)

    @property
    def width(self) -> int:
        """How many neighbouring rows are also neighbours for the next step."""
        return vector_width(self.rows, self.columns, RESULT, self.types.register_bytes)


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
            steps, layouts = _steps(tile, threads, gpu) if tile.steps else ([], [_padded(tile)])
            kernel = _kernel(tile, tiles, steps, layouts, threads, gpu)
            is_held = all(step.held * sum_bytes <= 4 * _MOST_HELD_WORDS for step in steps)
            if kernel.resident_blocks and is_held:
                yield kernel


class _Layout(NamedTuple):
    """A tile in shared memory."""

    strides: Strides
    size: int


def _kernel(
    tile: Chain,
    tiles: Loops,
    steps: list[FusedStep],
    layouts: list[_Layout],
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


def _steps(tile: Chain, threads: int, gpu: Gpu) -> tuple[list[FusedStep], list[_Layout]]:
    """The steps, with the tile's layout before each and after the last. It has a line per term."""
    sizes, steps, groups, layouts = tile.sizes, [], [], []
    for labels, step in zip(stages(tile), tile.steps):
        rows = [label for label in labels if label not in step.summed]
        terms = [label for label in labels if label in step.summed]
        sides = [prod(sizes[label] for label in group) for group in (rows, step.made, terms)]
        steps.append(covered := _covered(step.types, sides, threads // WARP, gpu))
        groups.append((rows, terms))
        layouts.append(_in_lines(rows, terms, covered.pitch(LEFT), covered.tile[2], sizes))
    made = sorted(step.made, key=lambda label: abs(tile.result[label]))
    pitch = padded_pitch(sides[0], True, tile.types.register_bytes, False)
    layouts.append(_in_lines(rows, made, pitch, sides[1], sizes))

    for at, (step, (rows, terms), (target, _)) in enumerate(zip(tile.steps, groups, layouts[1:])):
        columns = (Loop(sizes[n], 0, stride, target[n]) for n, stride in step.made.items())
        steps[at] = steps[at]._replace(
            rows=merged(Loop(sizes[n], 0, 0, target[n]) for n in rows),
            columns=merged(by_stride(columns, RESULT)),
            terms=merged(Loop(sizes[n], 0, step.summed[n], 0) for n in terms),
        )
    return steps, layouts


def _padded(tile: Chain) -> _Layout:
    """A copy's tile in its input's order, with a new line at each step of the result's fastest."""
    (labels,) = stages(tile)
    at = max(labels.index(min(labels, key=lambda label: abs(tile.result[label]))), 1)
    length, lines = (prod(tile.sizes[n] for n in part) for part in (labels[:at], labels[at:]))
    pitch = padded_pitch(length, True, tile.types.register_bytes, False)
    return _in_lines(labels[:at], labels[at:], pitch, lines, tile.sizes)


def _in_lines(
    along: list[int], across: list[int], pitch: int, lines: int, sizes: Mapping[int, int]
) -> _Layout:
    """Both lists of labels start with the fastest."""
    between = {label: n * pitch for label, n in dense_strides(across[::-1], sizes).items()}
    return _Layout(dense_strides(along[::-1], sizes) | between, pitch * lines)


def _covered(types: Types, sides: Sequence[int], warps: int, gpu: Gpu) -> FusedStep:
    """A step without its loops, on the grid of warps that covers it quickest."""
    (rows, columns, terms), cores = sides, gpu.multiplies_on_tensor_cores(types)
    row_unit, column_unit = warp_units(cores)
    steps = []
    for across in (1 << power for power in range(warps.bit_length())):
        height, width = (
            round_up(rows, warps // across * row_unit),
            round_up(columns, across * column_unit),
        )
        tile = height, width, round_up(terms, TERMS_PER_STEP)
        steps.append(FusedStep(types, (), (), (), cores, tile, (warps // across, across)))
    return min(steps, key=lambda step: _issued(step)[0] + 2 * _issued(step)[1])


def _issued(step: FusedStep) -> tuple[float, float, float]:
    """A thread's instructions, its warp's cycles of shared memory, and its real multiply-adds."""
    (rows, columns, terms), types = step.tile, step.types
    sides, words = (rows // step.warps[0], columns // step.warps[1]), types.register_bytes // 4
    products = step.held * terms * types.instructions
    if step.tensor_cores:
        loads = sum(sides) * terms / WARP
        cycles, issued, stores = loads * words, products / 4, step.held
    else:
        vector = VECTOR_BYTES // types.register_bytes
        held = sides[0] // 8, sides[1] // 4
        loads = terms * sum(values / gcd(values, vector) for values in held)
        cycles, issued, stores = 2 * loads, products, step.held // gcd(held[0], step.width)
    is_slow = types.value.real_bytes == 8 and not step.tensor_cores
    staged = step.held * words * _bank_conflicts(step.rows, RESULT, step.width, words)
    return loads + issued + 4 * stores, cycles + staged, products * (1 + is_slow)


def _bank_conflicts(loops: Loops, side: int, width: int, words: int) -> float:
    """How many times as long as it must a warp takes to move vectors along these loops."""
    lanes, offsets = WARP // (width * words), [0]
    for loop in loops:
        wanted = range(min(loop.size, divide_up(lanes * width, len(offsets))))
        offsets = [offset + n * loop[side] for n in wanted for offset in offsets]
    banks = Counter(offset * words % WARP for offset in offsets[: lanes * width : width])
    return max(banks.values())


def work(kernel: Fused, gpu: Gpu) -> Work:
    """A tile counts as a block."""
    types, threads, tiles = kernel.types, kernel.threads, count(kernel.tiles)
    instructions, cycles, products = map(fsum, zip((0, 0, 0), *map(_issued, kernel.steps)))
    words, sectors, wavefronts = types.register_bytes // 4, [], 0.0
    for side, in_shared, loops in ((LEFT, RESULT, kernel.loads), (RESULT, LEFT, kernel.stores)):
        width, itemsize = kernel.width(side), types.itemsize(side)
        requests, warp = count(loops) / width / WARP, leading(loops, WARP * width)
        sectors.append(requests * touched(warp, side, itemsize, SECTOR_BYTES))
        wavefronts += requests * touched(warp, side, itemsize, LINE_BYTES)
        instructions += requests * WARP / threads * (2 + len(loops))
        cycles += count(loops) / threads * words * _bank_conflicts(loops, in_shared, width, words)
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
