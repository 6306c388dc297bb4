"""A group of elementwise operations as one kernel, which takes sizes and strides as arguments."""

import struct
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from einfold.executor.cuda.source import Source
from einfold.planner.arithmetic import divide_up
from einfold.planner.dtypes import DType, is_half, working_dtype
from einfold.planner.graphs.operations import Access, Group, Home, merged_axes
from einfold.planner.graphs.storage import Placed

THREADS = 256
_ELEMENTS_HELD, _MOST_ARRAYS_HELD = 4, 6  # By a thread. More pointers would not fit its registers.
_TYPES = {
    "bool": "bool",
    **{f"int{8 * n}": f"signed {name}" for n, name in ((1, "char"), (2, "short"), (4, "int"))},
    **{f"uint{8 * n}": f"unsigned {name}" for n, name in ((1, "char"), (2, "short"), (4, "int"))},
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_COMPARISONS = {
    "equal": "a == b",
    "not_equal": "a != b",
    "less": "a < b",
    "less_equal": "a <= b",
    "greater": "a > b",
    "greater_equal": "a >= b",
    "maximum": "maximum(a, b)",
    "minimum": "minimum(a, b)",
}
_BITWISE = {"bitwise_and": "a & b", "bitwise_or": "a | b", "bitwise_xor": "a ^ b"}
# Signed overflow is undefined, so integers are computed with as unsigned ones.
_INTEGERS = {
    "add": "0ull + a + b",
    "subtract": "0ull + a - b",
    "multiply": "1ull * a * b",
    "negative": "0ull - a",
    "square": "1ull * a * a",
    "invert": "~a",
    "absolute": "a < 0 ? 0ull - a : 0ull + a",
    "sign": "(a > 0) - (a < 0)",
}
_FLOATS = {
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "negative": "-a",
    "square": "a * a",
    "reciprocal": "1 / a",
    "absolute": "fabs(a)",
    "sign": "a != a ? a : (a > 0) - (a < 0)",
    "isnan": "a != a",
    "isfinite": "isfinite(a)",
    **{name: f"{name}(a)" for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos")},
    "tanh": "tanh(a)",
    "erf": "erf(a)",
    "power": "pow(a, b)",
}
_EXPRESSIONS = {
    "b": {**_COMPARISONS, **_BITWISE, "add": "a | b", "multiply": "a & b", "invert": "!a"},
    "i": {**_COMPARISONS, **_BITWISE, **_INTEGERS},
    "u": {**_COMPARISONS, **_BITWISE, **_INTEGERS},
    "f": {**_COMPARISONS, **_FLOATS},
    "c": {
        "add": "{a.real + b.real, a.imag + b.imag}",
        "subtract": "{a.real - b.real, a.imag - b.imag}",
        "multiply": "{a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real}",
        "negative": "{-a.real, -a.imag}",
        "conjugate": "{a.real, -a.imag}",
    },
}
"""By the kind of the operands, which are `a` and `b`."""
_MOVES = {"copy": "a", "where": "a ? b : c"}
_OF_MIXED_DTYPES = {
    "cast": "a",
    "dequantize8": "a * c + d",
    "dequantize4": "(b ? a >> 4 : a & 15) * c + d",
}


class ElementwiseKernel(NamedTuple):
    source: Source
    arrays: list[Access]
    """Those whose addresses it takes. They go between the two parts of its argument."""
    head: bytes
    tail: bytes
    blocks: int


def has_expression(function: Any, dtypes: tuple[DType, ...]) -> bool:
    if function == "cast":  # NumPy and a GPU differ on floats that an integer cannot hold.
        return working_dtype(dtypes[0]).kind != "f" or dtypes[1].kind not in "iu"
    if isinstance(function, str):
        return True
    is_uniform = len(set(dtypes[:-1])) == 1
    return is_uniform and function.__name__ in _EXPRESSIONS[working_dtype(dtypes[0]).kind]


def elementwise_kernel(group: Group, placed: Placed) -> ElementwiseKernel:
    arrays: dict[Access, int] = {}
    latest: dict[Any, str] = {}  # The variable that holds what is in each place.
    members: list[str] = []
    reads, steps, stores = [], [], {}

    def pointer(access: Access) -> str:
        return f"*({_TYPES[access.dtype.name]}*)at[{arrays.setdefault(access, len(arrays))}]"

    for at, operation in enumerate(group.operations):
        *operands, result = (
            x._replace(strides=tuple(x.strides[cut.labels[at]] for cut in group.cuts))
            for x in operation.accesses
        )
        for access in operands:
            if access not in latest:
                name = f"x{len(members)}"
                members.append(f"{_TYPES[access.dtype.name]} {name};")
                reads.append(f"in.{name} = {pointer(access)};")
                latest[access] = f"in.{name}"
        steps.append(
            _step(
                f"y{at}",
                getattr(operation.function, "__name__", operation.function),
                result,
                operands,
                latest,
            )
        )
        latest[result] = f"y{at}"
        if placed.buffers[result.buffer].home is not Home.PRIVATE:
            stores[result.buffer] = result, f"y{at}"  # In place, only the last value counts.
    steps += [f"{pointer(access)} = {name};" for access, name in stores.values()]

    axes = [(cut.size, tuple(x.strides[n] for x in arrays)) for n, cut in enumerate(group.cuts)]
    written = arrays[next(reversed(stores.values()))[0]]
    axes = merged_axes(sorted(axes, key=lambda axis: abs(axis[1][written])))
    axes = axes or [(1, (0,) * len(arrays))]
    count = prod(size for size, _ in axes)
    held = _ELEMENTS_HELD if len(arrays) <= _MOST_ARRAYS_HELD else 1
    lines = [
        f"constexpr int ARRAYS = {len(arrays)}, RANK = {len(axes)};",
        f"constexpr int THREADS = {THREADS}, HELD = {held};",
        f"using Index = {'unsigned' if count < 2**31 else 'unsigned long long'};",
        f"struct Inputs {{ {' '.join(members)} }};",
        *("DEVICE void read(Inputs& in, char* const* at) {", *reads, "}"),
        *("DEVICE void compute(const Inputs& in, char* const* at) {", *steps, "}"),
    ]
    loops = [number for size, strides in axes for number in (size, *strides)]
    return ElementwiseKernel(
        Source("elementwise.cu", "\n".join(lines), is_general=False),
        list(arrays),
        struct.pack("q", count),
        struct.pack(f"{len(loops)}q", *loops),
        divide_up(count, held * THREADS),
    )


def _step(
    name: str, function: str, result: Access, operands: Sequence[Access], latest: dict[Any, str]
) -> str:
    """The statements that define a variable. Half precision is computed with in float32."""
    own, is_move = _TYPES[result.dtype.name], function in _MOVES
    lines = []
    for letter, access in zip("abcd", operands):
        kind = _TYPES[(access.dtype if is_move else working_dtype(access.dtype)).name]
        if is_half(access.dtype) and not is_move:
            lines.append(f"{kind} {letter}; convert({letter}, {latest[access]});")
        else:
            lines.append(f"const {kind} {letter} = {latest[access]};")
    value = (_EXPRESSIONS[working_dtype(operands[0].dtype).kind] | _MOVES | _OF_MIXED_DTYPES)[
        function
    ]
    is_rounded = is_half(result.dtype) and not is_move
    lines.append(f"convert({name}, float({value}));" if is_rounded else f"{name} = {value};")
    return f"{own} {name}; {{ {' '.join(lines)} }}"
