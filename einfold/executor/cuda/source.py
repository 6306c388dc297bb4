"""CUDA source: a template from kernels/, after the constants that fit it to one step.

Only numbers and fixed names are written, so no text of a user's reaches a kernel.
"""

import struct
from collections.abc import Container, Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from einfold.planner.cuda import merging, repair
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT, Loop, Loops, Types, count, reach
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.repair import Repair
from einfold.planner.cuda.tiled import Tiled
from einfold.planner.dtypes import DType
from einfold.planner.semiring import SUM_PRODUCT, Semiring

GENERAL_THREADS = 128
GENERAL_LOOPS = 64  # Two flat indices of 31 bits each have no more digits.
_GENERAL_CHUNK = 64  # Terms that are added up apart from the running total.
ADDRESS_THREADS = 128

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
_INTEGERS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


class Source(NamedTuple):
    """A kernel's text, without the parts that it shares with others."""

    template: str
    definitions: str

    def text(self) -> str:
        shared = "".join(map(_read, ("hardware.cuh", "numbers.cuh", "semirings.cuh")))
        return f"{shared}\n{self.definitions}\n{_read(self.template)}"


def step_source(kernel: Direct | Tiled, unaligned: Container[int] = ()) -> Source:
    """The kernel for one step, whose `unaligned` tensors may start at any element."""
    constants = {
        "SPLITS": kernel.splits,
        "SPLIT_STRIDE": kernel.split_stride,
        "UNROLL": kernel.unroll,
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
            "RESIDENT_BLOCKS": kernel.resident_blocks,
        }
        for (name, side), mover in zip(_SIDES.items(), kernel.movers):
            constants[f"{name}_ALONG_FIRST"] = mover.along_first
            constants[f"{name}_WIDTH"] = 1 if side in unaligned else mover.width
            constants[f"{name}_LANES"] = mover.lanes
            constants[f"{name}_PITCH"] = mover.pitch
    constants |= {name.upper(): count(loops) for name, loops in groups.items()}
    is_small = fits_32_bits(kernel)
    lines = [
        f"#define TENSOR_CORES {int(isinstance(kernel, Tiled) and kernel.tensor_cores)}",
        f"using Offset = {'int' if is_small else 'long long'};",
        f"using Count = {'unsigned' if is_small else 'unsigned long long'};",
        _type_definitions(kernel.types),
        _constants(constants),
        *(_offsets_function(name, loops) for name, loops in groups.items()),
    ]
    return Source(template, "\n".join(lines))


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


def fits_32_bits(kernel: Direct | Tiled) -> bool:
    """Whether every index and offset does, with room for threads that run past the end."""
    loops = kernel.loops
    extents = [reach(loops, side) + kernel.splits * kernel.split_stride for side in _SIDES.values()]
    extents += [
        count(loop for loop in loops if bool(loop.result) == kept) for kept in (True, False)
    ]
    return max(extents) < 2**31 - 2**24


def general_source(types: Types) -> Source:
    constants = {"THREADS": GENERAL_THREADS, "MOST_LOOPS": GENERAL_LOOPS, "CHUNK": _GENERAL_CHUNK}
    return Source("general.cu", f"{_type_definitions(types)}\n{_constants(constants)}")


def merged_source(kernel: Merged, addresses: int) -> Source:
    types = (
        f"{_arithmetic(kernel.value, kernel.semiring)}\nusing Narrow = {_stored(kernel.narrow)};"
    )
    constants = _constants({"THREADS": merging.THREADS, "ADDRESSES": addresses})
    return Source("merged.cu", f"{types}\n{constants}")


def repair_source(kernel: Repair) -> Source:
    groups, tests = {"outputs": kernel.outputs, "terms": kernel.terms}, []
    constants = {name.upper(): count(loops) for name, loops in groups.items()}
    for at, (start, length, outputs, terms) in enumerate(kernel.bounds):
        groups |= {f"kept{at}": outputs, f"summed{at}": terms}
        position = f"{start} + kept{at}_at(output).left + summed{at}_at(term).left"
        tests.append(f"Count({position}) < {length}")
    lines = [
        "using Offset = long long;\nusing Count = unsigned long long;",
        _type_definitions(kernel.types),
        _constants(constants | {"THREADS": repair.THREADS, "BLOCKS": kernel.blocks}),
        *(_offsets_function(name, loops) for name, loops in groups.items()),
        f"DEVICE bool is_inside(Count output, Count term) {{ return {' && '.join(tests)}; }}",
    ]
    return Source("repair.cu", "\n".join(lines))


def addresses_source(addresses: int) -> Source:
    return Source("addresses.cu", _constants({"THREADS": ADDRESS_THREADS, "ADDRESSES": addresses}))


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
        f"using Left = {_stored(types.left)};\n"
        f"using Right = {_stored(types.right or types.left)};\n"
        f"using Result = {_stored(types.result)};\n"
        f"constexpr bool HAS_RIGHT = {int(types.right is not None)};"
    )


def _arithmetic(value: DType, semiring: Semiring) -> str:
    """What `semirings.cuh` asks each kernel to name."""
    running = f"Running<Value, {semiring.add.title()}, {semiring.multiply.title()}>"
    (zero,) = struct.unpack("I", struct.pack("f", semiring.zero))
    return (
        f"using Value = {_computed(value)};\n"
        f"using Sum = {'Value' if semiring == SUM_PRODUCT else running};\n"
        f"DEVICE Value zero() {{ return {f'__uint_as_float({zero:#x})' if zero else '{}'}; }}\n"
        f"constexpr bool ZERO_IS_BLANK = {int(not zero)};"
    )


def _stored(dtype: DType) -> str:
    return _INTEGERS[dtype.itemsize] if dtype.kind in "iu" else _STORED[dtype.name]


def _computed(dtype: DType) -> str:
    if dtype.kind in "iu":
        return _INTEGERS[max(dtype.itemsize, 4)]
    return "Truth" if dtype.kind == "b" else _stored(dtype)


@cache
def _read(name: str) -> str:
    return (files(__package__) / "kernels" / name).read_text(encoding="utf-8")
