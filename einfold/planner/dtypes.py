"""Which dtypes einfold takes, and what they promote to."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from einfold.errors import DTypeError
from einfold.lazy import loading

DType: TypeAlias = np.dtype[Any]
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")


def read_dtype(spec: Any) -> DType:
    """`numpy.dtype(spec)`, which also knows the names from `ml_dtypes`, and PyTorch's dtypes."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec in ("bfloat16", *FLOAT8):
        with loading():  # It registers the name. It is slow to load, so only on request.
            import ml_dtypes  # noqa: F401
    try:
        dtype: DType = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{spec!r} is not a dtype") from None
    return dtype


def is_half(dtype: DType) -> bool:
    """Whether this is float16 or bfloat16."""
    return dtype.char == "e" or dtype.type.__name__ == "bfloat16"


def is_float8(dtype: DType) -> bool:
    return dtype.type.__name__ in FLOAT8


def is_narrow_float(dtype: DType) -> bool:
    """Whether this is a float that is computed with as a float32."""
    return dtype.itemsize < 4 and (is_half(dtype) or is_float8(dtype))


def is_numpy_only(dtype: DType) -> bool:
    """Whether this is object or a long double, which no compiled kernel handles."""
    return dtype.char in "OgG"


def working_dtype(dtype: DType) -> DType:
    """The dtype in which sums and intermediates of a `dtype` result are kept."""
    return np.dtype(np.float32) if is_narrow_float(dtype) else dtype


def is_rounded_first(given: DType, promoted: DType, stored: DType) -> bool:
    """Whether an operand loses digits to half precision before it is widened to be stored."""
    return promoted != stored and not np.can_cast(given, promoted)


def result_dtype(dtypes: Sequence[DType], requested: DType | None, casting: str) -> DType:
    """Promote the operands' dtypes, or check that they can be cast to the requested one."""
    distinct = {dtype: position for position, dtype in reversed(list(enumerate(dtypes)))}
    for dtype, position in distinct.items():
        _require_numeric(dtype, f"operand {position}")
    if requested is None:
        result = promote(list(distinct))
    else:
        _require_numeric(requested, "the result")
        result = requested if requested.isnative else requested.newbyteorder("=")
    for dtype, position in distinct.items():
        require_cast(dtype, result, casting, f"operand {position}")
    return result


def dtype_with_out(
    dtypes: Sequence[DType], requested: DType | None, out: DType, casting: str
) -> DType:
    """The dtype to request for a call with `out`, which takes part in promotion, as in NumPy."""
    if requested is None:
        requested = promote([result_dtype(dtypes or [out], None, "unsafe"), out])
    require_cast(out, requested, casting, "out")
    return requested


def promote(dtypes: Sequence[DType]) -> DType:
    """NumPy's common dtype, in native byte order."""
    try:
        return np.result_type(*dtypes)
    except TypeError:
        names = " and ".join(sorted(set(map(str, dtypes))))
        raise DTypeError(f"{names} have no common dtype; choose one with dtype=") from None


def require_cast(source: DType, target: DType, casting: Any, owner: str) -> None:
    """Raise unless the rule `casting` lets `source` become `target`."""
    if not np.can_cast(source, target, casting):
        raise DTypeError(
            f"{owner} cannot be cast from {source} to {target} under casting={casting!r}"
        )


def _require_numeric(dtype: DType, owner: str) -> None:
    if dtype.char not in "?bBhHiIlLqQefdgFDGO" and not is_narrow_float(dtype):
        raise DTypeError(f"{owner} has dtype {dtype}, which einfold cannot multiply and add")
