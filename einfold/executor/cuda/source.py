"""A kernel's source, and the families of general kernels, which are fitted only to a dtype."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from einfold.executor.cuda.definitions import (
    arithmetic,
    constant_definitions,
    index_types,
    stored_type,
    unit,
)
from einfold.planner.cuda import general, merging, repair, rescale
from einfold.planner.cuda.arguments import FEW_LOOPS
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.general import TileShape
from einfold.planner.cuda.lower import MOST_ADDRESSES
from einfold.planner.cuda.tiles import holds_halves
from einfold.planner.cuda.types import Number, Types
from einfold.planner.semiring import Semiring

FEW_ADDRESSES = 16
"""Arguments cost time by the byte, so most launches take a list of addresses this short."""
ADDRESS_THREADS = 128

_MOST_LOOPS = 60  # They fill the 4 KiB that arguments may take. No step with more could finish.
_CHUNK = 64  # Terms that a general kernel adds up apart from the running total.
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Source(NamedTuple):
    """A template from kernels/, and the definitions that go before it."""

    template: str
    definitions: str
    shared_bytes: int = 0
    """The most dynamic shared memory that a launch asks for."""
    is_general: bool = True
    """Whether it serves every shape."""
    threads: int = 0
    """The size of a block, for a member of a family."""

    def text(self) -> str:
        shared = "".join(map(read_kernel, ("hardware.cuh", "numbers.cuh", "semirings.cuh")))
        return f"{shared}\n{self.definitions}\n{read_kernel(self.template)}"


class Family(NamedTuple):
    """What the general kernels are compiled for."""

    value: Number
    converted: Number
    """The dtype of those tensors that are not stored as `value`."""
    semiring: Semiring
    is_large: bool = False
    """Whether indices take 64 bits, with room for the most loops."""
    tf32: bool = False
    in_halves: bool = False
    """Whether both inputs are stored as `converted`, in half precision, and summed in float32."""


def loop_capacity(is_large: bool) -> int:
    return _MOST_LOOPS if is_large else FEW_LOOPS


def family_of(types: Types, is_large: bool) -> Family:
    in_halves = holds_halves(types, types.tf32)
    return Family(types.value, types.converted, types.semiring, is_large, types.tf32, in_halves)


def family_sources(family: Family, gpu: Gpu) -> list[Source]:
    """All the kernels that a call in this family's dtype could need, the simplest first."""
    lengths = (FEW_ADDRESSES, MOST_ADDRESSES)
    return [
        *(general_source(family, member, gpu) for member in range(general.FIRST_TILE)),
        *(merged_source(family._replace(is_large=False), each, gpu) for each in lengths),
        *map(addresses_source, lengths),
        *(general_source(family, tile.member, gpu) for tile in _tiles(family, gpu)),
    ]


@cache
def general_source(family: Family, member: int, gpu: Gpu) -> Source:
    if member == general.TRANSPOSE:
        return _general_transpose_source(family)
    if member < general.FIRST_TILE:
        return _general_direct_source(family, member == general.SHORT_SUMS)
    return _general_tiled_source(family, _tiles(family, gpu)[member - general.FIRST_TILE])


def _tiles(family: Family, gpu: Gpu) -> tuple[TileShape, ...]:
    value, read = family.value, family.converted if family.in_halves else family.value
    return general.tile_shapes(Types(value, read, read, value, family.semiring, family.tf32), gpu)


def _general_direct_source(family: Family, is_short: bool) -> Source:
    constants = {
        "THREADS": general.THREADS,
        "RESIDENT_BLOCKS": 4 if family.value.itemsize <= 8 and not family.is_large else 2,
        "HELD": general.OUTPUTS_HELD if is_short else 1,
        "UNROLL": 1 if is_short else 4,
        "CHUNK": _CHUNK,
    }
    return Source(
        "general_direct.cu", _family_definitions(family, constants), threads=general.THREADS
    )


def _general_transpose_source(family: Family) -> Source:
    constants = {
        "THREADS": general.THREADS,
        "RESIDENT_BLOCKS": 4,
        "SIDE": general.transposed_side(family.value.itemsize),
    }
    definitions = _family_definitions(family, constants)
    return Source("general_transpose.cu", definitions, threads=general.THREADS)


def _general_tiled_source(family: Family, tile: TileShape) -> Source:
    constants = {
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "TILE_TERMS": tile.terms,
        "ROW_WARPS": tile.row_warps,
        "COLUMN_WARPS": tile.column_warps,
        "PADDING": tile.padding,
        "STAGES": general.STAGES,
        "RESIDENT_BLOCKS": tile.resident_blocks,
        "UNROLLS": tile.unrolls,
    }
    kind = unit(tile.tensor_cores, tile.in_halves)
    definitions = _family_definitions(family, {**constants, "UNIT": kind})
    definitions += f"\nusing Held = {'Other' if tile.in_halves else 'Value'};"
    return Source("general_tiled.cu", definitions, tile.shared_bytes, threads=tile.threads)


@cache
def merged_source(family: Family, addresses: int, gpu: Gpu) -> Source:
    constants = {"THREADS": merging.THREADS, "ADDRESSES": addresses}
    return Source("merged.cu", _family_definitions(family, constants), gpu.shared_bytes)


@cache
def repair_source(family: Family) -> Source:
    return Source("repair.cu", _family_definitions(family, {"THREADS": repair.THREADS}))


@cache
def addresses_source(addresses: int) -> Source:
    return Source(
        "addresses.cu", constant_definitions({"THREADS": ADDRESS_THREADS, "ADDRESSES": addresses})
    )


@cache
def rescale_source(real_bytes: int) -> Source:
    constants = {"THREADS": rescale.THREADS, "BATCH": rescale.BATCH, "ARRAYS": rescale.MOST_ARRAYS}
    real = "float" if real_bytes == 4 else "double"
    return Source("rescale.cu", f"using Real = {real};\n{constant_definitions(constants)}")


def _family_definitions(family: Family, constants: Mapping[str, int | str]) -> str:
    lines = [
        index_types(family.is_large),
        arithmetic(family.value, family.semiring),
        f"using Other = {stored_type(family.converted, family.value)};",
        f"using OtherResult = {'Other' if family.converted.working == family.value else 'Value'};",
        constant_definitions({**constants, "MOST_LOOPS": loop_capacity(family.is_large)}),
    ]
    return "\n".join(lines)


@cache
def read_kernel(name: str) -> str:
    text = (files(__package__) / "kernels" / name).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: read_kernel(match[1]), text)
