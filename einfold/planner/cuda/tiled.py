"""The tiled kernel: a matrix product that gathers strided operands into shared memory.

Each block copies tiles of both inputs, several ahead of the arithmetic, and writes its part of
the result through shared memory too. So all three tensors move in their own memory order.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, round_up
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
    count,
    footprint,
    leading,
    power_of_two_above,
    touched,
    vector_width,
)
from einfold.planner.cuda.nest import (
    LoopNest,
    are_rows_fastest,
    is_batch_fastest,
    least_splits,
    lies_along_first,
    rows_as_written,
    tile_orders,
)
from einfold.planner.cuda.tiles import (
    held_bytes,
    holds_halves,
    padded_pitch,
    promising_shapes,
    result_run,
    terms_per_step,
)
from einfold.planner.cuda.types import Types

_MOST_UNROLLED_INSTRUCTIONS = 5  # Per term. Longer code would outgrow the instruction cache.
_SPLIT_RUNS = 1.3  # The factor lost on stores if neighbouring tiles share runs of the result.
_WARPS_WANTED = 16  # Per multiprocessor, which leaves each thread 128 registers.
_FEWEST_WARPS = 12  # With fewer, one more block is worth its having fewer registers.


class Transfer(NamedTuple):
    """How a block copies one tile between a tensor and shared memory."""

    along_first: bool
    """Whether the tile is contiguous along its first axis: rows, or columns for the right input."""
    width: int
    """Elements per access."""
    lanes: int
    """Neighbouring threads that go along the contiguous axis."""
    pitch: int
    """Elements from one line of the tile to the next in shared memory, padding included."""
    lines: int


class Tiled(NamedTuple):
    """A launch of `tiled.cu`. Triples are for rows, columns and terms."""

    types: Types
    batch: Loops
    rows: Loops
    columns: Loops
    terms: Loops
    tensor_cores: bool
    tile: tuple[int, int, int]
    warps: tuple[int, int, int]
    transfers: tuple[Transfer, Transfer, Transfer]
    """There is one each for the left input, the right input and the result."""
    ahead: int
    """Tiles that are on their way while one is multiplied."""
    splits: int
    """How many blocks share a sum. If several, each writes its own copy of the result."""
    split_stride: int

    @property
    def loops(self) -> Loops:
        return self.batch + self.rows + self.columns + self.terms

    @property
    def threads(self) -> int:
        return WARP * self.warps[0] * self.warps[1] * self.warps[2]

    @property
    def blocks(self) -> int:
        tiles = divide_up(count(self.rows), self.tile[0])
        tiles *= divide_up(count(self.columns), self.tile[1])
        return tiles * count(self.batch) * self.splits

    @property
    def steps(self) -> int:
        """Tiles of terms per block."""
        return divide_up(count(self.terms), self.tile[2] * self.splits)

    @property
    def stages(self) -> int:
        return min(self.ahead + 1, self.steps)

    @property
    def shared_bytes(self) -> int:
        left, right, result = (transfer.pitch * transfer.lines for transfer in self.transfers)
        inputs = (left + right) * self.stages * held_bytes(self.types, self.tensor_cores)
        return max(inputs, result * self.warps[2] * self.types.register_bytes)

    @property
    def held_words(self) -> int:
        """The registers that each thread's sums take."""
        sums = self.tile[0] * self.tile[1] * self.warps[2] // self.threads
        return sums * self.types.sum_bytes // 4

    @property
    def resident_blocks(self) -> int:
        """How many blocks should fit a multiprocessor, which bounds the compiler's registers."""
        blocks = _WARPS_WANTED * WARP // self.threads // (1 + (self.held_words > 64))
        is_sparse = blocks * self.threads < _FEWEST_WARPS * WARP
        has_room = (blocks + 1) * self.threads * self.registers <= REGISTERS
        return max(blocks + (is_sparse and has_room), 1)

    @property
    def registers(self) -> int:
        """About how many a thread needs."""
        return min(int(40 + 1.5 * self.held_words), 255 if self.held_words > 64 else 128)

    @property
    def unroll(self) -> int:
        """Large tiles of sums leave no registers for the next step's inputs."""
        is_large = self.held_words > 32 and not self.tensor_cores
        is_long = self.types.instructions > _MOST_UNROLLED_INSTRUCTIONS
        terms = terms_per_step(self.types, self.tensor_cores) * self.warps[2]
        return 1 if is_large or is_long else self.tile[2] // terms

    @property
    def row_period(self) -> int:
        """How many rows apart the result's neighbours are."""
        return rows_as_written(self.rows, self.tile[0])[1] if self.transfers[2].along_first else 1

    @property
    def batch_first(self) -> bool:
        return is_batch_fastest(self.batch, self.types)

    @property
    def rows_first(self) -> bool:
        return are_rows_fastest(
            self.transfers[2].along_first, count(self.columns), count(self.terms)
        )


def candidates(nest: LoopNest, splits: int, gpu: Gpu) -> Iterator[Tiled]:
    """Ways to run a product with each sum split among `splits` blocks."""
    if splits < least_splits(nest, 1, True):
        return
    types, groups = nest.types, tile_orders(nest)
    depth = count(groups[3])
    cores, split_stride = gpu.multiplies_on_tensor_cores(types), nest.outputs * (splits > 1)
    for shape, scarce in promising_shapes(nest, groups, splits, gpu):
        warps = shape[2] * shape[3]
        for term_warps, terms_held, ahead in _depths(
            divide_up(depth, splits), warps, scarce, types, cores
        ):
            tile = (*shape[:2], terms_held)
            transfers = _transfers(
                groups, split_stride, tile, WARP * warps * term_warps, types, cores
            )
            kernel = Tiled(
                types,
                *groups,
                cores,
                tile,
                (*shape[2:], term_warps),
                transfers,
                ahead,
                splits,
                split_stride,
            )
            if kernel.shared_bytes <= gpu.shared_bytes:
                yield kernel


def _depths(
    depth: int, warps: int, scarce: bool, types: Types, cores: bool
) -> set[tuple[int, int, int]]:
    """Choices of the warps that share a tile's terms, those terms, and the tiles copied ahead."""
    choices = set()
    line, per_step = LINE_BYTES // held_bytes(types, cores), terms_per_step(types, cores)
    for total in (4, 8) if scarce else (4,):
        sharers = min(max(total // warps, 1), power_of_two_above(depth / 4 / per_step))
        unit = per_step * sharers
        for limit in (line, 2 * line) if scarce or line < 32 else (line // 2, line):
            limit = max(limit, unit * (limit // (2 * per_step) if scarce else 1))
            steps = divide_up(depth, limit)
            terms = round_up(divide_up(depth, steps) if steps <= 8 else limit, unit)
            choices.add((sharers, terms, min(3 if scarce else 2, divide_up(depth, terms))))
    return choices


def _transfers(
    groups: tuple[Loops, Loops, Loops, Loops],
    split_stride: int,
    tile: tuple[int, int, int],
    threads: int,
    types: Types,
    cores: bool,
) -> tuple[Transfer, Transfer, Transfer]:
    batch, rows, columns, terms = groups
    written, period = rows_as_written(rows, tile[0])
    # Rows that are written in another order than they are held go one at a time.
    outer = (*batch, Loop(2, 0, 0, split_stride if period == 1 else 1))
    return (
        _transfer(LEFT, rows, terms, batch, tile[0], tile[2], threads, types, cores),
        _transfer(RIGHT, columns, terms, batch, tile[1], tile[2], threads, types, cores),
        _transfer(RESULT, written, columns, outer, tile[0], tile[1], threads, types, cores),
    )


@lru_cache(maxsize=1024)
def _transfer(
    side: int,
    first: Loops,
    second: Loops,
    outer: Loops,
    first_size: int,
    second_size: int,
    threads: int,
    types: Types,
    cores: bool,
) -> Transfer:
    itemsize, cores = types.itemsize(side), cores and side != RESULT
    value_bytes = held_bytes(types, cores)
    along_first = lies_along_first(first, second, side)
    inner, other = (first, second) if along_first else (second, first)
    length, lines = (first_size, second_size) if along_first else (second_size, first_size)
    vector = VECTOR_BYTES // value_bytes
    width = gcd(vector_width(inner, other + outer, side, itemsize), length, vector)
    # Lanes leave the inner axis where the tensor's memory does.
    run = count(loop for loop in inner if abs(loop[side]) <= abs(other[0][side]))
    lanes = length // width
    if 0 < run * itemsize < LINE_BYTES and run < length:
        lanes = max(run // width, 1)
    lanes = divide_up(lanes, divide_up(lanes, threads))
    pitch = padded_pitch(length, along_first, value_bytes, cores)
    return Transfer(along_first, width, lanes, pitch, lines)


@lru_cache(maxsize=1024)
def _traffic(
    side: int,
    first: Loops,
    second: Loops,
    transfer: Transfer,
    length: int,
    threads: int,
    itemsize: int,
) -> tuple[float, float, float]:
    """The sectors, cache wavefronts and accesses per thread that one tile's copy takes."""
    inner, other = (first, second) if transfer.along_first else (second, first)
    lanes = min(transfer.lanes, WARP)
    warp = leading(inner, lanes * transfer.width) + leading(other, WARP / lanes)
    accesses = divide_up(length // transfer.width, transfer.lanes)
    accesses *= divide_up(transfer.lines, threads // transfer.lanes)
    requests = length * transfer.lines / transfer.width / WARP
    if side == RESULT or transfer.width * itemsize == VECTOR_BYTES:  # These skip the first cache.
        sectors = requests * touched(warp, side, itemsize, SECTOR_BYTES)
    else:
        box = leading(inner, length) + leading(other, transfer.lines)
        sectors = touched(box, side, itemsize, SECTOR_BYTES)
    return sectors, requests * touched(warp, side, itemsize, LINE_BYTES), accesses


def work(kernel: Tiled, gpu: Gpu) -> Work:
    types, steps, threads, loops = kernel.types, kernel.steps, kernel.threads, kernel.loops
    rows, columns, terms = kernel.tile
    read = written = wavefronts = instructions = nbytes = 0.0
    for side, transfer, first, second, sizes in (
        (LEFT, kernel.transfers[0], kernel.rows, kernel.terms, (terms, rows)),
        (RIGHT, kernel.transfers[1], kernel.columns, kernel.terms, (terms, columns)),
        (
            RESULT,
            kernel.transfers[2],
            rows_as_written(kernel.rows, rows)[0],
            kernel.columns,
            (columns, rows),
        ),
    ):
        itemsize = types.itemsize(side)
        length = sizes[transfer.along_first]
        sectors, lines, accesses = _traffic(
            side, first, second, transfer, length, threads, itemsize
        )
        repeats = kernel.warps[2] if side == RESULT else steps
        read += sectors * steps * (side != RESULT)
        written += sectors * (side == RESULT)
        wavefronts += lines * (1 if side == RESULT else steps)
        instructions += accesses * (5 * repeats + 2 * (len(first) + len(second)))
        nbytes += footprint(loops, side) * itemsize * (kernel.splits if side == RESULT else 1)

    if rows % result_run(kernel.rows) or columns % result_run(kernel.columns):
        written *= _SPLIT_RUNS

    words = types.register_bytes // 4
    warp_rows, warp_columns = rows // kernel.warps[0], columns // kernel.warps[1]
    warp_terms = terms * steps / kernel.warps[2]
    held = warp_rows * warp_columns / WARP
    products = held * warp_terms * types.instructions
    if holds_halves(types, kernel.tensor_cores):
        cycles = (warp_rows + warp_columns) * warp_terms / WARP / 2
        loads, issued = cycles / 3, products / 16
        products /= 4  # They take a quarter of the time of TF32's.
    elif kernel.tensor_cores:
        loads = (warp_rows + warp_columns) * warp_terms / WARP
        cycles, issued = loads * words, products / 4  # One `mma` keeps a scheduler for 4 turns.
    else:
        vector = VECTOR_BYTES // types.register_bytes
        loads = sum(
            values / (gcd(values, vector) if transfer.along_first else vector) * warp_terms
            for values, transfer in zip((warp_rows // 8, warp_columns // 4), kernel.transfers)
        )
        cycles, issued = loads * 2, products
    staged = held * words * 2
    is_slow = types.value.real_bytes == 8 and not kernel.tensor_cores
    return Work(
        memory_bytes=beyond_cache(nbytes, gpu),
        blocks=kernel.blocks,
        threads=threads,
        shared_bytes=kernel.shared_bytes,
        registers=kernel.registers,
        sectors_read=read,
        sectors_written=written,
        wavefronts=wavefronts,
        shared_cycles=(cycles + staged) * threads / WARP,
        instructions=40 + instructions + loads + issued + held + 10 * steps,
        arithmetic=products * threads * (2 if is_slow else 1),
        round_trips=1 + (steps - 1) / (kernel.ahead + 1),
        barriers=steps + 2,
    )
