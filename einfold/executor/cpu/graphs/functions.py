"""Functions of vectors of floats. They are right to within three units in the last place."""

from math import factorial, inf, log, nan

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import Function, Value
from einfold.planner.dtypes import DType

# By the bits of a float, the terms of each series at which the rest is below its rounding error.
_EXP_TERMS, _LOG_TERMS = {32: 7, 64: 13}, {32: 4, 64: 10}
# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.121944400546905827679e-4
_TANH_IS_1 = 20


class Functions:
    """It emits them for vectors of one dtype and width."""

    def __init__(self, f: Function, dtype: DType, lanes: int) -> None:
        self._f, self._ir, self._lanes, self._float = f, f.ir, lanes, np.finfo(dtype)
        self._bits = self._float.bits
        self._type = ir.VectorType(ir.FloatType() if self._bits == 32 else ir.DoubleType(), lanes)
        self._integers = ir.VectorType(ir.IntType(self._bits), lanes)

    def exp(self, x: Value) -> Value:
        builder, zero = self._ir, self._constant(0)
        # Underflowing by multiplication would be slow, and masked scores do it all the time.
        is_zero = self._is(x, "<", log(self._float.smallest_subnormal) - log(2))
        x = self._at_most(builder.select(is_zero, zero, x), log(self._float.max) + 1)
        exponent, rest = self._reduced(x)
        half = builder.ashr(exponent, self._integer(1))  # The whole may be past a float's range.
        result = builder.fadd(rest, self._constant(1))
        for part in (half, builder.sub(exponent, half)):
            result = builder.fmul(result, self._power_of_2(part))
        return builder.select(is_zero, zero, result)

    def tanh(self, x: Value) -> Value:
        """t / (t + 2) for t = exp(2 |x|) - 1, which loses no digits near 0."""
        builder = self._ir
        size = self._at_most(self._intrinsic("fabs", x), _TANH_IS_1)
        exponent, rest = self._reduced(builder.fadd(size, size))
        scale = self._power_of_2(exponent)
        t = self._intrinsic("fmuladd", scale, rest, builder.fsub(scale, self._constant(1)))
        return self._intrinsic("copysign", builder.fdiv(t, builder.fadd(t, self._constant(2))), x)

    def log(self, x: Value) -> Value:
        builder, constant, digits = self._ir, self._constant, self._float.nmant
        is_subnormal = self._is(x, "<", self._float.smallest_normal)
        normal = builder.fmul(x, builder.select(is_subnormal, constant(2.0**digits), constant(1)))
        bits, shift = self._as_integers(normal), self._integer(digits)
        exponent = builder.ashr(builder.sub(bits, self._as_integers(constant(0.5**0.5))), shift)
        near_1 = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), self._type)
        if self._bits == 64:  # Few processors convert vectors of 64-bit integers.
            exponent = builder.trunc(exponent, ir.VectorType(ir.IntType(32), self._lanes))
        lift = builder.select(is_subnormal, constant(digits), constant(0))
        whole = builder.fsub(builder.sitofp(exponent, self._type), lift)
        # log(1 + y) = 2 atanh(z) for z = y / (y + 2), and 2 z = y - z y.
        y = builder.fsub(near_1, constant(1))
        z = builder.fdiv(y, builder.fadd(y, constant(2)))
        square = builder.fmul(z, z)
        odd = self._series(square, [2 / (2 * n + 3) for n in range(_LOG_TERMS[self._bits])])
        small = builder.fmul(z, builder.fsub(builder.fmul(square, odd), y))
        small = self._intrinsic("fmuladd", whole, constant(_LOG_2_LOW), small)
        result = self._intrinsic("fmuladd", whole, constant(_LOG_2_HIGH), builder.fadd(y, small))
        result = builder.select(self._is(x, "<", inf), result, x)
        at_most_0 = builder.select(self._is(x, "==", 0), constant(-inf), constant(nan))
        return builder.select(self._is(x, "<=", 0), at_most_0, result)

    def sqrt(self, x: Value) -> Value:
        return self._intrinsic("sqrt", x)

    def isnan(self, x: Value) -> Value:
        return self._as_bools(self._ir.fcmp_unordered("uno", x, x))

    def isfinite(self, x: Value) -> Value:
        return self._as_bools(self._is(self._intrinsic("fabs", x), "<", inf))

    def _as_bools(self, truth: Value) -> Value:
        return self._ir.zext(truth, ir.VectorType(ir.IntType(8), self._lanes))

    def _reduced(self, x: Value) -> tuple[Value, Value]:
        """The integer n and the small r for which exp(x) = 2**n (1 + r)."""
        builder, constant = self._ir, self._constant
        rounder = constant(1.5 * 2.0**self._float.nmant)  # Adding it leaves an integer's bits.
        rounded = self._intrinsic("fmuladd", x, constant(1 / log(2)), rounder)
        whole = builder.fsub(rounded, rounder)
        for part in (_LOG_2_HIGH, _LOG_2_LOW):
            x = self._intrinsic("fmuladd", whole, constant(-part), x)
        tail = self._series(x, [1 / factorial(n + 2) for n in range(_EXP_TERMS[self._bits] - 1)])
        exponent = builder.sub(self._as_integers(rounded), self._as_integers(rounder))
        return exponent, self._intrinsic("fmuladd", builder.fmul(x, x), tail, x)

    def _power_of_2(self, exponent: Value) -> Value:
        biased = self._ir.add(exponent, self._integer(self._float.maxexp - 1))
        return self._ir.bitcast(self._ir.shl(biased, self._integer(self._float.nmant)), self._type)

    def _series(self, x: Value, coefficients: list[float]) -> Value:
        total = self._constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._intrinsic("fmuladd", total, x, self._constant(coefficient))
        return total

    def _at_most(self, x: Value, limit: float) -> Value:
        """NaN stays."""
        return self._ir.select(self._is(x, ">", limit), self._constant(limit), x)

    def _is(self, x: Value, comparison: str, number: float) -> Value:
        return self._ir.fcmp_ordered(comparison, x, self._constant(number))

    def _intrinsic(self, name: str, *arguments: Value) -> Value:
        return self._f.intrinsic(f"llvm.{name}.v{self._lanes}f{self._bits}", self._type, arguments)

    def _constant(self, value: float) -> Value:
        return ir.Constant(self._type, [float(value)] * self._lanes)

    def _integer(self, value: int) -> Value:
        return ir.Constant(self._integers, [value] * self._lanes)

    def _as_integers(self, x: Value) -> Value:
        return self._ir.bitcast(x, self._integers)
