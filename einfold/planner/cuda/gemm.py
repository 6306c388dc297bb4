"""Steps for cuBLAS: strided, batched matrix products, with copies only where it cannot read."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from einfold.planner.cuda.cost import Gpu, beyond_cache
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
    count,
    divide_up,
    elements,
    merged,
    round_up,
)
from einfold.planner.dtypes import is_half
from einfold.planner.semiring import SUM_PRODUCT

SCRATCH_BYTES = 8 * 2**20
"""For cuBLAS's own partial sums. It may not allocate inside a graph."""

_LARGEST_SIZE = 2**31 - 1  # cuBLAS takes 32-bit sizes and leading dimensions.
_LEAST_TERMS = 2**24  # Below this its few microseconds of dispatch outweigh any gain.
_MOST_SERIAL_TERMS = 2**18  # In float32 a longer sum is split, to keep its digits.


class Gemm(NamedTuple):
    """A call of `cublasGemmStridedBatchedEx`. Each matrix has a stride of 1 along one axis."""

    types: Types
    batch: Loop
    rows: Loop
    columns: Loop
    terms: Loop
    tf32: bool
    splits: int
    """If more than 1, the batch is pieces of the sum, each with its own copy of the result."""

    @property
    def loops(self) -> Loops:
        return (self.batch, self.rows, self.columns, self.terms)

    @property
    def tensor_cores(self) -> bool:
        """Whether it multiplies in fewer than 32 bits."""
        return self.tf32 or is_half(self.types.left)

    def describe(self) -> str:
        words = f"cuBLAS {self.rows.size}x{self.columns.size}x{self.terms.size}"
        words += " in TF32" * self.tf32
        if self.splits > 1:
            return f"{words}, sum in {self.splits} pieces"
        return words + (f", {self.batch.size} times" if self.batch.size > 1 else "")


class Packing(NamedTuple):
    """A call, and the step's loops with the strides that it needs."""

    kernel: Gemm
    loops: Loops
    """In the step's order. A tensor whose strides or dtype differ from the step's is copied."""


def candidates(
    loops: Loops, types: Types, fixed: bool, precision: str, gpu: Gpu
) -> Iterator[Packing]:
    """Ways to hand a step to cuBLAS. Unless `fixed`, the result's strides may be changed."""
    if types.right is None or types.value.kind not in "fc" or count(loops) < _LEAST_TERMS:
        return
    if types.semiring != SUM_PRODUCT:
        return
    if types.left != types.right:
        types = types._replace(left=types.value, right=types.value)
    if types.left == types.value:
        types = types._replace(result=types.value)
    tf32 = precision == "tf32" and types.left.char in "fF"
    for copied in product((False, True), (False, True), (False, True) if fixed else (True,)):
        turns = (False, True) if types.left.char == "f" and not tf32 else (False,)
        for packed in {_repacked(loops, copied, fixed and not copied[2], n): 0 for n in turns}:
            for kernel in _calls(packed, types, tf32, not fixed or copied[2], gpu):
                yield Packing(kernel, packed)


def _groups(loops: Loops) -> tuple[list[int], ...]:
    """The positions of the batch, row, column and summed loops."""
    groups: tuple[list[int], ...] = ([], [], [], [])
    for at, loop in enumerate(loops):
        groups[3 if not loop.result else 1 if not loop.right else 0 if loop.left else 2].append(at)
    return groups


def _repacked(loops: Loops, copied: Sequence[bool], follows_result: bool, turns: bool) -> Loops:
    """The loops, with dense strides in each copied tensor, in the order of one that is not.

    A copy is quickest if it keeps its fastest label in the faster group. If it `turns`, it makes
    the terms the slower group instead, which float32 products prefer.
    """
    batch, rows, columns, terms = _groups(loops)
    kept = [side for side, copy in zip((LEFT, RIGHT), copied) if not copy]
    kept += [RESULT] * follows_result
    for group, sides in (
        (batch, (LEFT, RIGHT, RESULT)),
        (rows, (LEFT, RESULT)),
        (columns, (RIGHT, RESULT)),
        (terms, (LEFT, RIGHT)),
    ):
        leader = next((side for side in sides if side in kept), sides[0])
        group.sort(key=lambda at: abs(loops[at][leader]))
    strides = [list(loop[: RESULT + 1]) for loop in loops]
    for side, first, second in (
        (LEFT, rows, terms),
        (RIGHT, columns, terms),
        (RESULT, rows, columns),
    ):
        if copied[side - 1]:
            fastest = min(first + second, key=lambda at: abs(loops[at][side]), default=0)
            if fastest in second and (side == RESULT or not turns):
                first, second = second, first
            stride = 1
            for at in first + second + batch:
                strides[at][side] = stride
                stride *= loops[at].size
    return tuple(Loop(*fields) for fields in strides)


def _calls(loops: Loops, types: Types, tf32: bool, may_split: bool, gpu: Gpu) -> Iterator[Gemm]:
    batch, rows, columns, terms = (
        merged(by_stride([loops[at] for at in group], side))
        for group, side in zip(_groups(loops), (LEFT, LEFT, RIGHT, LEFT))
    )
    if not rows or not columns or len(terms) != 1:
        return
    # Rows or columns that do not merge can still be a batch, over which one input stays put.
    outer = merged(rows[1:] + columns[1:] + batch) or (Loop(1, 0, 0, 0),)
    row, column, term = rows[0], columns[0], terms[0]
    if len(outer) > 1 or min(outer[0]) < 0 or outer[0].size > _LARGEST_SIZE:
        return
    for side, first, second in ((LEFT, row, term), (RIGHT, column, term), (RESULT, row, column)):
        inner, other = (first, second) if first[side] == 1 else (second, first)
        if inner[side] != 1 or not inner.size <= other[side] <= _LARGEST_SIZE >= other.size:
            return
    if term.size <= _MOST_SERIAL_TERMS or types.value.char in "dD":
        yield Gemm(types, outer[0], row, column, term, tf32, 1)
    if outer[0].size > 1 or not may_split:
        return
    tiles = divide_up(row.size, 128) * divide_up(column.size, 128)
    least = max(gpu.multiprocessors // (2 * tiles), divide_up(term.size, _MOST_SERIAL_TERMS), 2)
    most = min(max(8 * gpu.multiprocessors // tiles, 2 * least), term.size // 256)
    for splits in range(least, most + 1):
        if term.size % splits == 0 and (tiles < gpu.multiprocessors or least > 2):
            piece = term.scaled(term.size // splits, 1)
            pieces = term.scaled(splits, piece.size)._replace(result=row.size * column.size)
            yield Gemm(types._replace(result=types.value), pieces, row, column, piece, tf32, splits)


class GemmRates(NamedTuple):
    """Microseconds, fitted like `cost.Rates`."""

    call: float
    multiply_add: float
    """For one multiprocessor."""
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


def rate_class(kernel: Gemm) -> str:
    if kernel.tensor_cores:
        return "tf32" if kernel.tf32 else "half"
    return "double" if kernel.types.value.char in "dD" else "single"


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
