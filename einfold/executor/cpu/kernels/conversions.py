"""Vectors that have another dtype in memory. Only half precision is ever written back."""

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import I32, Function, Value, Word
from einfold.executor.cpu.kernels.vectors import Vectors
from einfold.planner.dtypes import DType, is_half


class ConvertedVectors(Vectors):
    """They convert as C does, and so as NumPy does."""

    def __init__(self, f: Function, stored: DType, working: DType, lanes: int) -> None:
        super().__init__(f, working, lanes)
        self._stored_kind = "f" if is_half(stored) else stored.kind
        self._is_half, self._is_bfloat = is_half(stored), stored.name == "bfloat16"
        self._stored = Vectors(f, np.dtype(np.int16) if is_half(stored) else stored, lanes)
        self._halves, self._singles, self._words = (
            ir.VectorType(kind, lanes) for kind in (ir.HalfType(), ir.FloatType(), I32)
        )

    def load(self, address: Word, mask: Value = None) -> Value:
        gains_a_part = self.parts > self._stored.parts
        if gains_a_part and mask is not None:
            mask = self.shuffle(mask, mask, range(0, self._width, 2))
        numbers = self._stored.load(address, mask)
        numbers = self._cast(self._widened(numbers) if self._is_half else numbers)
        if not gains_a_part:
            return numbers
        lanes = (self.lanes if n % 2 else n // 2 for n in range(self._width))
        return self.shuffle(numbers, ir.Constant(numbers.type, None), lanes)

    def store(self, address: Word, vector: Value, mask: Value = None) -> None:
        builder, narrow = self._f.ir, self._stored.zero.type
        if self._is_bfloat:
            bits = builder.trunc(builder.lshr(self._rounded(vector), self._word(16)), narrow)
        else:
            bits = builder.bitcast(builder.fptrunc(vector, self._halves), narrow)
        self._stored.store(address, bits, mask)

    def _widened(self, bits: Value) -> Value:
        builder = self._f.ir
        if self._is_bfloat:  # The upper half of a float32.
            shifted = builder.shl(builder.zext(bits, self._words), self._word(16))
            return builder.bitcast(shifted, self._singles)
        return builder.fpext(builder.bitcast(bits, self._halves), self._singles)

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
