"""Reductions along axes, which stay with length 1. A sum is an einsum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

from einfold.errors import DTypeError, ShapeError
from einfold.executor.backend import Array
from einfold.planner.dtypes import is_narrow_float, require_cast, working_dtype
from einfold.planner.form import Form
from einfold.program.checks import read_axes, require_axis
from einfold.program.contracting import accumulated_dtype
from einfold.program.primitive import (
    NO_DERIVATIVES,
    NOT_LINEAR,
    Lack,
    Machine,
    Primitive,
    Tangent,
)
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.joining import concatenate
from einfold.program.primitives.shapes import reshape, transpose
from einfold.program.primitives.slices import part
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, provides


@dataclass(frozen=True)
class Reduction(Primitive, is_abstract=True):
    """Stands behind the arrays' method of the same name."""

    axes: tuple[int, ...]

    lacks: ClassVar[Mapping[str, Lack]] = {"transposition": NOT_LINEAR}
    needs_elements: ClassVar[bool] = False

    def infer(self, x: Form) -> Form:
        shape, axes = x.shape, self.axes
        lengths = [shape[require_axis(n, shape)] for n in axes]
        if len(set(axes)) < len(axes) or (self.needs_elements and 0 in lengths):
            needs = "distinct axes" + " with elements" * self.needs_elements
            raise ShapeError(f"{self.name} needs {needs}, not {axes} of {shape}")
        return Form(tuple(1 if n in axes else length for n, length in enumerate(shape)), x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return methodcaller(self.name, axis=self.axes, keepdims=True)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))(*operands)

    @classmethod
    def apply(cls, a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        axes = read_axes(range(a.ndim) if axis is None else axis, a.ndim)
        result = cls(tuple(sorted(axes)))(a) if axes else a
        kept = [length for at, length in enumerate(a.shape) if at not in axes]
        return result if keepdims else reshape(result, kept)


class Max(Reduction):
    needs_elements = True

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        (x,), wide = operands, working_dtype(result.dtype)
        is_best = (x == result) | (x != x)  # A NaN is what the result is made of.
        total = where(is_best, astype(tangents[0], wide), 0).sum(self.axes, keepdims=True)
        return total / astype(is_best, wide).sum(self.axes, keepdims=True)


class Min(Max):
    pass


class Prod(Reduction):
    def infer(self, x: Form) -> Form:
        require_accumulated(self.name, x)
        return super().infer(x)

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """Halves are multiplied until one factor is left. Nothing divides, so a 0 does no harm."""
        kept = [n for n in range(result.ndim) if n not in self.axes]
        count = prod(operands[0].shape[n] for n in self.axes)
        x, dx = (
            reshape(transpose(each, (*self.axes, *kept)), (count, *result.shape))
            for each in (*operands, *tangents)
        )
        while (half := len(x) // 2) > 0:
            (a, b, odd), (da, db, dodd) = (
                [part(each, 0, half), part(each, 0, half, 2 * half), part(each, 0, 2 * half, None)]
                for each in (x, dx)
            )
            x, dx = a * b, da * b + db * a
            if len(odd):
                x, dx = concatenate([x, odd]), concatenate([dx, dodd])
        return dx.sum(0)


class _Logical(Reduction, is_abstract=True):
    lacks = NO_DERIVATIVES

    def infer(self, x: Form) -> Form:
        require_cast(x.dtype, np.dtype(bool), "no", f"the operand of {self.name}")
        return super().infer(x)

    @classmethod
    def apply(cls, a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        return super().apply(astype(a, bool), axis, keepdims=keepdims)


class Any_(_Logical):
    pass


class All(_Logical):
    pass


provides(np.any)(Any_.apply)
provides(np.all)(All.apply)
provides(np.max, np.amax)(Max.apply)
provides(np.min, np.amin)(Min.apply)


def require_accumulated(name: str, x: Form) -> None:
    """Raise unless NumPy's running sums and products keep this dtype, and lose no digits in it."""
    if is_narrow_float(x.dtype) or accumulated_dtype(x.dtype) != x.dtype:
        raise DTypeError(f"{name} does not take {x.dtype}")


def accumulated(function: Callable[[Tracer], Tracer], a: Tracer, dtype: Any) -> Tracer:
    """A sum or a product in `dtype`, or in NumPy's default. It is worked out in a wide one."""
    a = astype(a, accumulated_dtype(a.dtype) if dtype is None else dtype)
    return astype(function(astype(a, working_dtype(accumulated_dtype(a.dtype)))), a.dtype)


@provides(np.prod)
def _prod(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    return accumulated(lambda x: Prod.apply(x, axis, keepdims=keepdims), a, dtype)


@provides(np.mean)
def _mean(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    a = astype(a, (a.dtype if a.form.is_inexact else np.float64) if dtype is None else dtype)
    total = a.sum(axis, working_dtype(a.dtype), keepdims=keepdims)
    return astype(total / _count(a, axis), a.dtype)


@provides(np.var)
def _var(a: Tracer, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tracer:
    dtype = a.real.dtype if a.form.is_inexact else np.dtype(np.float64)
    x = astype(a, working_dtype(a.dtype if a.form.is_inexact else dtype))
    x = x - _mean(x, axis, keepdims=True)
    total = (x * x.conj()).real.sum(axis, keepdims=keepdims)
    return astype(total / max(_count(a, axis) - ddof, 0), dtype)


provides(np.std)(lambda *arguments, **keywords: np.sqrt(_var(*arguments, **keywords)))


def _count(a: Tracer, axis: Any) -> int:
    return a.size if axis is None else prod(a.shape[n] for n in read_axes(axis, a.ndim))
