"""Reading and writing at indices along one axis. The operands have one rank, and along the other
axes the array and the indices broadcast."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from einfold.errors import DTypeError, IndexingError, OptionError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.options import shown
from einfold.planner.bind import Shape
from einfold.planner.dtypes import require_cast, working_dtype
from einfold.planner.form import Form
from einfold.program.checks import broadcast_shapes, read_axis, require_axis, same_dtype
from einfold.program.primitive import Linear, Machine, Primitive, zeros
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.shapes import broadcast_to, reshape
from einfold.program.promotion import astype, promoted
from einfold.program.tracer import Tracer, as_tracer, is_weak, provides

_MODES = ("raise", "clip", "wrap")
INDEX_BYTES = 8
_COPIES_OF_INDICES = 3  # Widened, compared and shifted.


@dataclass(frozen=True)
class _Indexed(Primitive, is_abstract=True):
    axis: int
    mode: str

    def _picked(self, array: Form, indices: Form) -> Shape:
        """The shape of the elements that the indices stand for."""
        axis = require_axis(self.axis, array.shape)
        if self.mode not in _MODES:
            raise OptionError(f"mode must be 'raise', 'clip' or 'wrap', not {shown(self.mode)}")
        if indices.dtype.kind not in "iu":
            raise IndexingError(f"indices must be integers, not {indices.dtype}")
        across = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        if len(across) != len(indices.shape):
            raise ShapeError(
                f"the indices have shape {indices.shape}, but need as many axes as {array.shape}"
            )
        return broadcast_shapes(across, indices.shape)

    def in_range(self, xp: ModuleType, indices: Array, length: int) -> Array:
        """Indices from 0 to `length` - 1, in int64."""
        if not indices.size:
            return indices.astype(np.int64)
        low, high = int(indices.min()), int(indices.max())
        if low < -length or high >= length:
            if self.mode == "raise" or not length:
                raise IndexingError(
                    f"index {low if low < -length else high} is out of range "
                    f"for an axis of length {length}"
                )
            wide = indices.astype(np.int64 if low < 0 else np.uint64)
            if self.mode == "wrap":
                return xp.asarray(wide % length, np.int64)
            indices = wide.clip(-length if low < 0 else 0, length - 1)
        indices = xp.asarray(indices, np.int64)
        return xp.where(indices < 0, indices + length, indices) if low < 0 else indices


class Gather(_Indexed, Linear):
    arity = 2

    def infer(self, array: Form, indices: Form) -> Form:
        return Form(self._picked(array, indices), array.dtype)

    def cost(self, result: Form, array: Form, indices: Form) -> tuple[int, int]:
        scratch = array.nbytes + prod(indices.shape) * INDEX_BYTES * _COPIES_OF_INDICES
        return super().cost(result, indices)[0], result.nbytes + scratch

    def evaluate(self, machine: Machine, source: Form, picks: Form) -> Callable[..., Array]:
        """Axes along which the indices do not vary are copied whole, which is much faster."""
        xp, axis, shape = machine.arrays, self.axis, source.shape
        indexed = [n for n, length in enumerate(picks.shape) if length != 1 or n == axis]
        whole = [n for n in range(len(shape)) if n not in indexed]
        lengths = [picks.shape[n] for n in indexed]
        is_take = all(shape[n] == 1 for n in indexed if n != axis)
        before = [n for n in whole if n < axis and is_take]
        order = np.argsort([*before, *indexed, *whole[len(before) :]]).tolist()
        result = self.infer(source, picks)
        squeezed = [shape[n] for n in sorted([*whole, axis])]

        def gather(array: Array, indices: Array) -> Array:
            indices = self.in_range(xp, indices, shape[axis]).reshape(lengths)
            if 0 in result.shape:  # Its other axes may be too long to count along.
                return xp.empty(*result)
            if is_take:
                table = array.reshape(squeezed)
                if table.flags.c_contiguous:  # Or `take` would first copy all of it.
                    return table.take(indices, len(before)).transpose(order)
                return table[(*[slice(None)] * len(before), indices)].transpose(order)
            key = [
                indices if n == axis else _along(xp, shape[n], len(indexed) - at)
                for at, n in enumerate(indexed)
            ]
            return array.transpose(indexed + whole)[tuple(key)].transpose(order)

        return gather

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        lined_up = (x if mapped else x[None] for x, mapped in zip(operands, is_mapped))
        return replace(self, axis=self.axis + 1)(*lined_up)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return ScatterAdd(self.axis, self.mode)(zeros(operands[0].form), operands[1], cotangent)


class Scatter(_Indexed, is_abstract=True):
    arity = 3
    ufunc: ClassVar[np.ufunc]
    """What combines the values that meet, unless one replaces the other."""

    def infer(self, array: Form, indices: Form, values: Form) -> Form:
        if values.shape != self._picked(array, indices):
            raise ShapeError(
                f"values of shape {values.shape} do not suit indices of {indices.shape}"
            )
        return Form(array.shape, same_dtype(array, values))

    def cost(self, result: Form, array: Form, indices: Form, values: Form) -> tuple[int, int]:
        elements = prod(array.shape) + prod(values.shape) + prod(indices.shape)
        return elements, elements * (result.dtype.itemsize + INDEX_BYTES * _COPIES_OF_INDICES)

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return partial(self._scatter, machine.arrays)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        size = len(operands[is_mapped.index(True)])
        array, indices, values = (x if m else x[None] for x, m in zip(operands, is_mapped))
        array, values = (broadcast_to(x, (size, *x.shape[1:])) for x in (array, values))
        return replace(self, axis=self.axis + 1)(array, indices, values)

    def _scatter(self, xp: ModuleType, array: Array, indices: Array, values: Array) -> Array:
        """NumPy and CuPy write quickly only at flat offsets."""
        shape = array.shape
        indices = self.in_range(xp, indices, shape[self.axis])
        result = array.copy(order="C")
        if not values.size:
            return result
        offsets = indices * prod(shape[self.axis + 1 :])
        for axis, length in enumerate(shape):
            if axis != self.axis and length > 1:
                offsets = offsets + _along(xp, length, len(shape) - axis) * prod(shape[axis + 1 :])
        return self._write(xp, result.ravel(), offsets.ravel(), values.ravel()).reshape(shape)

    def _write(self, xp: ModuleType, array: Array, offsets: Array, values: Array) -> Array:
        raise NotImplementedError


class ScatterAdd(Scatter, Linear):
    ufunc = np.add

    def _write(self, xp: ModuleType, array: Array, offsets: Array, values: Array) -> Array:
        """A GPU adds atomically only in real dtypes of 32 or 64 bits."""
        dtype = array.dtype
        if xp is not np and dtype.kind == "c":
            parts = (
                self._write(xp, x.copy(), offsets, y)
                for x, y in ((array.real, values.real), (array.imag, values.imag))
            )
            array.real, array.imag = parts
            return array
        wide = np.uint64 if xp is not np and dtype.kind in "biu" else working_dtype(dtype)
        sums = array.astype(wide, copy=False)
        xp.add.at(sums, offsets, values.astype(wide, copy=False))
        return sums.astype(dtype, copy=False)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return Gather(self.axis, self.mode)(cotangent, operands[1]) if position else cotangent


class Put(Scatter, Linear):
    """The last of repeated indices wins."""

    def _write(self, xp: ModuleType, array: Array, offsets: Array, values: Array) -> Array:
        if xp is not np:  # A GPU writes in any order, so all the rivals write the winner's value.
            last = xp.zeros(array.size, np.uint64)
            xp.maximum.at(last, offsets, xp.arange(offsets.size, dtype=np.uint64))
            values = values[last[offsets].astype(np.int64)]
        array[offsets] = values
        return array

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        (array, indices, values), gather = operands, Gather(self.axis, self.mode)
        if position == 0:
            return self(cotangent, indices, zeros(values.form))
        ordinals = positions(values.shape)
        last = self(zeros(Form(array.shape, ordinals.dtype)), indices, ordinals)
        return where(gather(last, indices) == ordinals, gather(cotangent, indices), 0)


def _along(xp: ModuleType, length: int, rank: int) -> Array:
    """0 to `length` - 1, along the first of `rank` axes."""
    return xp.arange(length, dtype=np.int64).reshape(length, *[1] * (rank - 1))


def positions(shape: Shape) -> Tracer:
    """Each element's number in row-major order, made from one short constant per axis."""
    total = as_tracer(np.int64(0))
    for axis, length in enumerate(shape):
        total = total + _along(np, length, len(shape) - axis) * prod(shape[axis + 1 :])
    return total


def _read(array: Any, indices: Any, axis: Any) -> tuple[Tracer, Tracer, int]:
    array, indices = as_tracer(array), as_tracer(indices)
    if axis is None:
        array, axis = reshape(array, array.size), 0
    if not indices.size:  # NumPy gives an empty list a float dtype.
        indices = astype(indices, np.int64)
    return array, indices, read_axis(axis, array.ndim)


def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Tracer:
    a = as_tracer(a)
    a, indices, axis = _read(a if a.ndim else a[None], indices, axis)
    if indices.dtype == bool:
        indices = astype(indices, np.int64)
    before, after = a.shape[:axis], a.shape[axis + 1 :]
    row = reshape(indices, (*[1] * len(before), indices.size, *[1] * len(after)))
    return reshape(Gather(axis, mode)(a, row), (*before, *indices.shape, *after))


@provides(np.take)
def _numpy_take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Tracer:
    if mode == "clip":
        raise TraceError("numpy.take clips negative indices to 0, unlike einfold.take; use that")
    return take(a, indices, axis, mode=mode)


@provides(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1, *, mode: str = "raise") -> Tracer:
    arr, indices, axis = _read(arr, indices, axis)
    return Gather(axis, mode)(arr, indices)


def put_along_axis(
    arr: Any, indices: Any, values: Any, axis: Any, *, mode: str = "raise"
) -> Tracer:
    return scatter(Put, arr, indices, values, axis, mode)


def scatter_add(arr: Any, indices: Any, values: Any, axis: Any, *, mode: str = "raise") -> Tracer:
    arr = as_tracer(arr)
    values = promoted((arr, values))[1] if is_weak(values) else as_tracer(values)
    if not {values.dtype.kind, arr.dtype.kind} <= {"i", "u"} and values.size:
        require_cast(working_dtype(values.dtype), working_dtype(arr.dtype), "same_kind", "values")
    return scatter(ScatterAdd, arr, indices, values, axis, mode)


def scatter(
    kind: type[Scatter], arr: Any, indices: Any, values: Any, axis: Any, mode: str
) -> Tracer:
    arr = as_tracer(arr)
    given = as_tracer(values).dtype
    if given.kind in "cSU" and arr.dtype.kind not in (given.kind, "O"):
        raise DTypeError(f"{given} values cannot be written to an array of {arr.dtype}")
    array, indices, axis = _read(arr, indices, axis)
    primitive = kind(axis, mode)
    values = broadcast_to(astype(values, arr.dtype), primitive._picked(array.form, indices.form))
    return reshape(primitive(array, indices, values), arr.shape)
