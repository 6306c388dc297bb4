"""The lines of CUDA that fit a template to a dtype or a step.

Only numbers and fixed names are written, so no text of a user's reaches a kernel.
"""

import struct
from collections.abc import Mapping

from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT, Loops
from einfold.planner.cuda.types import Number, Types
from einfold.planner.semiring import SUM_PRODUCT, Semiring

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


def index_types(is_large: bool) -> str:
    signed = "long long" if is_large else "int"
    return f"using Offset = {signed};\nusing Count = unsigned {signed};"


def offsets_function(name: str, loops: Loops) -> str:
    """A function from a flat index to its offsets. Dividing by constants takes no division."""
    lines = [f"static DEVICE Offsets<Offset> {name}_at(Count index) {{"]
    sums: tuple[list[str], ...] = ([], [], [])
    for at, loop in enumerate(loops):
        if at + 1 < len(loops):
            lines.append(f"    const Offset d{at} = index % {loop.size}; index /= {loop.size};")
        else:
            lines.append(f"    const Offset d{at} = index;")
        for side, terms in zip((LEFT, RIGHT, RESULT), sums):
            if loop[side]:
                terms.append(f"d{at} * {loop[side]}")
            if loop.setback(side):
                terms.append(f"(d{at} == {loop.size - 1} ? {-loop.setback(side)} : 0)")
    lines.append(f"    return {{{', '.join(' + '.join(terms) or '0' for terms in sums)}}};\n}}")
    return "\n".join(lines)


def constant_definitions(constants: Mapping[str, int | str]) -> str:
    values = {name: x if isinstance(x, str) else f"{x:d}" for name, x in constants.items()}
    return "\n".join(f"static constexpr auto {name} = {value};" for name, value in values.items())


def unit(tensor_cores: bool, in_halves: bool = False) -> str:
    """A `Unit` of numbers.cuh."""
    return "HALF_" * in_halves + ("TENSOR_CORES" if tensor_cores else "PLAIN_CORES")


def type_definitions(types: Types) -> str:
    return (
        f"{arithmetic(types.value, types.semiring)}\n"
        f"using Left = {stored_type(types.left, types.value)};\n"
        f"using Right = {stored_type(types.right or types.left, types.value)};\n"
        f"using Result = {stored_type(types.result, types.value)};\n"
        f"constexpr bool HAS_RIGHT = {int(types.right is not None)};"
    )


def arithmetic(value: Number, semiring: Semiring) -> str:
    """What `semirings.cuh` asks each kernel to name."""
    running = f"Running<Value, {semiring.add.title()}, {semiring.multiply.title()}>"
    (zero,) = struct.unpack("I", struct.pack("f", semiring.zero))
    return (
        f"using Value = {_computed(value)};\n"
        f"using Sum = {'Value' if semiring == SUM_PRODUCT else running};\n"
        f"DEVICE Value zero() {{ return {f'__uint_as_float({zero:#x})' if zero else '{}'}; }}\n"
        f"constexpr bool ZERO_IS_BLANK = {int(not zero)};"
    )


def stored_type(dtype: Number, value: Number) -> str:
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
