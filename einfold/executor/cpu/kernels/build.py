"""From the kernels' emitters to machine code."""

from collections.abc import Collection
from itertools import product

from llvmlite import ir

from einfold.executor.cpu.emit import assemble, new_module
from einfold.executor.cpu.kernels.packs import Pack
from einfold.executor.cpu.kernels.tiles import Tile
from einfold.executor.cpu.numbering import CONVERTED, Family, numbers_of, pack_number, tile_number
from einfold.planner.cpu.machine import (
    ISAS,
    KINDS,
    MOST_COLUMNS,
    MOST_ROWS,
    PACK_METHODS,
    machine_of,
    tallest_tile,
)
from einfold.planner.dtypes import is_float8, read_dtype, working_dtype
from einfold.planner.semiring import SEMIRINGS


def build(isa: str, dtype: str, semiring: str, conversion: str) -> bytes:
    """An object file with a family, given by its names, or with the packs of one conversion."""
    family = Family(ISAS[isa], read_dtype(dtype), SEMIRINGS[semiring])
    return build_some(family, numbers_of(int(conversion)))


def build_some(family: Family, numbers: Collection[int]) -> bytes:
    module = new_module()
    module.isa = family.isa
    _emit(module, family, numbers)
    return assemble(module, family.isa.llvm_cpu, family.isa.llvm_features)


def _emit(module: ir.Module, family: Family, numbers: Collection[int]) -> None:
    machine = machine_of(*family, cache_bytes=0, workers=0)
    for kind in KINDS:
        for width in range(1, MOST_COLUMNS + 1):
            for height in range(1, MOST_ROWS + 1):
                exists = tallest_tile(kind, machine, width, height) == height
                if exists and tile_number(kind, height, width) in numbers:
                    Tile(module, family, kind, height, width)
    for conversion, name in enumerate((family.dtype.name, *CONVERTED)):
        for method, inward in product(PACK_METHODS, (True, False)):
            if pack_number(method, inward, conversion) in numbers:
                stored = read_dtype(name)
                shuffles = inward and machine.can_shuffle and (machine.parts == 1 or not conversion)
                is_written = working_dtype(stored) == family.dtype and not is_float8(stored)
                if (method != "shuffle" or shuffles) and (inward or is_written):
                    Pack(module, family, stored, method, inward, conversion)
