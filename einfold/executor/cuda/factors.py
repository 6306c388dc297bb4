"""`alpha` and `beta` as kernels take them: `Factors` in numbers.cuh."""

from typing import Any

import numpy as np

from einfold.executor.backend import Array, FastPath
from einfold.planner.dtypes import DType, working_dtype

FACTOR_BYTES = 16
NO_FACTORS = bytes(2 * FACTOR_BYTES)
"""What a call without factors passes. Its launches do not read them."""

_LARGEST_QUICK_FACTOR = 1e38  # Beyond it float32 overflows, which the engine deals with.


def pack_factors(factors: Array) -> bytes:
    """From the array `[alpha, beta]`, in the dtype that the kernels compute in."""
    both, length = bytes(factors), factors.itemsize
    return both[:length].ljust(FACTOR_BYTES, b"\0") + both[length:].ljust(FACTOR_BYTES, b"\0")


def is_alpha_zero(packed: bytes, dtype: str) -> bool:
    return not np.frombuffer(packed, dtype, 1)[0]


def scaled_fast_path(path: FastPath, dtype: DType) -> FastPath | None:
    """`path` takes packed factors, and the new one Python's numbers. It declines those that would
    change the result's dtype."""
    working = working_dtype(dtype)
    if working.kind not in "fc":
        return None
    is_real = working.kind == "f"

    def contract(arrays: tuple[Any, ...], out: Any, factors: tuple[complex, complex]) -> Any:
        for factor in factors:
            if (is_real and type(factor) is complex) or abs(factor) > _LARGEST_QUICK_FACTOR:
                return None
        return path(arrays, out, pack_factors(np.array(factors, working)))

    return contract
