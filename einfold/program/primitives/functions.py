"""The elementary functions: powers, exponentials, logarithms and their kin."""

import math
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from einfold.errors import DTypeError, ProgramError
from einfold.executor.backend import Array
from einfold.lazy import loading
from einfold.planner.form import Form
from einfold.program.primitive import (
    ZERO,
    Machine,
    Tangent,
)
from einfold.program.primitives.elementwise import Elementwise, Ufunc, where
from einfold.program.promotion import astype, promoted
from einfold.program.tracer import Tracer, provides


class Power(Ufunc):
    def apply(self, x: Any, y: Any) -> Tracer:
        base, exponent = promoted((x, y), self.ufunc)
        # Multiplying is many times as quick, and in float32 or wider about as accurate.
        if type(y) in (int, float) and (y == 2 or (y in (3, 4) and base.dtype.char in "fd")):
            square = base * base
            return square if y == 2 else square * (base if y == 3 else square)
        return self(base, exponent)

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        def power(base: Array, exponent: Array, **out: Array) -> Array:
            if exponent.dtype.kind == "i" and (exponent < 0).any():
                raise DTypeError("an integer cannot be raised to a negative integer power")
            return machine.arrays.power(base, exponent, **out)

        return power

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        (x, y), (dx, dy) = operands, tangents
        # At a base of 0, neither slope may be 0 times infinity.
        along_x = y * where((x == 0) & (y == 0), 1, x) ** (y - 1)
        return dx * along_x + dy * (result * np.log(where(x == 0, 1, x)))


class Exp(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] * result


class Log(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] / operands[0]


class Expm1(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] * np.exp(operands[0])


class Log1p(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] / (operands[0] + 1)


class Square(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] * (operands[0] + operands[0])


class Reciprocal(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] * -(result * result)


class Sign(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """A complex number's sign is its direction, which turns."""
        (x,), (dx,) = operands, tangents
        if x.dtype.kind != "c":
            return ZERO
        return (dx * (result.conj() / where(x == 0, 1, abs(x)))).imag * (1j * result)


class Erf(Elementwise):
    """`scipy.special.erf`, of real numbers."""

    def infer(self, x: Form) -> Form:
        if x.dtype not in (np.float32, np.float64):
            raise DTypeError(f"erf takes real numbers, not {x.dtype}")
        return x

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        if find_spec("scipy") is None and machine.arrays is np:
            raise ProgramError("erf needs SciPy, which is not installed where the program runs")
        with loading():
            name = "scipy.special" if machine.arrays is np else "cupyx.scipy.special"
            return import_module(name).erf  # type: ignore[no-any-return]

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        (x,) = operands
        return tangents[0] * (np.exp(-(x * x)) * (2 / math.sqrt(math.pi)))


class Sqrt(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] / (result + result)


class Tanh(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] * (1 - result * result)


class Sin(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] * np.cos(operands[0])


class Cos(Ufunc):
    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return tangents[0] * -np.sin(operands[0])


@provides(math.erf)
def _erf(x: Tracer) -> Tracer:
    dtype = x.dtype if x.dtype.kind == "c" or x.dtype == np.float32 else np.float64
    return Erf()(astype(x, dtype))
