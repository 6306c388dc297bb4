"""The direct kernel: each thread reads its terms straight from memory into a tile of registers.

It suits every step that reuses little: elementwise and outer products, copies, matrix-vector
products, long batches of small matrices, and long sums, which it splits over threads and blocks.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import isqrt
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.cost import DIRECT_RATES, Gpu, Work, beyond_cache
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
    alignment,
    by_stride,
    count,
    cut,
    elements,
    footprint,
    leading,
    merged,
    power_of_two_above,
    take,
    touched,
)
from einfold.planner.cuda.nest import (
    LoopNest,
    least_splits,
    may_replace,
    output_lanes,
    output_orders,
    term_orders,
)
from einfold.planner.cuda.sliding import slides
from einfold.planner.cuda.types import Types

_THREADS = 256
_TILES = ((1, 1), (2, 2), (4, 1), (1, 4), (4, 4), (1, 16), (2, 8))  # Rows and columns per thread.
_MOST_TILE_BYTES = 256  # A quarter of a thread's registers.
_MOST_PARTIAL_BYTES = 32 * 1024  # Of the 48 KiB of shared memory that a kernel can declare.
_BYTES_IN_FLIGHT = 128  # Per thread. With 1,000 threads, twice a multiprocessor's latency x rate.
_PLAIN_TERMS = 32  # A longer sum in float32 is added up in chunks, to keep its digits.
_MOST_SLIDING_BYTES = 512  # For sums and the left input, of a thread's 1,020 in registers.
_MOST_SLIDING_INSTRUCTIONS = 800  # Longer code takes tenths of a second more to compile.

_Grouping = tuple[Loops, Loops, Loops, Loops]
"""A kernel's `outputs`, `tile`, `terms` and `tile_terms`."""


class Direct(NamedTuple):
    """A launch of `direct.cu`. Together its four groups of loops are the step's."""

    types: Types
    outputs: Loops
    """These loops are spread over the threads."""
    terms: Loops
    """These are shared out among `sum_threads` times `splits` threads."""
    tile: Loops
    """The outputs of one thread."""
    tile_terms: Loops
    """The terms that it adds to them in one step."""
    threads: int
    output_lanes: int
    """How many neighbouring threads have different outputs, before the first that shares one."""
    sum_threads: int
    splits: int
    """How many blocks share a sum. If several, each writes its own copy of the result."""
    split_stride: int

    @property
    def loops(self) -> Loops:
        return self.outputs + self.terms + self.tile + self.tile_terms

    @property
    def blocks(self) -> int:
        return divide_up(count(self.outputs), self.threads // self.sum_threads) * self.splits

    @property
    def shared_bytes(self) -> int:
        """The shared memory for the partial sums of warps that share outputs."""
        if self.output_lanes * self.sum_threads <= WARP:
            return 0
        values = count(self.tile) * self.threads // WARP * self.output_lanes
        return values * self.types.sum_bytes

    @property
    def steps(self) -> int:
        """Iterations of each thread's loop over `terms`."""
        return divide_up(count(self.terms), self.sum_threads * self.splits)

    @property
    def loads(self) -> int:
        """Elements that a thread reads in one step."""
        inner = self.tile + self.tile_terms
        return footprint(inner, LEFT) + (footprint(inner, RIGHT) if self.types.right else 0)

    @property
    def unroll(self) -> int:
        steps = _BYTES_IN_FLIGHT // (self.loads * self.types.register_bytes)
        return min(max(steps, 2), max(self.steps, 1))

    @property
    def chunk(self) -> int:
        """Steps that are added up apart from the running total, or 0 if there is no need."""
        if not self.types.loses_digits or self.steps * count(self.tile_terms) <= _PLAIN_TERMS:
            return 0
        return divide_up(isqrt(self.steps // count(self.tile_terms)) + 1, self.unroll) * self.unroll

    def width(self, side: int) -> int:
        """How many elements a thread moves at once, if the tensor starts on a vector's boundary."""
        loops = (*self.outputs, *self.terms, Loop(self.splits, 0, 0, self.split_stride))
        most = alignment(loops, side, VECTOR_BYTES // (self.types.itemsize(side) or VECTOR_BYTES))
        return _vector_width(self.tile + self.tile_terms, side, most)


def candidates(nest: LoopNest, splits: int, gpu: Gpu) -> Iterator[Direct]:
    """Ways to run a step with each sum split among `splits` blocks."""
    types, split_stride = nest.types, nest.outputs * (splits > 1)
    groupings = (*_groupings(nest), *_sliding_groupings(nest.kept, nest.groups[3], types))
    for spread, tile, terms, tile_terms in dict.fromkeys(groupings):
        if not may_replace(spread + tile, nest.kept, types):
            continue
        for lanes, sum_threads in _sharings(spread, terms, splits, gpu):
            threads = _block_size(count(spread) * sum_threads * splits, lanes * sum_threads, gpu)
            kernel = Direct(
                *(types, spread, terms, tile, tile_terms),
                *(threads, lanes, sum_threads, splits, split_stride),
            )
            keeps_digits = splits >= least_splits(nest, sum_threads * count(tile_terms), False)
            if keeps_digits and kernel.shared_bytes <= _MOST_PARTIAL_BYTES:
                yield kernel


def _groupings(nest: LoopNest) -> Iterator[_Grouping]:
    types = nest.types
    tilings = dict.fromkeys(
        _tiled_outputs(order, shape, vectors, types, bool(nest.groups[3]))
        for order in output_orders(nest)
        for shape in _TILES
        for vectors in (False, True)
    )
    for (spread, tile), (terms, tile_terms) in product(tilings, _unrolled_terms(nest)):
        tile_bytes = count(tile) * types.sum_bytes
        if tile_bytes * count(tile_terms) > 4 * _MOST_TILE_BYTES:
            terms, tile_terms = merged(tile_terms + terms), ()
        if tile_bytes <= _MOST_TILE_BYTES:
            yield spread, tile, terms, tile_terms


def _sliding_groupings(kept: Loops, summed: Loops, types: Types) -> Iterator[_Grouping]:
    for slide, columns, vectors in product(slides(kept, summed), (1, 4, 8), (False, True)):
        spread, tile = _tiled_outputs(slide.outputs, (1, columns), vectors, types, False)
        tile = merged(by_stride(tile + slide.neighbours, RESULT))
        inner = tile + slide.taps
        held = count(tile) + footprint(inner, LEFT)
        is_short = count(inner) * types.instructions <= _MOST_SLIDING_INSTRUCTIONS
        if is_short and held * types.register_bytes <= _MOST_SLIDING_BYTES:
            yield spread, tile, slide.terms, slide.taps


def _tiled_outputs(
    order: Loops, shape: tuple[int, int], vectors: bool, types: Types, sums: bool
) -> tuple[Loops, Loops]:
    """Share the kept loops between the threads and each thread's tile."""
    rest, tile = list(order), list[Loop]()
    width = min(VECTOR_BYTES // types.left.itemsize, 8)
    if vectors and rest and not rest[0].overlap and 1 in (rest[0].left, rest[0].result):
        width = min(width, rest[0].size & -rest[0].size)
        inner, rest[0] = cut(rest[0], width)
        tile.append(inner)
    for group, wanted in ((1, shape[0]), (2, shape[1])):
        if not vectors or shape[0] == shape[1] or not sums:
            wanted = divide_up(wanted, count(n for n in tile if n.group == group))
        _move_to_tile(rest, tile, group, wanted)
    if shape == (4, 1) and not any(loop.group == 1 for loop in order):
        _move_to_tile(rest, tile, 0, shape[0])
    return _columns_early(merged(rest)), merged(by_stride(tile, RESULT))


def _move_to_tile(rest: list[Loop], tile: list[Loop], group: int, most: int) -> None:
    """Take up to about `most` indices from the slowest loops, so that warps stay contiguous."""
    for at in reversed(range(len(rest))):
        loop = rest[at]
        if most < 2 or loop.group != group or loop.overlap:
            continue
        if loop.size <= most + most // 2:
            tile.append(rest.pop(at))
        elif loop.size % most == 0 or loop.size >= WARP * most:
            # Far apart, and overlapping in the middle if they must.
            step = loop.size // most
            step -= step % WARP if step > WARP * WARP * most else 0
            tile.append(loop.scaled(most, step))
            rest[at] = loop.scaled(loop.size - (most - 1) * step, 1)
        else:
            inner, rest[at] = cut(loop, divide_up(loop.size, divide_up(loop.size, most)))
            tile.append(inner)
        most //= tile[-1].size


def _columns_early(spread: Loops) -> Loops:
    """Let neighbouring blocks share their part of a large left input while it is cached."""
    if elements(spread, LEFT) < _THREADS**2:
        return spread
    head, rest = take(spread, _THREADS * 4)
    return merged(head + tuple(sorted(rest, key=lambda loop: bool(loop.left))))


def _unrolled_terms(nest: LoopNest) -> dict[tuple[Loops, Loops], None]:
    """Orders for the sum, each as the loops that threads share and those that each unrolls."""
    width = min(VECTOR_BYTES // nest.types.left.itemsize, 8)
    choices: list[tuple[Loops, Loops]] = []
    for order in term_orders(nest):
        if count(order) <= 8:
            choices.append(((), order))
            continue
        first, unrolled = order[0], list[Loop]()
        rest = list(order)
        if first.left == 1:
            inner, rest[0] = cut(first, min(width, first.size & -first.size))
            unrolled.append(inner)
        # Every digit of the index costs a division per step, which unrolled digits share.
        while len(rest) > 2 and count(unrolled) * rest[-1].size <= 8:
            unrolled.append(rest.pop())
        choices.append((merged(rest), merged(unrolled)))
    return dict.fromkeys(choices)


def _sharings(spread: Loops, terms: Loops, splits: int, gpu: Gpu) -> set[tuple[int, int]]:
    """Choices of `output_lanes` and `sum_threads`."""
    outputs, length = count(spread) * splits, count(terms) / splits
    if length <= 1:
        return {(1, 1)}
    lanes = output_lanes(spread, terms)
    filling = power_of_two_above(min(gpu.multiprocessors * 4 * _THREADS / outputs, length))
    most = min(_THREADS // lanes, power_of_two_above(length))
    wanted = {1, WARP // lanes, max(8 // lanes, 1), filling, max(filling // 4, 1)}
    wanted.add(most if splits > 1 else 1)
    return {(lanes if min(n, most) > 1 else 1, min(n, most)) for n in wanted}


def _block_size(threads: int, least: int, gpu: Gpu) -> int:
    """Smaller blocks spread a small launch over more multiprocessors."""
    return min(max(power_of_two_above(threads / gpu.multiprocessors / 2), 64, least), _THREADS)


def least_microseconds(kernel: Direct, gpu: Gpu) -> float:
    """A bound under the price of `work`, which is far quicker to find."""
    rates, steps, loads = DIRECT_RATES, kernel.steps, kernel.loads
    queued = divide_up(kernel.blocks, gpu.multiprocessors)
    lines = loads * steps * kernel.threads / WARP / (VECTOR_BYTES // kernel.types.left.itemsize)
    products = count(kernel.tile + kernel.tile_terms) * steps * kernel.threads
    busy = max(rates.block, lines * rates.wavefront, products * rates.arithmetic) * queued
    return rates.launch + max(busy, steps / kernel.unroll * rates.round_trip)


def work(kernel: Direct, gpu: Gpu) -> Work:
    types, steps, unroll, loops = kernel.types, kernel.steps, kernel.unroll, kernel.loops
    tile, threads, sum_threads = kernel.tile, kernel.threads, kernel.sum_threads
    inner = tile + kernel.tile_terms
    warp_terms = min(sum_threads, WARP // kernel.output_lanes)
    warp = leading(kernel.outputs, WARP // warp_terms) + leading(kernel.terms, warp_terms)
    block = leading(kernel.outputs, threads // sum_threads) + [(n.size, n) for n in inner]
    block += leading(kernel.terms, sum_threads * (unroll if kernel.splits == 1 else 1))
    repeats = steps / (unroll if kernel.splits == 1 else 1)

    read = wavefronts = accesses = nbytes = 0.0
    for side in (LEFT, RIGHT) if types.right else (LEFT,):
        itemsize = types.itemsize(side)
        requests = footprint(inner, side) / kernel.width(side) * steps
        accesses += requests
        wavefronts += requests * touched(warp, side, itemsize, LINE_BYTES)
        read += touched(block, side, itemsize, SECTOR_BYTES) * repeats
        nbytes += footprint(loops, side) * itemsize
    itemsize = types.result.itemsize
    width = kernel.width(RESULT)
    stores = count(tile) / width
    # Stores go straight through the first-level cache, so only a warp's own lanes share sectors.
    written = stores * touched(warp, RESULT, itemsize, SECTOR_BYTES)
    written *= threads / WARP * warp_terms / sum_threads
    nbytes += elements(loops, RESULT) * itemsize * kernel.splits

    words = types.sum_bytes // 4
    products = count(inner) * steps * types.instructions
    shuffles = count(tile) * words * (warp_terms.bit_length() - 1)
    gathers = count(tile) * sum_threads // warp_terms if kernel.shared_bytes else 0
    decoding = 6 * (len(kernel.outputs) + steps * max(len(kernel.terms) - 0.7, 0))
    return Work(
        memory_bytes=beyond_cache(nbytes, gpu),
        blocks=kernel.blocks,
        threads=threads,
        shared_bytes=kernel.shared_bytes,
        registers=min(24 + words * (count(tile) + min(kernel.loads * unroll, 24)), 255),
        sectors_read=read,
        sectors_written=written,
        wavefronts=(wavefronts + stores) * threads / WARP,
        shared_cycles=shuffles * threads / WARP + gathers * words,
        instructions=20 + products + accesses + stores + 2 * (shuffles + gathers) + decoding,
        arithmetic=products * threads * (2 if types.value.real_bytes == 8 else 1),
        round_trips=divide_up(steps, unroll),
        barriers=warp_terms.bit_length() - 1 + 2 * bool(gathers),
    )


@lru_cache(maxsize=256)
def _vector_width(loops: Loops, side: int, most: int) -> int:
    """How many of a thread's elements the compiler can move with one instruction."""
    run = 1
    for loop in by_stride(loops, side):
        if loop[side] == run:
            run *= loop.size
        elif loop[side]:
            most = alignment((loop,), side, most)
    return min(most, run & -run)
