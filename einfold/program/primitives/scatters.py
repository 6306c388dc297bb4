"""Scatters that combine what meets at an index by a maximum, a minimum or a product."""

from collections.abc import Mapping
from math import prod
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from einfold.executor.backend import Array
from einfold.planner.dtypes import working_dtype
from einfold.planner.form import Form
from einfold.program.primitive import NOT_LINEAR, ZERO, Lack, Tangent, zeros
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.indexing import Gather, Scatter, ScatterAdd
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer


class _Combining(Scatter, is_abstract=True):
    lacks: ClassVar[Mapping[str, Lack]] = {"transposition": NOT_LINEAR}

    def cost(self, result: Form, array: Form, indices: Form, values: Form) -> tuple[int, int]:
        """A GPU sorts the values, and makes a pass over them for each bit of their number."""
        elements, nbytes = super().cost(result, array, indices, values)
        return elements + prod(values.shape) * prod(values.shape).bit_length(), 3 * nbytes

    def _write(self, xp: ModuleType, array: Array, offsets: Array, values: Array) -> Array:
        wide = working_dtype(array.dtype)
        combined, values = array.astype(wide, copy=False), values.astype(wide, copy=False)
        if xp is np:
            self.ufunc.at(combined, offsets, values)
        else:
            self.combine_sorted(xp, combined, offsets, values)
        return combined.astype(array.dtype, copy=False)

    def combine_sorted(self, xp: ModuleType, array: Array, offsets: Array, values: Array) -> None:
        """`ufunc.at` without atomic operations, which a GPU lacks for these. Rivals become
        neighbours, and each round doubles how many of those before it a value has taken in."""
        combine, order = getattr(xp, self.ufunc.__name__), offsets.argsort()
        offsets, values = offsets[order], values[order]
        for reach in (1 << bit for bit in range((len(values) - 1).bit_length())):
            are_rivals, later = offsets[reach:] == offsets[:-reach], values[reach:]
            values[reach:] = xp.where(are_rivals, combine(values[:-reach], later), later)
        last = xp.searchsorted(offsets, offsets, "right") - 1
        array[offsets] = combine(array[offsets], values[last])

    def _added(self, array: Tangent, indices: Tracer, values: Tangent, form: Form) -> Tangent:
        if values is ZERO:
            return array
        start = zeros(Form(form.shape, values.dtype)) if array is ZERO else array
        return ScatterAdd(self.axis, self.mode)(start, indices, values)


class ScatterMax(_Combining):
    ufunc: ClassVar[np.ufunc] = np.maximum

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """A tie is split evenly."""
        (array, indices, values), wide = operands, working_dtype(result.dtype)
        best = Gather(self.axis, self.mode)(result, indices)
        wins = [(x == top) | (x != x) for x, top in ((array, result), (values, best))]
        own, others = (
            ZERO if dx is ZERO else where(won, astype(dx, wide), 0)
            for won, dx in zip(wins, tangents[::2])
        )
        count = self._added(astype(wins[0], wide), indices, astype(wins[1], wide), result.form)
        return self._added(own, indices, others, result.form) / count


class ScatterMin(ScatterMax):
    ufunc = np.minimum


class ScatterMultiply(_Combining):
    ufunc = np.multiply

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """A value's slope is the product of the other factors. Zeros are kept out of the division
        that finds it, and come back in as a sum, which is 0 but has their own slopes."""
        (array, indices, values), (darray, _, dvalues) = operands, tangents
        change = darray * self(zeros(array.form) + 1, indices, values)
        if dvalues is ZERO:
            return change
        gather, is_zero = Gather(self.axis, self.mode), values == 0
        nonzero, zero = where(is_zero, 1, values), where(is_zero, values, 0)
        count, total = (
            gather(self._added(ZERO, indices, own, array.form), indices) - own
            for own in (astype(is_zero, np.int64), zero)
        )
        others = gather(self(array, indices, nonzero), indices) / nonzero
        slope = others * where(count == 0, 1, where(count == 1, total, 0))
        return self._added(change, indices, dvalues * slope, array.form)
