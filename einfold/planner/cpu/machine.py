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

from functools import cache
from typing import NamedTuple

from einfold.planner.dtypes import DType
from einfold.planner.semiring import SUM_PRODUCT, Semiring

KINDS = ("outer", "lanes", "stream", "dot", "scalar")
MOST_WORKERS = 256
CYCLES_WORTH_THE_GIL = 20_000  # A shorter run keeps it, and uses no workers.
CYCLES_WORTH_WAKING = 40_000  # Waking a sleeping worker costs the caller several microseconds.
RECYCLED_BYTES = 2**29  # How much of freed results' memory is kept for later ones.
CACHE_LINE = 64  # Bytes. No vector is wider.
_MOST_LANES = 32  # A square of vectors should about fit the registers, to be transposed.
_MOST_SHUFFLED_LANES = 16  # A `Window` has a byte for each.
MOST_ROWS = 8  # Each row of a tile holds one of x86's 15 address registers.
_MOST_COLUMNS = 4


class Isa(NamedTuple):
    """An instruction set, and what its multiply-add stands for."""

    name: str
    vector_bytes: int
    registers: int
    free_masks: bool
    """Whether loading part of a vector costs no more than loading all of it."""
    llvm_cpu: str = ""
    llvm_features: str = ""
    semiring: Semiring = SUM_PRODUCT

    def lanes(self, dtype: DType) -> int:
        """The elements in a vector."""
        return min(self.vector_bytes // dtype.itemsize, _MOST_LANES)


AVX512 = Isa("avx512", 64, 32, True, "x86-64-v4", "-prefer-256-bit")
AVX2 = Isa("avx2", 32, 16, False, "x86-64-v3")
NEON = Isa("neon", 16, 32, False)
GENERIC = Isa("generic", 16, 16, False)


class Machine(NamedTuple):
    """What a schedule is made for."""

    isa: Isa
    cache_bytes: int
    """The largest cache that a core has to itself."""
    workers: int


@cache
def tile_shapes(isa: Isa, dtype: DType, kind: str) -> tuple[tuple[int, int], ...]:
    """The heights and widths of the tiles of one kind."""
    if kind in ("stream", "scalar"):
        return (1, 1), (1, _MOST_COLUMNS)
    parts = 2 if dtype.kind == "c" else 1
    # Integers and other semirings are limited by their arithmetic, so fewer shapes do as well.
    heights = widths = [1, 2, 4]
    if isa.semiring.add == "logaddexp":  # Each term takes an exponential, so loads do not count.
        heights, widths = [1, 2], [1, 2]
    elif kind != "dot" and dtype.kind in "fc" and isa.semiring == SUM_PRODUCT:
        widths = list(range(1, _MOST_COLUMNS + 1))
        heights = list(range(1, MOST_ROWS + 1)) if kind == "outer" else widths
    return tuple(
        (height, width)
        for width in widths
        for height in heights
        # The sums, the right factors and one left factor all stay in registers.
        if height * width * parts + width + parts <= isa.registers
    )


def term_cycles(semiring: Semiring) -> float:
    """The cycles that one vector of terms takes, at two instructions a cycle."""
    return {"add": 1, "logaddexp": 24}.get(semiring.add, 3) / 2


def pack_methods(isa: Isa, lanes: int, inward: bool) -> tuple[str, ...]:
    """The ways to pack a block, or to unpack it; see `executor.cpu.kernels.packs`."""
    can_shuffle = inward and isa.free_masks and lanes <= _MOST_SHUFFLED_LANES
    return ("copy", "transpose", "gather") + ("shuffle",) * can_shuffle


def tile_name(kind: str, height: int, width: int) -> str:
    return f"{kind}_{height}x{width}"


def pack_name(method: str, inward: bool) -> str:
    return f"{'pack' if inward else 'unpack'}_{method}"
