"""Steps for cuBLAS: strided, batched matrix products, with copies only where it cannot read."""

from collections.abc import Container
from typing import NamedTuple

from einfold.planner.cuda.cost import Gpu, beyond_cache, copy_microseconds
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    VECTOR_BYTES,
    Loop,
    Loops,
    Types,
    alignment,
    by_stride,
    divide_up,
    elements,
    is_windowed,
    merged,
    reach,
    round_up,
)
from einfold.planner.cuda.nest import LoopNest
from einfold.planner.dtypes import is_half
from einfold.planner.semiring import SUM_PRODUCT

SCRATCH_BYTES = 8 * 2**20
"""cuBLAS keeps its partial sums here, because it may not allocate inside a graph."""

_LARGEST_SIZE = 2**31 - 1  # cuBLAS takes 32-bit sizes and leading dimensions.
_LEAST_TERMS = 2**24  # Below this its few microseconds of dispatch outweigh any gain.
_MOST_SERIAL_TERMS = 2**18  # In float32 a longer sum is split, to keep its digits.
_PIECE_TERMS = 128  # Starting a piece of a sum, and adding it to the others, take as long.
_LEAST_SIDE, _LEAST_TENSOR_CORE_SIDE = 48, 8  # On thinner matrices einfold's tiles are quicker.
_SUBSETS = [(), (1,), (2,), (3,), (1, 2), (1, 3), (2, 3), (1, 2, 3)]  # Of the three tensors.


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
    nest: LoopNest, fixed: bool, moving: Container[int], to_beat: float, gpu: Gpu
) -> Packing | None:
    """The way to hand a step to cuBLAS that copies least, if it takes under `to_beat` microseconds.
    Unless `fixed`, the result's strides may be changed. The `moving` inputs are copied anyway."""
    types, (_, rows, columns, terms) = nest.types, nest.sizes
    if nest.outputs * terms < _LEAST_TERMS or types.right is None or types.value.kind not in "fc":
        return None
    if types.left != types.right:
        types = types._replace(left=types.value, right=types.value)
    if types.left == types.value:
        types = types._replace(result=types.value)
    least_side = _LEAST_TENSOR_CORE_SIDE if types.tf32 else _LEAST_SIDE
    if types.semiring != SUM_PRODUCT or min(rows, columns, terms) < least_side:
        return None

    rates = RATES[rate_class(types)]
    arithmetic = nest.outputs * terms * types.instructions * rates.multiply_add
    if (least_microseconds := rates.call + arithmetic / gpu.multiprocessors) >= to_beat:
        return None

    copies = {side: copy_microseconds(2 * nest.nbytes[side]) for side in (LEFT, RIGHT, RESULT)}
    forced = {side for side in copies if side in moving or types[side] != nest.types[side]}
    forced |= {side for side in copies if nest.fastest[side][side] != 1}
    # In plain float32 cuBLAS is a little quicker on inputs that lie across the terms.
    gain = least_microseconds * (rates.along_terms - 1) * (rate_class(types) == "single")
    turned = {side for side in (LEFT, RIGHT) if gain > copies[side] / 4}
    forced |= {side for side in turned if not nest.fastest[side].result and gain > copies[side]}
    if not fixed:
        copies[RESULT] *= types.result != nest.types.result
        forced.add(RESULT)
    subsets = [{*forced, *more} for more in _SUBSETS if forced.isdisjoint(more)]
    best = None
    for copying, copied in sorted((sum([copies[n] for n in each]), [*each]) for each in subsets):
        if copying + least_microseconds >= to_beat:
            break
        if any(is_windowed(nest.loops, side) for side in copied if side != RESULT):
            continue  # A window is never unfolded in memory.
        loops = _repacked(nest.loops, copied, turned)
        if kernel := _call(loops, types, gpu):
            total = copying + microseconds(kernel, rates, gpu)
            if kernel.splits > 1:
                total += copy_microseconds(kernel.splits * nest.outputs * types.value.itemsize)
            if total < to_beat:
                best, to_beat = Packing(total, kernel, loops), total
            if (kernel.rows.size, kernel.columns.size) == (rows, columns):
                break  # More copies could not make the matrices larger.
    return best


def _groups(loops: Loops) -> tuple[list[int], ...]:
    """The positions of the batch, row, column and summed loops."""
    groups: tuple[list[int], ...] = ([], [], [], [])
    for at, loop in enumerate(loops):
        groups[3 if not loop.result else 1 if not loop.right else 0 if loop.left else 2].append(at)
    return groups


def _repacked(loops: Loops, copied: Container[int], turned: Container[int]) -> Loops:
    """The loops, with dense strides in each copied tensor, in the order of one that is not.

    A copy keeps its fastest label in the faster group, which makes it quickest. If it is `turned`,
    it makes the terms the slower group instead.
    """
    if not copied:
        return loops
    batch, rows, columns, terms = _groups(loops)
    for group, sides in (
        (batch, (LEFT, RIGHT, RESULT)),
        (rows, (LEFT, RESULT)),
        (columns, (RIGHT, RESULT)),
        (terms, (LEFT, RIGHT)),
    ):
        leader = next((side for side in sides if side not in copied), sides[0])
        group.sort(key=lambda at: abs(loops[at][leader]))
    strides = [list(loop[: RESULT + 1]) for loop in loops]
    for side, first, second in (
        (LEFT, rows, terms),
        (RIGHT, columns, terms),
        (RESULT, rows, columns),
    ):
        if side in copied:
            fastest = min(first + second, key=lambda at: abs(loops[at][side]), default=0)
            if fastest in second and side not in turned:
                first, second = second, first
            stride = 1
            for at in first + second + batch:
                strides[at][side] = stride
                stride *= loops[at].size
    return tuple(Loop(*fields) for fields in strides)


def _call(loops: Loops, types: Types, gpu: Gpu) -> Gemm | None:
    """The call for these strides, if cuBLAS can follow them."""
    batch, rows, columns, terms = (
        merged(by_stride([loops[at] for at in group], side))
        for group, side in zip(_groups(loops), (LEFT, LEFT, RIGHT, LEFT))
    )
    if not rows or not columns or len(terms) != 1:
        return None
    # Rows or columns that do not merge can still be a batch, over which one input stays put.
    outer = merged(rows[1:] + columns[1:] + batch) or (Loop(1, 0, 0, 0),)
    row, column, term = rows[0], columns[0], terms[0]
    if len(outer) > 1 or min(outer[0]) < 0 or outer[0].size > _LARGEST_SIZE:
        return None
    for side, first, second in ((LEFT, row, term), (RIGHT, column, term), (RESULT, row, column)):
        inner, other = (first, second) if first[side] == 1 else (second, first)
        if inner[side] != 1 or not inner.size <= other[side] <= _LARGEST_SIZE >= other.size:
            return None
    is_long = term.size > _MOST_SERIAL_TERMS and types.value.char in "fF"
    is_dense = row.size * column.size == 1 + reach((row, column), RESULT)
    if outer[0].size == 1 and is_dense and (splits := _splits(row, column, term, is_long, gpu)) > 1:
        piece = term.scaled(term.size // splits, 1)
        pieces = term.scaled(splits, piece.size)._replace(result=row.size * column.size)
        return Gemm(types._replace(result=types.value), pieces, row, column, piece, splits)
    return None if is_long else Gemm(types, outer[0], row, column, term, 1)


def _splits(row: Loop, column: Loop, term: Loop, is_long: bool, gpu: Gpu) -> int:
    """The number of equal pieces of a sum that fills the GPU's waves best."""
    tiles = divide_up(row.size, 128) * divide_up(column.size, 128)
    if tiles >= gpu.multiprocessors // 2 and not is_long:
        return 1
    least = divide_up(term.size, _MOST_SERIAL_TERMS) if is_long else 1
    most = min(max(8 * gpu.multiprocessors // tiles, 2 * least), term.size // 256)
    return min(
        (splits for splits in range(least, most + 1) if term.size % splits == 0),
        key=lambda n: divide_up(tiles * n, gpu.multiprocessors) * (term.size // n + _PIECE_TERMS),
        default=1,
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
        return "half" if is_half(types.left) else "tf32"
    return "double" if types.value.char in "dD" else "single"


def microseconds(kernel: Gemm, rates: GemmRates, gpu: Gpu) -> float:
    """The time of the better of two tile sizes, in whole waves over the multiprocessors."""
    types, loops = kernel.types, kernel.loops
    arithmetic = float("inf")
    for height, width, penalty in ((128, 128, 1.0), (128, 64, 1.08), (64, 64, 1.25), (32, 32, 2.2)):
        sides = sorted((kernel.rows.size, kernel.columns.size))
        tiles = kernel.batch.size * divide_up(sides[1], height) * divide_up(sides[0], width)
        terms = round_up(kernel.terms.size, 8) + rates.tile_overhead
        waves = divide_up(tiles, gpu.multiprocessors)
        arithmetic = min(arithmetic, waves * height * width * terms * penalty)
    arithmetic *= rates.multiply_add * (4 if types.value.kind == "c" else 1)
    vector = VECTOR_BYTES // types.left.itemsize
    if any(
        alignment([loop for loop in loops if loop[side] != 1], side, vector) < vector
        for side in (LEFT, RIGHT)
    ):
        arithmetic *= rates.unaligned
    arithmetic *= rates.along_terms ** ((kernel.terms.left == 1) + (kernel.terms.right == 1))
    nbytes = sum(elements(loops, side) * types.itemsize(side) for side in (LEFT, RIGHT, RESULT))
    memory = (beyond_cache(nbytes, gpu) + nbytes) / 2 * rates.memory_byte
    total: float = (arithmetic**2 + memory**2) ** 0.5
    return rates.call + total
