"""Vectors whose sums and products are another semiring's. The tiles are the same for all."""

from math import factorial, log

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import Function, Value, Word
from einfold.executor.cpu.kernels.vectors import Factor, Vectors
from einfold.planner.dtypes import DType
from einfold.planner.semiring import SUM_PRODUCT, Semiring

# By the bits of a float, the terms of each series at which the rest is below its rounding error.
_EXP_TERMS, _LOG_TERMS = {32: 7, 64: 13}, {32: 5, 64: 11}


def vectors_of(
    f: Function, dtype: DType, semiring: Semiring, lanes: int, fused: bool = True
) -> Vectors:
    if semiring == SUM_PRODUCT:
        return Vectors(f, dtype, lanes, fused)
    kind = LogVectors if semiring.add == "logaddexp" else ExtremeVectors
    return kind(f, dtype, lanes, semiring)


class ExtremeVectors(Vectors):
    """A sum is the largest term, or the smallest, or NaN if any term is."""

    def __init__(self, f: Function, dtype: DType, lanes: int, semiring: Semiring) -> None:
        super().__init__(f, dtype, lanes)
        self._beats = "<" if semiring.add == "minimum" else ">"
        self._multiply = f.ir.fadd if semiring.multiply == "add" else f.ir.fmul
        self.zero, self.one = self._constant(semiring.zero), self._constant(semiring.one)
        self.empty_sum = (self.zero,)

    def add_product(self, left: Factor, right: Value, total: Factor) -> Factor:
        return (self._better(self._multiply(left[0], right), total[0]),)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._multiply(a, b)

    def add(self, a: Value, b: Value) -> Value:
        return self._better(a, b)

    def _better(self, a: Value, b: Value) -> Value:
        is_nan = self._f.ir.fcmp_unordered("uno", a, a)
        return self._f.ir.select(is_nan, a, self._better_or_second(a, b))

    def _better_or_second(self, a: Value, b: Value) -> Value:
        """`b` if either is NaN, which is what makes it one instruction on x86."""
        return self._f.ir.select(self._f.ir.fcmp_ordered(self._beats, a, b), a, b)

    def _constant(self, value: float) -> Value:
        return ir.Constant(self._type, [float(value)] * self.lanes)


class LogVectors(ExtremeVectors):
    """A running sum is its largest term, and the sum of exp(term - largest).

    No exponent is positive, so nothing overflows, and what underflows is below the sum's rounding.
    """

    def __init__(self, f: Function, dtype: DType, lanes: int, semiring: Semiring) -> None:
        super().__init__(f, dtype, lanes, semiring)
        self._float = np.finfo(dtype)
        self._integers = ir.VectorType(ir.IntType(self._bits), lanes)
        # Starting from -inf would take -inf from -inf.
        self.empty_sum = (self._constant(self._float.min), self._constant(0))

    def add_product(self, left: Factor, right: Value, total: Factor) -> Factor:
        return self._with(total, self._multiply(left[0], right), None)

    def join(self, a: Factor, b: Factor) -> Factor:
        return self._with(a, *b)

    def add(self, a: Value, b: Value) -> Value:
        builder = self._f.ir
        larger, gap = self._better(a, b), self._minus_abs(builder.fsub(a, b))
        return self._shifted(larger, builder.fadd(self._exp(gap), self._constant(1)))

    def add_lanes(self, vector: Value) -> Value:
        for level in range(self.lanes.bit_length() - 1):
            partners = (lane ^ 1 << level for lane in range(self.lanes))
            vector = self.add(vector, self.shuffle(vector, vector, partners))
        return self.shuffle(vector, vector, [0])

    def finish(self, total: Factor, flags: Word) -> Value:
        builder, (largest, count) = self._f.ir, total
        # Terms of -inf alone have added next to nothing, and any other term at least 1.
        is_empty = builder.fcmp_ordered("<", count, self._constant(0.5))
        is_empty = builder.and_(is_empty, builder.fcmp_ordered("ord", largest, largest))
        return builder.select(is_empty, self.zero, self._shifted(largest, count))

    def _with(self, total: Factor, term: Value, times: Value) -> Factor:
        """A running sum with `term` added once, or else `times` times."""
        builder, (largest, count) = self._f.ir, total
        ratio = self._exp(self._minus_abs(builder.fsub(term, largest)))
        if times is None:
            rescaled = self._multiply_add(count, ratio, self._constant(1))
            grown = builder.fadd(count, ratio)
        else:
            rescaled = self._multiply_add(count, ratio, times)
            grown = self._multiply_add(times, ratio, count)
        leads = builder.fcmp_ordered(">", term, largest)
        return self._better(term, largest), builder.select(leads, rescaled, grown)

    def _minus_abs(self, x: Value) -> Value:
        bits = self._f.ir.or_(self._as_integers(x), self._as_integers(self._constant(-0.0)))
        return self._f.ir.bitcast(bits, self._type)

    def _exp(self, x: Value) -> Value:
        """For x up to 0. NaN, and anything far below, gives a number too small to count."""
        builder, constant, fused = self._f.ir, self._constant, self._multiply_add
        # Half the range of exponents, so that no product of two is a slow subnormal.
        x = self._better_or_second(x, constant((self._float.minexp // 2 + 2) * log(2)))
        # Adding this rounds to an integer, and leaves it in the lowest bits.
        rounder = constant(1.5 * 2.0**self._float.nmant)
        rounded = fused(x, constant(1 / log(2)), rounder)
        # The error of this product grows with -x, far more slowly than exp(x) shrinks.
        rest = fused(builder.fsub(rounded, rounder), constant(-log(2)), x)
        power = self._series(rest, [1 / factorial(n) for n in range(_EXP_TERMS[self._bits])])
        exponent = builder.shl(self._as_integers(rounded), self._integer(self._float.nmant))
        return builder.bitcast(builder.add(self._as_integers(power), exponent), self._type)

    def _shifted(self, shift: Value, x: Value) -> Value:
        """shift + log(x), for a positive x."""
        builder, constant = self._f.ir, self._constant
        mantissa_bits, bits = self._integer(self._float.nmant), self._as_integers(x)
        exponent = builder.ashr(
            builder.sub(bits, self._as_integers(constant(0.5**0.5))), mantissa_bits
        )
        near_1 = builder.bitcast(
            builder.sub(bits, builder.shl(exponent, mantissa_bits)), self._type
        )
        # log(y) = 2 atanh((y - 1) / (y + 1))
        z = builder.fdiv(builder.fsub(near_1, constant(1)), builder.fadd(near_1, constant(1)))
        odd = [2 / (2 * n + 1) for n in range(_LOG_TERMS[self._bits])]
        fraction = builder.fmul(z, self._series(builder.fmul(z, z), odd))
        whole = builder.sitofp(exponent, self._type)
        return builder.fadd(shift, self._multiply_add(whole, constant(log(2)), fraction))

    def _series(self, x: Value, coefficients: list[float]) -> Value:
        total = self._constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._multiply_add(total, x, self._constant(coefficient))
        return total

    def _as_integers(self, x: Value) -> Value:
        return self._f.ir.bitcast(x, self._integers)

    def _integer(self, value: int) -> Value:
        return ir.Constant(self._integers, [value] * self.lanes)
