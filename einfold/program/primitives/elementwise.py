"""Primitives that work on each element alone. Their operands broadcast."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

from einfold.errors import DTypeError
from einfold.executor.backend import Array
from einfold.planner.dtypes import require_cast
from einfold.planner.form import Form
from einfold.program.checks import broadcast_shapes, same_dtype
from einfold.program.primitive import (
    NO_DERIVATIVES,
    NOT_LINEAR,
    ZERO,
    Lack,
    Linear,
    Machine,
    Primitive,
    Tangent,
    zeros,
)
from einfold.program.primitives.shapes import with_rank
from einfold.program.promotion import astype, loop_dtypes, promoted
from einfold.program.tracer import Tracer, as_array, as_tracer, form_of, is_weak, provides


class Elementwise(Primitive, is_abstract=True):
    lacks: ClassVar[Mapping[str, Lack]] = {"transposition": NOT_LINEAR}

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        rank = max(x.ndim - m for x, m in zip(operands, is_mapped))
        return self(*(with_rank(x, rank) if m else x for x, m in zip(operands, is_mapped)))


class Ufunc(Elementwise, is_abstract=True):
    """Stands behind NumPy's ufunc of the same name. Its function can write to `out`."""

    ufunc: ClassVar[np.ufunc]

    def __init_subclass__(cls, is_abstract: bool = False) -> None:
        super().__init_subclass__(is_abstract)
        if not is_abstract:
            cls.ufunc = getattr(np, cls.name)
            cls.arity = cls.ufunc.nin
            provides(cls.ufunc)(cls().apply)

    def apply(self, *operands: Any) -> Tracer:
        return self(*promoted(operands, self.ufunc))

    def infer(self, *operands: Form) -> Form:
        *taken, dtype = loop_dtypes(self.ufunc, *(form.dtype for form in operands))
        for form, wanted in zip(operands, taken):
            require_cast(form.dtype, wanted, "no", f"an operand of {self.name}")
        return Form(broadcast_shapes(*(form.shape for form in operands)), dtype)

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return getattr(machine.arrays, self.name)  # type: ignore[no-any-return]


class Add(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] + tangents[1]

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return cotangent


class Subtract(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] - tangents[1]

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return -cotangent if position else cotangent


class Negative(Ufunc, Linear):
    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return -cotangent


class Conjugate(Ufunc, Linear):
    def apply(self, x: Tracer) -> Tracer:
        return self(x) if x.dtype.kind == "c" else promoted([x], self.ufunc)[0]

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return self(cotangent)


class Multiply(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        (x, y), (dx, dy) = operands, tangents
        return dx * (x + x) if x is y else dx * y + dy * x

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return cotangent * operands[1 - position]


class Divide(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return (tangents[0] - tangents[1] * result) / operands[1]

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return cotangent / operands[1]  # It is linear in the numerator only.


class FloorDivide(Ufunc):
    lacks: ClassVar[Mapping[str, Lack]] = {
        "linearisation": Lack("refused", "it is a staircase; give it stop_gradient(...) to divide"),
        "transposition": NOT_LINEAR,
    }


class Remainder(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        x, y = map(StopGradient(), operands)
        return tangents[0] - tangents[1] * (x // y)


class Absolute(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        (x,), (dx,) = operands, tangents
        if x.dtype.kind == "c":
            return (dx * (x.conj() / where(result == 0, 1, result))).real
        return dx * (astype(x > 0, x.dtype) - astype(x < 0, x.dtype))


class Maximum(Ufunc):
    _loses: ClassVar[np.ufunc] = np.less

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """The loser's tangent is left out and not multiplied by 0, since it may be infinite."""
        (x, y), (dx, dy) = operands, tangents
        parts = (
            ZERO if tangent is ZERO else where(self._loses(own, other), 0, tangent)
            for tangent, own, other in ((dx, x, y), (dy, y, x))
        )
        return sum(parts, ZERO) * where(x == y, 0.5, astype(1, result.dtype))


class Minimum(Maximum):
    _loses = np.greater


class _Discrete(Ufunc, is_abstract=True):
    lacks = NO_DERIVATIVES


class _Comparison(_Discrete, is_abstract=True):
    def apply(self, *operands: Any) -> Tracer:
        """A Python integer need not fit the dtype of the integers that it is compared with."""
        return super().apply(*map(_widened, operands, operands[::-1]))


def _widened(x: Any, other: Any) -> Any:
    if not is_weak(x) or is_weak(other) or form_of(as_array(other)).dtype.kind not in "iu":
        return x
    if type(x) is Tracer:
        return astype(x, x.dtype) if x.dtype.kind == "i" else x
    limits = np.iinfo(form_of(as_array(other)).dtype)
    return astype(x, np.int64) if type(x) is int and not limits.min <= x <= limits.max else x


for _base, _names in (
    (_Comparison, ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")),
    (_Discrete, ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert", "Isfinite", "Isnan")),
):
    for _name in _names:
        globals()[_name] = type(_name, (_base,), {"__module__": __name__})  # Where pickle looks.


class Where(Elementwise, Linear):
    arity = 3

    def infer(self, condition: Form, x: Form, y: Form) -> Form:
        require_cast(condition.dtype, np.dtype(bool), "no", "the condition")
        return Form(broadcast_shapes(condition.shape, x.shape, y.shape), same_dtype(x, y))

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return machine.arrays.where  # type: ignore[no-any-return]

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return where(operands[0], *((cotangent, 0) if position == 1 else (0, cotangent)))


class Real(Elementwise, Linear):
    may_be_view: ClassVar[bool] = True

    def infer(self, x: Form) -> Form:
        if x.dtype.kind != "c":
            raise DTypeError(f"{self.name} takes a complex operand, not {x.dtype}")
        return Form(x.shape, np.finfo(x.dtype).dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return attrgetter(self.name)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return cotangent


class Imag(Real):
    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return cotangent * -1j


class StopGradient(Elementwise):
    may_be_view: ClassVar[bool] = True
    ignored_tangents: ClassVar[int] = 1

    def infer(self, x: Form) -> Form:
        return x

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return lambda array: array

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return ZERO


@provides(np.where)
def where(condition: Any, x: Any, y: Any) -> Tracer:
    return Where()(astype(condition, bool), *promoted((x, y)))


@provides(np.real, views=True)
def _real(val: Tracer) -> Tracer:
    return Real()(val) if val.dtype.kind == "c" else val


@provides(np.imag, views=True)
def _imag(val: Tracer) -> Tracer:
    return Imag()(val) if val.dtype.kind == "c" else zeros(val.form)


provides(np.logical_not)(lambda x: ~astype(x, bool))
provides(np.logical_and)(lambda x, y: astype(x, bool) & astype(y, bool))
provides(np.logical_or)(lambda x, y: astype(x, bool) | astype(y, bool))


@provides(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tracer:
    clipped = as_tracer(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if clipped.dtype.kind in "iu":  # As in NumPy, a bound may lie beyond the dtype's range.
        limits = np.iinfo(clipped.dtype)
        low = None if type(low) is int and low < limits.min else low
        high = None if type(high) is int and high > limits.max else high
    for bound, limit in ((low, Maximum()), (high, Minimum())):
        clipped = clipped if bound is None else limit.apply(clipped, bound)
    return clipped
