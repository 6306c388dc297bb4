"""Steps for cuBLAS: strided, batched matrix products, with copies only where it cannot read."""

from collections.abc import Sequence
from itertools import combinations
from math import inf, sqrt
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cuda.cost import Gpu, beyond_cache, copy_microseconds
from einfold.planner.cuda.general import General, choose
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    VECTOR_BYTES,
    Loop,
    Loops,
    alignment,
    by_stride,
    elements,
    is_windowed,
    merged,
    reach,
    with_dense,
)
from einfold.planner.cuda.nest import LoopNest, nest_of
from einfold.planner.cuda.types import Types

SCRATCH_BYTES = 8 * 2**20
"""cuBLAS keeps its partial sums here, because it may not allocate inside a graph."""

_LARGEST_SIZE = 2**31 - 1  # cuBLAS takes 32-bit sizes and leading dimensions.
_LEAST_TERMS = 2**24  # Below this its few microseconds of dispatch outweigh any gain.
_MOST_SERIAL_TERMS = 2**18  # In float32 a longer sum is split, to keep its digits.
_PIECE_TERMS = 128  # Starting a piece of a sum, and adding it to the others, take as long.
_LEAST_SIDE, _LEAST_TENSOR_CORE_SIDE = 48, 8  # On thinner matrices einfold's tiles are quicker.
_SIDES = (LEFT, RIGHT, RESULT)
_SUBSETS = [sides for length in range(4) for sides in combinations(_SIDES, length)]
_ONCE = Loop(1, 0, 0, 0)


class Gemm(NamedTuple):
    """A call of `cublasGemmStridedBatchedEx`. Each matrix has a stride of 1 along one axis."""

    types: Types
    batch: Loop
    rows: Loop
    columns: Loop
    terms: Loop
    splits: int
    """If more than 1, the batch is pieces of the sum, each with its own copy of the result."""

    @property
    def loops(self) -> Loops:
        return (self.batch, self.rows, self.columns, self.terms)

    def as_general(self, gpu: Gpu) -> General:
        """The same launch on a general kernel."""
        nest = nest_of(merged(self.loops), self.types)
        return General(nest, choose(nest, gpu)._replace(splits=1))

    def describe(self) -> str:
        words = f"cuBLAS {self.rows.size}x{self.columns.size}x{self.terms.size}"
        words += " in TF32" * (rate_class(self.types) == "tf32")
        if self.splits > 1:
            return f"{words}, sum in {self.splits} pieces"
        return words + (f", {self.batch.size} times" if self.batch.size > 1 else "")


class Packing(NamedTuple):
    """A call, and the step's loops with the strides that it needs."""

    microseconds: float
    """The time includes the copies."""
    kernel: Gemm
    loops: Loops
    """They are in the step's order. A tensor is copied if its strides or dtype have changed."""


def packing_for(
    nest: LoopNest, fixed: bool, moving: Sequence[int], to_beat: float, gpu: Gpu
) -> Packing | None:
    """The way to hand a step to cuBLAS that copies least, if it takes under `to_beat` microseconds.
    Unless `fixed`, the result's strides may be changed. The `moving` inputs are copied anyway."""
    types, (_, rows, columns, terms) = nest.types, nest.sizes
    is_large = nest.outputs * terms >= _LEAST_TERMS and types.right is not None
    least_side = _LEAST_TENSOR_CORE_SIDE if types.tf32 else _LEAST_SIDE
    is_thin = min(rows, columns, terms) * (2 if types.value.kind == "c" else 1) < least_side
    if not is_large or is_thin or not types.value.is_inexact or not types.is_sum_product:
        return None
    if not types.multiplies_halves:
        types = types._replace(left=types.value, right=types.value)
    if types.left == types.value:
        types = types._replace(result=types.value)
    rates = RATES[rate_class(types)]
    arithmetic = nest.outputs * terms * _real_products(types) * rates.multiply_add
    least = rates.call + arithmetic / gpu.multiprocessors
    if least >= to_beat:
        return None

    # In plain float32 cuBLAS is a little quicker on inputs that lie across the terms.
    gain = least * (rates.along_terms - 1) * (rate_class(types) == "single")
    copies = [copy_microseconds(2 * nbytes) for nbytes in nest.nbytes]
    turned = [side for side in (LEFT, RIGHT) if gain > copies[side] / 4]
    forced = [
        side
        for side in _SIDES
        if side in moving
        or types.stored(side) != nest.types.stored(side)
        or nest.fastest[side][side] != 1
        or (side in turned and not nest.fastest[side].result and gain > copies[side])
        or (side == RESULT and not fixed)
    ]
    if not fixed and types.result == nest.types.result:
        copies[RESULT] = 0.0
    best: Packing | None = None
    for copied in sorted(_SUBSETS, key=lambda sides: _total(copies, sides)):
        copying = _total(copies, copied)
        if copying + least >= to_beat:
            break
        # A window is never unfolded in memory.
        unfolds = any(is_windowed(nest.loops, side) for side in copied if side != RESULT)
        if unfolds or not all(side in copied for side in forced):
            continue
        loops = _repacked(nest.loops, copied, turned)
        kernel = _call(loops, types, gpu)
        if kernel is None:
            continue
        total = copying + microseconds(kernel, rates, gpu)
        if kernel.splits > 1:
            total += copy_microseconds(kernel.splits * nest.outputs * types.value.itemsize)
        if total < to_beat:
            best, to_beat = Packing(total, kernel, loops), total
        if (kernel.rows.size, kernel.columns.size) == (rows, columns):
            break  # More copies could not make the matrices larger.
    return best


def _total(copies: list[float], sides: Sequence[int]) -> float:
    total = 0.0
    for side in sides:
        total += copies[side]
    return total


def _repacked(loops: Loops, copied: Sequence[int], turned: Sequence[int]) -> Loops:
    """The loops, with dense strides in each copied tensor, in the order of one that is not.

    A copy keeps its fastest label in the faster group, which makes it quickest. If it is `turned`,
    it makes the terms the slower group instead.
    """
    batch = _positions(loops, 0, (LEFT, RIGHT, RESULT), copied)
    rows = _positions(loops, 1, (LEFT, RESULT), copied)
    columns = _positions(loops, 2, (RIGHT, RESULT), copied)
    terms = _positions(loops, 3, (LEFT, RIGHT), copied)
    packed = loops
    for side in copied:
        first, second = ((rows, terms), (columns, terms), (rows, columns))[side - LEFT]
        fastest = min(first + second, key=lambda at: abs(loops[at][side]))
        if fastest in second and side not in turned:
            first, second = second, first
        packed = with_dense(packed, side, first + second + batch)
    return packed


def _positions(loops: Loops, group: int, sides: Sequence[int], copied: Sequence[int]) -> list[int]:
    """Where a group's loops are, in the order of the first of its tensors that is not copied."""
    leader = min(sides, key=lambda side: side in copied)
    positions = [at for at, loop in enumerate(loops) if loop.group == group]
    return sorted(positions, key=lambda at: abs(loops[at][leader]))


def _call(loops: Loops, types: Types, gpu: Gpu) -> Gemm | None:
    """The call for these strides, if cuBLAS can follow them."""
    batch, rows, columns, terms = [
        merged(by_stride([loop for loop in loops if loop.group == group], side))
        for group, side in enumerate((LEFT, LEFT, RIGHT, LEFT))
    ]
    if not rows or not columns or len(terms) != 1:
        return None
    # Rows or columns that do not merge can still be a batch, over which one input stays put.
    rows, columns = _unit_stride_first(rows), _unit_stride_first(columns)
    outers = merged(rows[1:] + columns[1:] + batch)
    outer, row, column, term = outers[0] if outers else _ONCE, rows[0], columns[0], terms[0]
    runs_forward = min(outer.left, outer.right, outer.result) >= 0
    if len(outers) > 1 or not runs_forward or outer.size > _LARGEST_SIZE:
        return None
    for side, first, second in ((LEFT, row, term), (RIGHT, column, term), (RESULT, row, column)):
        inner, other = (first, second) if first[side] == 1 else (second, first)
        if inner[side] != 1 or not inner.size <= other[side] <= _LARGEST_SIZE >= other.size:
            return None
    is_long = term.size > _MOST_SERIAL_TERMS and types.value.real_bytes == 4
    is_dense = row.size * column.size == 1 + reach((row, column), RESULT)
    splits = _splits(row, column, term, is_long, gpu) if outer.size == 1 and is_dense else 1
    if splits > 1:
        piece = term.scaled(term.size // splits, 1)
        pieces = term.scaled(splits, piece.size)._replace(result=row.size * column.size)
        return Gemm(types.for_partial_sums(), pieces, row, column, piece, splits)
    return None if is_long else Gemm(types, outer, row, column, term, 1)


def _unit_stride_first(loops: Loops) -> Loops:
    """The result's fastest loop must belong to the matrix, and not to the batch."""
    return tuple(sorted(loops, key=lambda loop: loop.result != 1))


def _splits(row: Loop, column: Loop, term: Loop, is_long: bool, gpu: Gpu) -> int:
    """The number of equal pieces of a sum that fills the GPU's waves best."""
    tiles = divide_up(row.size, 128) * divide_up(column.size, 128)
    if tiles >= gpu.multiprocessors // 2 and not is_long:
        return 1
    least = divide_up(term.size, _MOST_SERIAL_TERMS) if is_long else 1
    wave = 2 * gpu.multiprocessors  # Each takes two tiles at once.
    most = min(max(8 * wave // tiles, 2 * least), term.size // 256)
    return min(
        [splits for splits in range(least, most + 1) if term.size % splits == 0] or [1],
        key=lambda n: divide_up(tiles * n, wave) * (term.size // n + _PIECE_TERMS),
    )


class GemmRates(NamedTuple):
    """Microseconds, fitted like `cost.Rates`."""

    call: float
    multiply_add: float
    """This one is for a single multiprocessor."""
    tile_overhead: float
    """A tile's start and end, as a number of terms."""
    memory_byte: float
    unaligned: float
    """The factor lost when it cannot load vectors."""
    along_terms: float
    """The factor lost for each input that is contiguous along the terms."""


RATES = {
    "single": GemmRates(3.87, 4.76e-6, 17.1, 4.0e-7, 1.03, 1.03),
    "double": GemmRates(2.12, 3.5e-6, 63.2, 2.8e-7, 1.24, 1.05),
    "tf32": GemmRates(2.4, 6.0e-7, 96.0, 3.6e-7, 2.5, 1.0),
    "half": GemmRates(2.42, 2.5e-7, 148.0, 3.6e-7, 5.0, 1.0),
}


def rate_class(types: Types) -> str:
    if types.tf32:
        return "half" if types.left.itemsize == 2 else "tf32"
    return "double" if types.value.real_bytes == 8 else "single"


def _real_products(types: Types) -> float:
    """The time of a multiply-add over that of a real one. In complex64 it was measured."""
    return 3.2 if types.value.name == "complex64" else types.instructions


def microseconds(kernel: Gemm, rates: GemmRates, gpu: Gpu) -> float:
    """The time of the better of two tile sizes, in whole waves over the multiprocessors."""
    types, loops = kernel.types, kernel.loops
    arithmetic = inf
    for height, width, penalty in ((128, 128, 1.0), (128, 64, 1.08), (64, 64, 1.25), (32, 32, 2.2)):
        sides = sorted((kernel.rows.size, kernel.columns.size))
        tiles = kernel.batch.size * divide_up(sides[1], height) * divide_up(sides[0], width)
        terms = round_up(kernel.terms.size, 8) + rates.tile_overhead
        waves = divide_up(tiles, gpu.multiprocessors)
        arithmetic = min(arithmetic, waves * height * width * terms * penalty)
    arithmetic *= rates.multiply_add * _real_products(types)
    vector = VECTOR_BYTES // types.left.itemsize
    if any(
        alignment([loop for loop in loops if loop[side] != 1], side, vector) < vector
        for side in (LEFT, RIGHT)
    ):
        arithmetic *= rates.unaligned
    arithmetic *= rates.along_terms ** ((kernel.terms.left == 1) + (kernel.terms.right == 1))
    nbytes = sum(elements(loops, side) * types.itemsize(side) for side in (LEFT, RIGHT, RESULT))
    memory = (beyond_cache(nbytes, gpu) + nbytes) / 2 * rates.memory_byte
    return rates.call + sqrt(arithmetic * arithmetic + memory * memory)
