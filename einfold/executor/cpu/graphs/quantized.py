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
        self._widest = _VECTORS_AT_ONCE * vector_bytes // dtype.itemsize
        self._lanes = min(self._widest, _MOST_LANES)

    def emit(self) -> None:
        f, rows, size = self._f, self._rows, self._dtype.itemsize
        if self._has_factor:
            dense = (1, 0, 0, 0, size, 0, rows.length, 0, size, size, rows.length * size, 0)
            with f.when(self._fits(self._widest, dense)):
                self._sum_of_neighbours()
                f.leave()
        # The strides of the factor and the result: along the sum, across it, or with no factor.
        for last in ((size, 0), (0, size)) if self._has_factor else ((size,),):
            with f.when(self._fits(self._lanes, (1, 0, 0, 0, *last))):
                self._vectors(is_sum=not last[-1])
                f.leave()
        for starts in rows.starts():
            for at in f.range(0, rows.length):
                codes, *parameters, result = (x + n * at for x, n in zip(starts, rows.strides))
                weight = self._weights(codes, self._group(parameters, 1), 1)
                self._write(result, weight, self._load(parameters[-1], 1))
        f.leave()

    def _fits(self, lanes: int, wanted: Sequence[Word | int]) -> Word:
        """Whether rows are whole vectors, with these strides along a row and then between rows."""
        rows = self._rows
        fits = (rows.length % lanes).equals(0)
        for stride, own in zip((*rows.strides, *rows.row_strides), wanted):
            fits &= stride.equals(own)
        return fits

    def _sum_of_neighbours(self) -> None:
        """The usual case, in which the groups follow each other and make one sum. It needs so few
        pointers that they stay in registers."""
        f, rows, lanes, size = self._f, self._rows, self._widest, self._dtype.itemsize
        codes, half, scales, offsets, factor, result = rows.firsts
        total, at = f.variable(ir.Constant(vector_of(self._dtype, lanes), None)), f.variable(0)
        masks, lowering = self._half(half, lanes)
        for row in f.range(0, rows.count * size, size):
            scale, offset = (repeated(f, self._dtype, lanes, x + row) for x in (scales, offsets))
            group = _Group(masks, f.ir.fmul(scale, lowering), offset)
            for _ in f.rows(at.value, at.value + rows.length, lanes):
                weights = self._weights(codes + at.value, group, lanes)
                factors = self._load(factor + at.value * size, lanes)
                total.value = self._multiply_add(weights, factors, total.value)
                at.value += lanes
        f.store(result, f.ir.fadd(self._load(result, 1), self._added_up(total.value)))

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
        masks, lowering = self._half(addresses[0], lanes)
        scale, offset = (repeated(self._f, self._dtype, lanes, at) for at in addresses[1:3])
        return _Group(masks, self._f.ir.fmul(scale, lowering), offset)

    def _half(self, address: Word, lanes: int) -> tuple[Value, Value]:
        """The mask for one half of each byte, and the factor that makes up for its place."""
        f = self._f
        mask = ir.Constant(ir.VectorType(I32, 1), [2**self._bits - 1])
        lowering = ir.Constant(vector_of(self._dtype, 1), [1.0])
        if self._bits == 4:
            half = f.load_as(vector_of(_BYTE, 1), address)
            is_high = f.ir.icmp_unsigned("!=", half, ir.Constant(half.type, None))
            mask = f.ir.select(is_high, ir.Constant(mask.type, [0xF0]), mask)
            lowering = f.ir.select(is_high, ir.Constant(lowering.type, [1 / 16]), lowering)
        return spread(f, mask, lanes), spread(f, lowering, lanes)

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
