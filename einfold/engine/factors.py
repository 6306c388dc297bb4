"""`alpha` and `beta`, with which a call gives `alpha * product + beta * out`."""

from typing import Any

import numpy as np

from einfold.errors import ArgumentError, DTypeError, OptionError
from einfold.executor.backend import Array
from einfold.options import Options, shown
from einfold.planner.dtypes import DType, working_dtype

Factors = tuple[complex, complex]
"""`alpha` and `beta`, as Python's own numbers."""

# Each of Python's numbers, with the kinds of dtype that it leaves as they are.
_KEPT_KINDS = {bool: "biufcO", int: "iufcO", float: "fcO", complex: "cO"}
_OF_KIND = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def read_factors(out: Any, alpha: Any = 1, beta: Any = 0) -> Factors | None:
    """None if they are the defaults."""
    if type(alpha) not in _KEPT_KINDS or type(beta) not in _KEPT_KINDS:
        alpha, beta = _read_number("alpha", alpha), _read_number("beta", beta)
    if beta and out is None:
        raise ArgumentError("beta scales what out holds, so it needs out=")
    is_default = alpha == 1 and not beta and type(alpha) is type(beta) is int
    return None if is_default else (alpha, beta)


def sole_alpha(alpha: Any = 1, beta: Any = 0) -> complex | None:
    """The factors of a call without `out` as one number that promotes as both do, if it has any."""
    factors = read_factors(None, alpha, beta)
    if factors is None:
        return None
    kind = widest_type(factors)
    return factors[0] if kind is type(factors[0]) else as_array(factors, np.dtype(kind))[0].item()


def widest_type(factors: Factors) -> type:
    """All that planning needs to know of them. A default widens nothing, not even bool."""
    types = [
        bool if (type(x), x) == (int, default) else type(x) for x, default in zip(factors, (1, 0))
    ]
    return min(types, key=lambda kind: len(_KEPT_KINDS[kind]))


def is_widened(dtype: DType, factor_type: type) -> bool:
    return working_dtype(dtype).kind not in _KEPT_KINDS[factor_type]


def scaled_dtype(dtype: DType, is_fixed: bool, factor_type: type, options: Options) -> DType:
    """The dtype of `factor * product`, as NumPy 2 promotes a Python number. It raises if that is
    another than one that `is_fixed`."""
    if options.semiring != "sum-product":
        raise OptionError(f"alpha and beta need 'sum-product', not {options.semiring!r}")
    if not is_widened(dtype, factor_type):
        return dtype
    if is_fixed:
        raise DTypeError(f"alpha or beta is a {factor_type.__name__}, but dtype is {dtype}")
    return np.result_type(working_dtype(dtype), factor_type())


def dtype_for(factors: Factors, dtype: DType, is_fixed: bool, options: Options) -> DType:
    """`scaled_dtype`, which also raises if that cannot hold the factors."""
    dtype = scaled_dtype(dtype, is_fixed, widest_type(factors), options)
    as_array(factors, dtype)
    return dtype


def as_array(factors: Factors, dtype: DType) -> Array:
    """The factors as a runner takes them for a result of this dtype."""
    try:
        with np.errstate(all="ignore"):
            return np.array(factors, working_dtype(dtype))
    except OverflowError:
        alpha, beta = map(shown, factors)
        raise OptionError(f"{dtype} cannot hold both alpha={alpha} and beta={beta}") from None


def _read_number(name: str, value: Any) -> Any:
    """NumPy's scalars count as Python's."""
    if isinstance(value, np.generic | np.ndarray):
        is_plain = not value.ndim and (isinstance(value, np.generic) or type(value) is np.ndarray)
        if is_plain and (kind := _OF_KIND.get(working_dtype(value.dtype).kind)):
            return kind(value)
    else:
        for kind in _KEPT_KINDS:
            if isinstance(value, kind):
                return kind(value)
    raise ArgumentError(
        f"{name} must be an int, a float or a complex number, not a {type(value).__name__}; "
        "a factor that is an array goes in the equation, as an operand"
    )
