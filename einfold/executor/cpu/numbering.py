"""Each kernel's number, by which a program finds its address in a table, and dtypes as numbers."""

from functools import cache
from typing import NamedTuple

from einfold.options import CHOICES
from einfold.planner.cpu.machine import KINDS, MOST_COLUMNS, MOST_ROWS, PACK_METHODS, Isa
from einfold.planner.cpu.nest import Storage
from einfold.planner.dtypes import FLOAT8, DType, read_dtype
from einfold.planner.semiring import Semiring

CONVERTED = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *FLOAT8,
)
"""The dtypes that packing can convert. A `Storage`'s conversion counts them from 1."""
_TILES, _PACKS = len(KINDS) * MOST_ROWS * MOST_COLUMNS, 2 * len(PACK_METHODS)
KERNEL_COUNT = _TILES + _PACKS * (1 + len(CONVERTED))


class Family(NamedTuple):
    """What the kernels in one table are for."""

    isa: Isa
    dtype: DType
    """Of the arithmetic."""
    semiring: Semiring


def tile_number(kind: str, height: int, width: int) -> int:
    return (KINDS.index(kind) * MOST_ROWS + height - 1) * MOST_COLUMNS + width - 1


def pack_number(method: str, inward: bool, conversion: int) -> int:
    return _TILES + conversion * _PACKS + inward * len(PACK_METHODS) + PACK_METHODS.index(method)


def numbers_of(conversion: int) -> range:
    """The packs of one conversion or, for 0, the tiles and the packs that convert nothing."""
    end = _TILES + (conversion + 1) * _PACKS
    return range(end - _PACKS if conversion else 0, end)


@cache
def storage_of(stored: DType, working: DType, is_conjugated: bool = False) -> Storage:
    are_integers = stored.kind in "iu" and working.kind in "iu"
    keeps_bits = stored.itemsize == working.itemsize if are_integers else stored == working
    conversion = 0 if keeps_bits else 1 + CONVERTED.index(stored.name)
    return Storage(stored.itemsize, conversion, is_conjugated)


def promotion_word(dtype: DType | None, casting: str) -> int | None:
    """The options `dtype` and `casting` as a word of a pattern, if the kernels have that dtype."""
    if dtype is not None and not (dtype.isnative and dtype.name in CONVERTED):
        return None
    number = 0 if dtype is None else 1 + CONVERTED.index(dtype.name)
    return number * len(CHOICES["casting"]) + CHOICES["casting"].index(casting)


def read_promotion(word: int) -> tuple[DType | None, str]:
    number, rule = divmod(word, len(CHOICES["casting"]))
    return read_dtype(CONVERTED[number - 1]) if number else None, CHOICES["casting"][rule]


def symbol(number: int) -> str:
    """A kernel's name in an object file."""
    return f"kernel_{number}"
