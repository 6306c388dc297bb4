"""CUDA source: a template from kernels/, after the constants that fit it to a dtype or a step.

Only numbers and fixed names are written, so no text of a user's reaches a kernel.
"""

import re
import struct
from collections.abc import Container, Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from einfold.planner.cuda import general, merging, repair
from einfold.planner.cuda.arguments import FEW_LOOPS
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.general import TileShape
from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT, Loop, Loops, count, fits_32_bits, reach
from einfold.planner.cuda.lower import MOST_ADDRESSES
from einfold.planner.cuda.tiled import Tiled
from einfold.planner.cuda.types import Number, Types
from einfold.planner.semiring import SUM_PRODUCT, Semiring

FEW_ADDRESSES = 16
"""Arguments cost time by the byte, so most launches take a list of addresses this short."""
ADDRESS_THREADS = 128

_MOST_LOOPS = 60  # They fill the 4 KiB that arguments may take. No step with more could finish.
_CHUNK = 64  # Terms that a general kernel adds up apart from the running total.
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_SIDES = {"LEFT": LEFT, "RIGHT": RIGHT, "RESULT": RESULT}
_STORED = {
    "bool": "Bool",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


class Source(NamedTuple):
    """A kernel's text, without the parts that it shares with others."""

    template: str
    definitions: str
    shared_bytes: int = 0
    """The most dynamic shared memory that a launch asks for."""
    is_general: bool = True
    """Whether it serves every shape."""
    threads: int = 0
    """The size of a block, for a member of a family."""

    def text(self) -> str:
        shared = "".join(map(_read, ("hardware.cuh", "numbers.cuh", "semirings.cuh")))
        return f"{shared}\n{self.definitions}\n{_read(self.template)}"


class Family(NamedTuple):
    """What the general kernels are compiled for."""

    value: Number
    converted: Number
    """The dtype of those tensors that are not stored as `value`."""
    semiring: Semiring
    is_large: bool = False
    """Whether indices take 64 bits, with room for the most loops."""
    tf32: bool = False


def loop_capacity(is_large: bool) -> int:
    return _MOST_LOOPS if is_large else FEW_LOOPS


def family_of(types: Types, is_large: bool) -> Family:
    return Family(types.value, types.converted, types.semiring, is_large, types.tf32)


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
    if member < general.FIRST_TILE:
        return _general_direct_source(family, member == general.SHORT_SUMS)
    return _general_tiled_source(family, _tiles(family, gpu)[member - general.FIRST_TILE])


def _tiles(family: Family, gpu: Gpu) -> tuple[TileShape, ...]:
    value = family.value
    return general.tile_shapes(Types(value, value, value, value, family.semiring, family.tf32), gpu)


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
    definitions = f"#define TENSOR_CORES {tile.tensor_cores:d}\n"
    definitions += _family_definitions(family, constants)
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
    return Source("addresses.cu", _constants({"THREADS": ADDRESS_THREADS, "ADDRESSES": addresses}))


def _family_definitions(family: Family, constants: Mapping[str, int]) -> str:
    lines = [
        _index_types(family.is_large),
        _arithmetic(family.value, family.semiring),
        f"using Other = {_stored(family.converted, family.value)};",
        f"using OtherResult = {'Other' if family.converted.working == family.value else 'Value'};",
        _constants({**constants, "MOST_LOOPS": loop_capacity(family.is_large)}),
    ]
    return "\n".join(lines)


def step_source(kernel: Direct | Tiled, unaligned: Container[int] = ()) -> Source:
    """The specialised kernel for a step, whose `unaligned` tensors may start at any element."""
    constants = {
        "SPLITS": kernel.splits,
        "SPLIT_STRIDE": kernel.split_stride,
        "UNROLL": kernel.unroll,
        "IS_SCALED": kernel.types.is_scaled,
    }
    if isinstance(kernel, Direct):
        template = "direct.cu"
        groups = {"outputs": kernel.outputs, "terms": kernel.terms, **_register_loops(kernel)}
        constants |= {
            "THREADS": kernel.threads,
            "OUTPUT_LANES": kernel.output_lanes,
            "SUM_THREADS": kernel.sum_threads,
            "CHUNK": kernel.chunk,
        }
        for name, side in _SIDES.items():
            constants[f"{name}_WIDTH"] = 1 if side in unaligned else kernel.width(side)
    else:
        template = "tiled.cu"
        groups = {name: getattr(kernel, name) for name in ("batch", "rows", "columns", "terms")}
        constants |= dict(zip(("TILE_ROWS", "TILE_COLUMNS", "TILE_TERMS"), kernel.tile))
        constants |= dict(zip(("ROW_WARPS", "COLUMN_WARPS", "TERM_WARPS"), kernel.warps))
        constants |= {
            "STEPS": kernel.steps,
            "AHEAD": kernel.ahead,
            "STAGES": kernel.stages,
            "BATCH_FIRST": kernel.batch_first,
            "ROWS_FIRST": kernel.rows_first,
            "ROW_PERIOD": kernel.row_period,
            "RESIDENT_BLOCKS": kernel.resident_blocks,
        }
        for (name, side), transfer in zip(_SIDES.items(), kernel.transfers):
            constants[f"{name}_ALONG_FIRST"] = transfer.along_first
            constants[f"{name}_WIDTH"] = 1 if side in unaligned else transfer.width
            constants[f"{name}_LANES"] = transfer.lanes
            constants[f"{name}_PITCH"] = transfer.pitch
    constants |= {name.upper(): count(loops) for name, loops in groups.items()}
    lines = [
        f"#define TENSOR_CORES {int(isinstance(kernel, Tiled) and kernel.tensor_cores)}",
        _index_types(not fits_32_bits(_largest_index(kernel))),
        _type_definitions(kernel.types),
        _constants(constants),
        *(_offsets_function(name, loops) for name, loops in groups.items()),
    ]
    shared_bytes = kernel.shared_bytes if isinstance(kernel, Tiled) else 0
    return Source(template, "\n".join(lines), shared_bytes, is_general=False)


def _register_loops(kernel: Direct) -> dict[str, Loops]:
    """Each tensor's part of a thread's tile, and the tile's loops with strides in registers."""
    loops = kernel.tile + kernel.tile_terms
    products = [[loop.size, 0, 0, 0] for loop in loops]
    groups = {}
    for name, side in _SIDES.items():
        order = sorted((abs(loop[side]), at) for at, loop in enumerate(loops) if loop[side])
        held = groups[f"{name.lower()}_held"] = tuple(loops[at] for _, at in order)
        for place, (_, at) in enumerate(order):
            products[at][side] = count(held[:place])
    return {**groups, "products": tuple(Loop(*fields) for fields in products)}


def _largest_index(kernel: Direct | Tiled) -> int:
    loops = kernel.loops
    extents = [reach(loops, side) + kernel.splits * kernel.split_stride for side in _SIDES.values()]
    extents += [
        count(loop for loop in loops if bool(loop.result) == kept) for kept in (True, False)
    ]
    return max(extents)


def _index_types(is_large: bool) -> str:
    signed = "long long" if is_large else "int"
    return f"using Offset = {signed};\nusing Count = unsigned {signed};"


def _offsets_function(name: str, loops: Loops) -> str:
    """A function from a flat index to its offsets. Dividing by constants takes no division."""
    lines = [f"DEVICE Offsets<Offset> {name}_at(Count index) {{"]
    sums: tuple[list[str], ...] = ([], [], [])
    for at, loop in enumerate(loops):
        if at + 1 < len(loops):
            lines.append(f"    const Offset d{at} = index % {loop.size}; index /= {loop.size};")
        else:
            lines.append(f"    const Offset d{at} = index;")
        for side, terms in zip(_SIDES.values(), sums):
            if loop[side]:
                terms.append(f"d{at} * {loop[side]}")
            if loop.setback(side):
                terms.append(f"(d{at} == {loop.size - 1} ? {-loop.setback(side)} : 0)")
    lines.append(f"    return {{{', '.join(' + '.join(terms) or '0' for terms in sums)}}};\n}}")
    return "\n".join(lines)


def _constants(constants: Mapping[str, int]) -> str:
    return "\n".join(f"constexpr auto {name} = {value:d};" for name, value in constants.items())


def _type_definitions(types: Types) -> str:
    return (
        f"{_arithmetic(types.value, types.semiring)}\n"
        f"using Left = {_stored(types.left, types.value)};\n"
        f"using Right = {_stored(types.right or types.left, types.value)};\n"
        f"using Result = {_stored(types.result, types.value)};\n"
        f"constexpr bool HAS_RIGHT = {int(types.right is not None)};"
    )


def _arithmetic(value: Number, semiring: Semiring) -> str:
    """What `semirings.cuh` asks each kernel to name."""
    running = f"Running<Value, {semiring.add.title()}, {semiring.multiply.title()}>"
    (zero,) = struct.unpack("I", struct.pack("f", semiring.zero))
    return (
        f"using Value = {_computed(value)};\n"
        f"using Sum = {'Value' if semiring == SUM_PRODUCT else running};\n"
        f"DEVICE Value zero() {{ return {f'__uint_as_float({zero:#x})' if zero else '{}'}; }}\n"
        f"constexpr bool ZERO_IS_BLANK = {int(not zero)};"
    )


def _stored(dtype: Number, value: Number) -> str:
    """Signed and unsigned integers wrap alike, so a sign matters only in a conversion."""
    if dtype.kind in "iu":
        sign = "signed" if dtype.kind == "i" and dtype != value else "unsigned"
        return f"{sign} {_INTEGERS[dtype.itemsize]}"
    name = _STORED[dtype.name]
    return name.replace("Complex", "Conjugated") if dtype.is_conjugated else name


def _computed(dtype: Number) -> str:
    if dtype.kind in "iu":
        return f"unsigned {_INTEGERS[max(dtype.itemsize, 4)]}"
    return "Truth" if dtype.kind == "b" else _STORED[dtype.name]


@cache
def _read(name: str) -> str:
    text = (files(__package__) / "kernels" / name).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _read(match[1]), text)
