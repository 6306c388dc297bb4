"""NumPy's promotion rules, written into the graph as casts so that every device follows them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from einfold.cache import on_release
from einfold.errors import DTypeError
from einfold.executor.backend import Array
from einfold.options import shown
from einfold.planner.dtypes import DType, is_narrow_float, read_dtype
from einfold.planner.form import Form
from einfold.program.primitive import Linear, Machine
from einfold.program.tracer import PYTHON_NUMBERS, Tracer, as_tracer, is_weak, provides

_WEAK_KINDS = {"i": int, "u": int, "f": float, "c": complex}


@dataclass(frozen=True)
class Cast(Linear):
    """A complex number that is cast to a real one loses its imaginary part."""

    dtype: DType
    is_checked: bool
    """Whether an integer must fit, as a Python integer must."""

    def infer(self, x: Form) -> Form:
        return Form(x.shape, self.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        if x.dtype.kind == "c" and self.dtype.kind not in "bcO":
            return lambda array: array.real.astype(self.dtype)
        if self.is_checked and x.dtype.kind in "iu" and self.dtype.kind in "iu":
            return self._narrow
        return lambda array: array.astype(self.dtype)

    def _narrow(self, array: Array) -> Array:
        for number in (array.min(), array.max()) if array.size else ():
            number_as(int(number), self.dtype)
        return array.astype(self.dtype)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return self(*operands)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return cotangent


@provides(np.astype, views=True)
def _astype(x: Tracer, dtype: Any, *, copy: bool = True) -> Tracer:
    result = astype(x, dtype)
    return result.apart() if copy or x.is_weak or result.dtype != x.dtype else x


def astype(x: Any, dtype: Any) -> Tracer:
    dtype = dtype if isinstance(dtype, np.dtype) else read_dtype(dtype)
    if type(x) in PYTHON_NUMBERS:
        return as_tracer(number_as(x, dtype))
    x = as_tracer(x)
    return x if x.dtype == dtype and not x.is_weak else Cast(dtype, x.is_weak)(x)


def number_as(number: complex, dtype: DType) -> Array:
    try:
        with np.errstate(over="ignore"):
            return np.array(number, dtype)
    except (OverflowError, TypeError, ValueError):
        raise DTypeError(f"{dtype} cannot hold the number {shown(number)}") from None


def common_dtype(*kinds: Any) -> DType:
    """The common dtype of dtypes and of Python's number types, which yield to one of their kind."""
    try:
        return np.result_type(*(n() if isinstance(n, type) else n for n in _settled(kinds)))
    except TypeError:
        raise DTypeError(f"{_named(kinds)} have no common dtype") from None


@lru_cache(maxsize=1024, typed=True)  # To NumPy, `float` equals its dtype.
def loop_dtypes(ufunc: np.ufunc, *kinds: Any) -> tuple[DType, ...]:
    """The dtypes in which a ufunc takes its operands and gives its result."""
    try:
        return ufunc.resolve_dtypes((*_settled(kinds), None))
    except TypeError:
        raise DTypeError(f"{ufunc.__name__} does not take {_named(kinds)}") from None


on_release(loop_dtypes.cache_clear)  # Its entries are all of one small size.


def _settled(kinds: Sequence[Any]) -> list[Any]:
    """A real Python number yields to bfloat16 too, which NumPy widens in some versions."""
    halves = [kind for kind in kinds if isinstance(kind, np.dtype) and is_narrow_float(kind)]
    return [halves[0] if halves and (kind is int or kind is float) else kind for kind in kinds]


def _named(kinds: Sequence[Any]) -> str:
    return " and ".join(dict.fromkeys(getattr(kind, "__name__", str(kind)) for kind in kinds))


def promoted(operands: Sequence[Any], ufunc: np.ufunc | None = None) -> list[Tracer]:
    """The operands in the dtypes that `ufunc` computes in, or else in their common dtype."""
    operands = [x if is_weak(x) else as_tracer(x) for x in operands]
    kinds = list(map(_kind, operands))
    dtypes = loop_dtypes(ufunc, *kinds) if ufunc else [common_dtype(*kinds)] * len(kinds)
    return list(map(astype, operands, dtypes))


def _kind(operand: Any) -> Any:
    if type(operand) is not Tracer:
        return type(operand)
    return _WEAK_KINDS[operand.dtype.kind] if operand.is_weak else operand.dtype
