"""Vectors that have another dtype in memory. Only half precision is ever written back."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import I32, Function, Value, Word
from einfold.executor.cpu.kernels.vectors import Vectors
from einfold.planner.dtypes import FLOAT8, DType, is_narrow_float, working_dtype


class ConvertedVectors(Vectors):
    """They convert as C does, and so as NumPy does."""

    def __init__(self, f: Function, stored: DType, working: DType, lanes: int) -> None:
        super().__init__(f, working, lanes)
        self._is_narrow, self._name = is_narrow_float(stored), stored.name
        self._stored_kind, self._is_bfloat = working_dtype(stored).kind, stored.name == "bfloat16"
        bits = np.dtype(f"i{stored.itemsize}") if self._is_narrow else stored
        self._stored = Vectors(f, bits, lanes)
        self._halves, self._singles, self._words = (
            ir.VectorType(kind, lanes) for kind in (ir.HalfType(), ir.FloatType(), I32)
        )

    def load_all(self, addresses: Sequence[Word], mask: Value = None) -> list[Value]:
        if self.parts > self._stored.parts and mask is not None:
            mask = self.shuffle(mask, mask, range(0, self._width, 2))
        return list(map(self._from_stored, self._stored.load_all(addresses, mask)))

    def store_all(
        self, addresses: Sequence[Word], vectors: Sequence[Value], mask: Value = None
    ) -> None:
        self._stored.store_all(addresses, list(map(self._narrowed, vectors)), mask)

    def _from_stored(self, numbers: Value) -> Value:
        numbers = self._cast(self._widened(numbers) if self._is_narrow else numbers)
        if self.parts <= self._stored.parts:
            return numbers
        lanes = (self.lanes if n % 2 else n // 2 for n in range(self._width))
        return self.shuffle(numbers, ir.Constant(numbers.type, None), lanes)

    def _narrowed(self, vector: Value) -> Value:
        builder, narrow = self._f.ir, self._stored.zero.type
        if self._is_bfloat:
            return builder.trunc(builder.lshr(self._rounded(vector), self._word(16)), narrow)
        return builder.bitcast(builder.fptrunc(vector, self._halves), narrow)

    def _widened(self, bits: Value) -> Value:
        builder = self._f.ir
        if self._is_bfloat:  # The upper half of a float32.
            shifted = builder.shl(builder.zext(bits, self._words), self._word(16))
            return builder.bitcast(shifted, self._singles)
        if self._name in FLOAT8:
            return self._from_float8(bits)
        return builder.fpext(builder.bitcast(bits, self._halves), self._singles)

    def _from_float8(self, codes: Value) -> Value:
        """An e5m2 is the upper byte of a float16. An e4m3 becomes one that is 256 times too small
        if its exponent gets a leading 0, but for its NaN, which has every bit set."""
        builder, shorts = self._f.ir, ir.VectorType(ir.IntType(16), self.lanes)

        def short(value: int) -> Value:
            return ir.Constant(shorts, [value] * self.lanes)

        if self._name == "float8_e5m2":
            bits = builder.shl(builder.zext(codes, shorts), short(8))
            return builder.fpext(builder.bitcast(bits, self._halves), self._singles)
        bits = builder.and_(builder.shl(builder.sext(codes, shorts), short(7)), short(~0x4000))
        is_nan = builder.icmp_unsigned("==", builder.and_(bits, short(0x3F80)), short(0x3F80))
        halves = builder.bitcast(builder.select(is_nan, short(0x7E00), bits), self._halves)
        scale = ir.Constant(self._singles, [256.0] * self.lanes)
        return builder.fmul(builder.fpext(halves, self._singles), scale)

    def _cast(self, numbers: Value) -> Value:
        builder, kind = self._f.ir, self._stored_kind
        wanted = ir.VectorType(self._number, numbers.type.count)
        if kind == "b":  # Any byte but 0 is true.
            numbers = builder.icmp_unsigned("!=", numbers, self._stored.zero)
        if kind in "fc":
            cast = builder.fpext if self._bits == 64 else builder.fptrunc
        elif self._is_float:
            cast = builder.sitofp if kind == "i" else builder.uitofp
        elif self._bits < numbers.type.element.width:
            cast = builder.trunc
        else:
            cast = builder.sext if kind == "i" else builder.zext
        return cast(numbers, wanted)

    def _rounded(self, vector: Value) -> Value:
        """Bits whose upper half is the nearest bfloat16, ties to even."""
        builder = self._f.ir
        bits = builder.bitcast(vector, self._words)
        is_odd = builder.and_(builder.lshr(bits, self._word(16)), self._word(1))
        rounded = builder.add(bits, builder.add(is_odd, self._word(0x7FFF)))
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.select(is_nan, self._word(0x7FC00000), rounded)

    def _word(self, value: int) -> Value:
        return ir.Constant(self._words, [value] * self.lanes)
