"""Each kernel's number, by which a program finds its address in a table."""

from typing import NamedTuple

from einfold.planner.cpu.machine import KINDS, MOST_COLUMNS, MOST_ROWS, PACK_METHODS, Isa
from einfold.planner.dtypes import DType
from einfold.planner.semiring import Semiring

_TILES = len(KINDS) * MOST_ROWS * MOST_COLUMNS
KERNEL_COUNT = _TILES + 4 * len(PACK_METHODS)


class Family(NamedTuple):
    """What the kernels in one table are for."""

    isa: Isa
    dtype: DType
    semiring: Semiring


def tile_number(kind: str, height: int, width: int) -> int:
    return (KINDS.index(kind) * MOST_ROWS + height - 1) * MOST_COLUMNS + width - 1


def pack_number(method: str, inward: bool, converts: bool) -> int:
    """One that `converts` reads or writes half precision."""
    return _TILES + (2 * converts + inward) * len(PACK_METHODS) + PACK_METHODS.index(method)


def symbol(number: int) -> str:
    """A kernel's name in an object file."""
    return f"kernel_{number}"
