"""Each elementwise function in CUDA."""

from collections.abc import Sequence
from typing import Any

from einfold.executor.cuda.definitions import stored_type
from einfold.executor.cuda.source import read_kernel
from einfold.planner.cuda.types import NUMBERS
from einfold.planner.dtypes import DType, is_half, working_dtype
from einfold.planner.graphs.operations import Access

HELPERS = read_kernel("division.cuh")
"""The functions that the expressions call, beside those of every kernel."""
TYPES = {n.name: stored_type(n, NUMBERS[0]) for n in NUMBERS if not n.is_conjugated}
TYPES["bool"] = "bool"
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
    "isnan": "false",
    "isfinite": "true",
    "floor_divide": "integer_quotient(a, b)",
    "remainder": "integer_remainder(a, b)",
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
    "floor_divide": "float_quotient(a, b)",
    "remainder": "float_remainder(a, b)",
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


def has_expression(function: Any, dtypes: tuple[DType, ...]) -> bool:
    if function == "cast":  # NumPy and a GPU differ on floats that an integer cannot hold.
        return working_dtype(dtypes[0]).kind != "f" or dtypes[1].kind not in "iu"
    if isinstance(function, str):
        return True
    is_uniform = len(set(dtypes[:-1])) == 1
    return is_uniform and function.__name__ in _EXPRESSIONS[working_dtype(dtypes[0]).kind]


def definition(
    name: str, function: str, result: Access, operands: Sequence[Access], latest: dict[Any, str]
) -> str:
    """The statements that define a variable. Half precision is computed with in float32."""
    own, is_move = TYPES[result.dtype.name], function in _MOVES
    lines = []
    for letter, access in zip("abcd", operands):
        kind = TYPES[(access.dtype if is_move else working_dtype(access.dtype)).name]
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
