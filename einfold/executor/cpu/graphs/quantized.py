"""The loops over quantized weights. A row is one group, so its scale stays in a register."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import I32, Function, Value, Word, raw
from einfold.executor.cpu.graphs.rows import Rows, repeated, spread, vector_of
from einfold.planner.dtypes import DType

_VECTORS_AT_ONCE, _MOST_LANES = 4, 32  # Enough sums to overlap, within the usual smallest group.
_BYTE = np.dtype(np.uint8)


class _Group(NamedTuple):
    """A byte's upper half is not shifted down. Its scale is that much smaller instead."""

    masks: Value
    scales: Value
    offsets: Value


class QuantizedLoop:
    """The arrays are the codes, halves, scales and offsets, perhaps a factor, and the result."""

    def __init__(self, f: Function, rows: Rows, bits: int, dtype: DType, vector_bytes: int) -> None:
        self._f, self._rows, self._bits, self._dtype = f, rows, bits, dtype
        self._has_factor = len(rows.strides) > 5
        self._lanes = min(_VECTORS_AT_ONCE * vector_bytes // dtype.itemsize, _MOST_LANES)

    def emit(self) -> None:
        f, rows, size = self._f, self._rows, self._dtype.itemsize
        # The strides of the factor and the result: along the sum, across it, or with no factor.
        for last in ((size, 0), (0, size)) if self._has_factor else ((size,),):
            fits = (rows.length % self._lanes).equals(0)
            for stride, wanted in zip(rows.strides, (1, 0, 0, 0, *last)):
                fits &= stride.equals(wanted)
            with f.when(fits):
                self._vectors(is_sum=not last[-1])
                f.leave()
        for starts in rows.starts():
            for at in f.range(0, rows.length):
                codes, *parameters, result = (x + n * at for x, n in zip(starts, rows.strides))
                weight = self._weights(codes, self._group(parameters, 1), 1)
                self._write(result, weight, self._load(parameters[-1], 1))
        f.leave()

    def _vectors(self, is_sum: bool) -> None:
        f, rows, lanes, size = self._f, self._rows, self._lanes, self._dtype.itemsize
        zero = ir.Constant(vector_of(self._dtype, lanes), None)
        total, left = f.variable(zero), f.variable(rows.count)
        for codes, *parameters, result in rows.starts():
            group, factor = self._group(parameters, lanes), parameters[-1]
            held = None if is_sum else repeated(f, self._dtype, lanes, factor)
            for at in f.rows(Word(f, raw(0)), rows.length, lanes):
                weights = self._weights(codes + at, group, lanes)
                if is_sum:
                    factors = self._load(factor + at * size, lanes)
                    total.value = self._multiply_add(weights, factors, total.value)
                else:
                    self._write(result + at * size, weights, held)
            left.value -= 1
            if is_sum:
                with f.when(rows.row_strides[-1] | left.value.equals(0)):
                    f.store(result, f.ir.fadd(self._load(result, 1), self._added_up(total.value)))
                    total.value = zero

    def _group(self, addresses: Sequence[Word], lanes: int) -> _Group:
        f, dtype, builder = self._f, self._dtype, self._f.ir
        half, scale, offset = (
            f.load_as(vector_of(kind, 1), at) for kind, at in zip((_BYTE, dtype, dtype), addresses)
        )
        is_high = builder.icmp_unsigned("!=", half, ir.Constant(half.type, None))
        mask = ir.Constant(ir.VectorType(I32, 1), [2**self._bits - 1])
        if self._bits == 4:
            mask = builder.select(is_high, ir.Constant(mask.type, [0xF0]), mask)
            lowered = builder.fmul(scale, ir.Constant(scale.type, [1 / 16]))
            scale = builder.select(is_high, lowered, scale)
        return _Group(*(spread(f, each, lanes) for each in (mask, scale, offset)))

    def _weights(self, address: Word, group: _Group, lanes: int) -> Value:
        builder = self._f.ir
        codes = builder.zext(self._f.load_as(vector_of(_BYTE, lanes), address), group.masks.type)
        levels = builder.sitofp(builder.and_(codes, group.masks), group.scales.type)
        return self._multiply_add(levels, group.scales, group.offsets)

    def _write(self, address: Word, weights: Value, factors: Value) -> None:
        if self._has_factor:
            weights = self._multiply_add(weights, factors, self._load(address, weights.type.count))
        self._f.store(address, weights)

    def _added_up(self, vector: Value) -> Value:
        builder = self._f.ir
        while (half := vector.type.count // 2) > 0:
            picks = (
                ir.Constant(ir.VectorType(I32, half), [*range(n, n + half)]) for n in (0, half)
            )
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, each) for each in picks))
        return vector

    def _load(self, address: Word, lanes: int) -> Value:
        return self._f.load_as(vector_of(self._dtype, lanes), address)

    def _multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        name = f"llvm.fmuladd.v{a.type.count}f{8 * self._dtype.itemsize}"
        return self._f.intrinsic(name, a.type, [a, b, c])
