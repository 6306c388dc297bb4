"""The processor as lowering sees it, and the family of kernels that is compiled for it.

The kinds of tile differ in which labels their vectors run along:

| kind   | vectors along     | the left factor is | suits                                       |
|--------|-------------------|--------------------|---------------------------------------------|
| outer  | columns           | broadcast          | matrix and outer products, scaling          |
| lanes  | batch             | a vector           | long batches of small products              |
| stream | batch and columns | a vector           | elementwise products and their sums         |
| dot    | summed            | a vector           | long sums into few results                  |
| scalar | nothing           | one number         | steps too small or too scattered for others |
"""

from typing import NamedTuple

import numpy as np

from einfold.planner.dtypes import DType
from einfold.planner.semiring import SUM_PRODUCT, Semiring

KINDS = ("outer", "lanes", "stream", "dot", "scalar")
PACK_METHODS = ("copy", "transpose", "gather", "shuffle")
"""The ways to pack a block, or to unpack it; see `executor.cpu.kernels.packs`."""
MOST_WORKERS = 256
CYCLES_WORTH_THE_GIL = 20_000  # A shorter run keeps it, and uses no workers.
CYCLES_WORTH_WAKING = 40_000  # Waking a sleeping worker costs the caller several microseconds.
BYTES_WORTH_RECYCLING = 2**17  # Switching allocators takes a third of a microsecond.
RECYCLED_BYTES = 2**29  # How much of freed results' memory is kept for later ones.
CACHE_LINE = 64  # Bytes. No vector is wider.
_MOST_LANES = 32  # A square of vectors should about fit the registers, to be transposed.
_MOST_SHUFFLED_LANES = 16  # A `Shuffle` has a byte for each.
MOST_ROWS = 8  # Each row of a tile holds one of x86's 15 address registers.
MOST_COLUMNS = 4
DOT_WAYS = 4
"""Small dot tiles keep this many separate sums, so their table has a multiple of it."""
SUM_PRODUCT_CYCLES = 0.5  # For one vector of terms, at two instructions a cycle.
_TERM_CYCLES = {"add": SUM_PRODUCT_CYCLES, "maximum": 1.5, "minimum": 1.5, "logaddexp": 12.0}


class Isa(NamedTuple):
    """An instruction set."""

    name: str
    vector_bytes: int
    registers: int
    free_masks: bool
    """Whether loading part of a vector costs no more than loading all of it."""
    llvm_cpu: str = ""
    llvm_features: str = ""

    def lanes(self, dtype: DType) -> int:
        """The elements in a vector."""
        return min(self.vector_bytes // dtype.itemsize, _MOST_LANES)


AVX512 = Isa("avx512", 64, 32, True, "x86-64-v4", "-prefer-256-bit")
AVX2 = Isa("avx2", 32, 16, False, "x86-64-v3")
NEON = Isa("neon", 16, 32, False)
GENERIC = Isa("generic", 16, 16, False)
ISAS = {isa.name: isa for isa in (AVX512, AVX2, NEON, GENERIC)}


class Machine(NamedTuple):
    """What a schedule is made for: a processor, working in one dtype and one semiring."""

    cache_bytes: int
    """The largest cache that a core has to itself."""
    workers: int
    registers: int
    lanes: int
    itemsize: int
    """Of the arithmetic."""
    parts: int
    """The real numbers in an element."""
    is_inexact: bool
    term_cycles: float
    """What one vector of terms takes."""
    longest_side: int
    """Of a tile whose sides are powers of two."""
    has_all_shapes: bool
    """Whether tiles other than dot tiles come in every shape that fits the registers."""
    has_free_masks: bool
    can_shuffle: bool
    one: int
    """A word that is filled with the semiring's one."""


def machine_of(
    isa: Isa, working: DType, semiring: Semiring, cache_bytes: int, workers: int
) -> Machine:
    lanes, is_inexact = isa.lanes(working), working.kind in "fc"
    ones = np.full(8, semiring.one, working).real.copy()
    return Machine(
        cache_bytes=cache_bytes,
        workers=workers,
        registers=isa.registers,
        lanes=lanes,
        itemsize=working.itemsize,
        parts=working.itemsize // ones.itemsize,
        is_inexact=is_inexact,
        term_cycles=_TERM_CYCLES[semiring.add],
        # Where each term takes an exponential, loads do not count.
        longest_side=2 if semiring.add == "logaddexp" else 4,
        # Integers and other semirings are limited by their arithmetic, so fewer shapes do as well.
        has_all_shapes=is_inexact and semiring == SUM_PRODUCT,
        has_free_masks=isa.free_masks,
        can_shuffle=isa.free_masks and lanes <= _MOST_SHUFFLED_LANES,
        one=int(ones.view(np.int64)[0]),
    )


def tallest_tile(kind: str, machine: Machine, width: int, rows: int) -> int:
    """The height of the tallest tile of this width within `rows`, or 0 if none has the width."""
    if kind in ("stream", "scalar"):
        return 1 if width in (1, MOST_COLUMNS) else 0
    # The sums, the right factors and one left factor all stay in registers.
    height = min(rows, (machine.registers - width - machine.parts) // (width * machine.parts))
    if machine.has_all_shapes and kind != "dot":
        return min(height, MOST_ROWS if kind == "outer" else MOST_COLUMNS)
    if width > machine.longest_side or width.bit_count() > 1:
        return 0
    return 1 << min(height, machine.longest_side).bit_length() >> 1
