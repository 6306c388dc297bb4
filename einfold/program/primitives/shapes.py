"""Primitives that move elements about, and compute nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from operator import itemgetter, methodcaller, mul
from typing import Any, ClassVar, NamedTuple

import numpy as np

from einfold.errors import IndexingError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.options import read_options, shown
from einfold.planner.bind import Shape
from einfold.planner.dtypes import read_dtype, require_cast
from einfold.planner.form import Form
from einfold.program.checks import (
    broadcast_shapes,
    integers,
    read_axes,
    read_axis,
    require_axis,
    same_dtype,
)
from einfold.program.primitive import Linear, Machine, Primitive
from einfold.program.promotion import astype, common_dtype
from einfold.program.tracer import Tracer, as_numbers, as_tracer, provides


class _View(Linear, is_abstract=True):
    may_be_view: ClassVar[bool] = True

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        return 0, 0


@dataclass(frozen=True)
class Reshape(_View):
    shape: Shape

    cost = Primitive.cost  # It copies what it cannot view.

    def infer(self, x: Form) -> Form:
        if prod(x.shape) != prod(self.shape):
            raise ShapeError(f"shape {x.shape} cannot be reshaped to {self.shape}")
        return Form(self.shape, x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return methodcaller("reshape", self.shape)

    def merges(self, x: Form) -> bool:
        """Whether it does more than split axes, which any strides allow."""
        return not {*accumulate(x.shape, mul)} <= {1, *accumulate(self.shape, mul)}

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return reshape(operands[0], (len(operands[0]), *self.shape))

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return reshape(cotangent, operands[0].shape)


@dataclass(frozen=True)
class Transpose(_View):
    axes: tuple[int, ...]

    def infer(self, x: Form) -> Form:
        if sorted(self.axes) != list(range(len(x.shape))):
            raise ShapeError(f"axes {self.axes} do not name each axis of shape {x.shape} once")
        return Form(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return methodcaller("transpose", self.axes)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return transpose(operands[0], (0, *(axis + 1 for axis in self.axes)))

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return transpose(cotangent, map(self.axes.index, range(len(self.axes))))


@dataclass(frozen=True)
class Broadcast(_View):
    shape: Shape

    def infer(self, x: Form) -> Form:
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise ShapeError(f"shape {x.shape} cannot be broadcast to {self.shape}")
        return Form(self.shape, x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return lambda array: machine.arrays.broadcast_to(array, self.shape)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        (x,) = operands
        return broadcast_to(with_rank(x, len(self.shape)), (len(x), *self.shape))

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return cotangent


class Span(NamedTuple):
    """Evenly spaced positions along an axis."""

    start: int
    step: int
    length: int

    def fits(self, length: int) -> bool:
        ends = self.start, self.start + self.step * (self.length - 1)
        return self.step != 0 and (not self.length or 0 <= min(ends) <= max(ends) < length)

    def as_slice(self) -> slice:
        stop = self.start + self.step * self.length
        return slice(self.start, None if stop < 0 else stop, self.step) if self.length else slice(0)


def _spanned(spans: Sequence[Span], shape: Shape) -> Shape:
    if len(spans) != len(shape) or not all(map(Span.fits, spans, shape)):
        raise ShapeError(f"the slices {list(map(tuple, spans))} do not fit shape {shape}")
    return tuple(span.length for span in spans)


@dataclass(frozen=True)
class Slice(_View):
    spans: tuple[Span, ...]

    def infer(self, x: Form) -> Form:
        return Form(_spanned(self.spans, x.shape), x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return itemgetter(tuple(span.as_slice() for span in self.spans))

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return Slice((Span(0, 1, len(operands[0])), *self.spans))(*operands)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return Embed(self.spans, operands[0].shape)(cotangent)


@dataclass(frozen=True)
class Embed(Linear):
    """Zeros of `shape`, with the operand as a slice of them."""

    spans: tuple[Span, ...]
    shape: Shape

    def infer(self, x: Form) -> Form:
        if _spanned(self.spans, self.shape) != x.shape:
            raise ShapeError(f"shape {x.shape} is not that of the slice that it is to fill")
        return Form(self.shape, x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        slices = tuple(span.as_slice() for span in self.spans)

        def embed(array: Array) -> Array:
            result = machine.arrays.zeros(self.shape, x.dtype)
            result[slices] = array
            return result

        return embed

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        size = len(operands[0])
        return Embed((Span(0, 1, size), *self.spans), (size, *self.shape))(*operands)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return Slice(self.spans)(cotangent)


@dataclass(frozen=True)
class Concatenate(Linear):
    axis: int

    arity = None

    def infer(self, first: Form, *others: Form) -> Form:
        axis = require_axis(self.axis, first.shape)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for position, (shape, _) in enumerate(others, 1):
            if shape != (*before, *(shape[axis : axis + 1] or [None]), *after):
                raise ShapeError(
                    f"array {position} has shape {shape} and array 0 has {first.shape}, "
                    f"but they may differ only along axis {axis}"
                )
        length = sum(form.shape[axis] for form in (first, *others))
        return Form((*before, length, *after), same_dtype(first, *others))

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return lambda *arrays: machine.arrays.concatenate(arrays, self.axis)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        size = len(operands[is_mapped.index(True)])
        return Concatenate(self.axis + 1)(
            *(x if m else broadcast_to(x, (size, *x.shape)) for x, m in zip(operands, is_mapped))
        )

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        start = sum(x.shape[self.axis] for x in operands[:position])
        return _part(cotangent, self.axis, start, start + operands[position].shape[self.axis])


def with_rank(x: Tracer, rank: int) -> Tracer:
    """A mapped operand with axes of length 1 after the batch, until `rank` axes follow it."""
    return reshape(x, (len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:]))


@provides(np.reshape)
def reshape(a: Tracer, shape: Any, order: str = "C") -> Tracer:
    shape = integers(shape, "a shape")
    if order not in ("C", "F"):
        raise TraceError(f"reshape with order={shown(order)} is not supported on a traced value")
    if shape.count(-1) == 1 and (known := -prod(shape)) > 0 and a.size % known == 0:
        shape = tuple(a.size // known if length == -1 else length for length in shape)
    if order == "F":
        return transpose(reshape(transpose(a), shape[::-1]))
    if isinstance(a.primitive, Reshape):
        a = a.operands[0]
    return a if shape == a.shape and not a.is_weak else Reshape(shape)(a)


@provides(np.transpose)
def transpose(a: Tracer, axes: Any = None) -> Tracer:
    axes = tuple(range(a.ndim))[::-1] if axes is None else read_axes(axes, a.ndim)
    return a if axes == tuple(range(a.ndim)) else Transpose(axes)(a)


def move_axis(a: Tracer, source: int, target: int) -> Tracer:
    axes = [axis for axis in range(a.ndim) if axis != source]
    return transpose(a, (*axes[:target], source, *axes[target:]))


@provides(np.broadcast_to)
def broadcast_to(array: Tracer, shape: Any) -> Tracer:
    shape = integers(shape, "a shape")
    return array if shape == array.shape else Broadcast(shape)(array)


@provides(np.ndarray.__getitem__)
def _subscript(a: Tracer, key: Any) -> Tracer:
    entries = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    spare = a.ndim - sum(entry is not None for entry in entries) + len(ellipses)
    if spare < 0 or len(ellipses) > 1:
        raise IndexingError(f"{shown(key)} has too many indices or ellipses for shape {a.shape}")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * spare
    spans: list[Span] = []
    shape = []
    for entry in entries:
        if entry is not None:
            spans.append(_span(entry, len(spans), a.shape[len(spans)]))
        if entry is None or isinstance(entry, slice):
            shape.append(1 if entry is None else spans[-1].length)
    is_whole = all(span == (0, 1, length) for span, length in zip(spans, a.shape))
    return reshape(a if is_whole else Slice(tuple(spans))(a), shape)


def _span(entry: Any, axis: int, length: int) -> Span:
    if isinstance(entry, bool) or not isinstance(entry, slice | int | np.integer):
        raise TraceError(
            f"indexing with a {type(entry).__name__} is not supported on a traced value; "
            "use einfold.take or einfold.take_along_axis"
        )
    if isinstance(entry, slice):
        integers([n for n in (entry.start, entry.stop, entry.step) if n is not None], "a slice")
    try:
        chosen = range(length)[entry]
    except (IndexError, ValueError):
        raise IndexingError(f"index {entry} does not fit axis {axis}, of length {length}") from None
    if not isinstance(chosen, range):
        return Span(chosen, 1, 1)
    return Span(chosen.start, chosen.step if len(chosen) > 1 else 1, len(chosen))


def _part(a: Tracer, axis: int, start: int, stop: int) -> Tracer:
    return _subscript(a, (*[slice(None)] * axis, slice(start, stop)))


@provides(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: str = "same_kind"
) -> Tracer:
    parts = list(map(as_tracer, arrays))
    if not parts:
        raise ShapeError("there must be at least one array to join")
    dtype = common_dtype(*(x.dtype for x in parts)) if dtype is None else read_dtype(dtype)
    read_options({"casting": casting})
    for position, part in enumerate(parts):
        require_cast(part.dtype, dtype, casting, f"array {position}")
    if axis is None:
        parts, axis = [reshape(part, part.size) for part in parts], 0
    return Concatenate(read_axis(axis, parts[0].ndim))(*(astype(part, dtype) for part in parts))


@provides(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: str = "same_kind") -> Tracer:
    parts = list(map(as_tracer, arrays))
    for position, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ShapeError(
                f"array {position} has shape {part.shape}, but array 0 has {parts[0].shape}"
            )
        axis = read_axis(axis, part.ndim + 1)
    parts = [reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return concatenate(parts, axis, dtype=dtype, casting=casting)


@provides(np.split)
def split(ary: Tracer, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    axis = read_axis(axis, ary.ndim)
    length, cuts = ary.shape[axis], integers(indices_or_sections, "indices_or_sections")
    if not np.ndim(indices_or_sections):
        if cuts[0] <= 0 or length % cuts[0]:
            raise ShapeError(f"axis {axis}, of length {length}, has no {cuts[0]} equal parts")
        cuts = tuple(length // cuts[0] * part for part in range(1, cuts[0]))
    return [_part(ary, axis, *ends) for ends in pairwise((0, *cuts, length))]


@provides(np.pad)
def pad(array: Tracer, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Tracer:
    if mode != "constant":
        raise TraceError(f"numpy.pad with mode={shown(mode)} is not supported on a traced value")
    values = broadcast_to(astype(constant_values, array.dtype), (array.ndim, 2))
    if isinstance(pad_width, dict):
        given = {read_axis(axis, array.ndim): width for axis, width in pad_width.items()}
        pad_width = [(integers(given.get(n, 0), "pad_width") * 2)[:2] for n in range(array.ndim)]
    widths = as_numbers(pad_width)
    if broadcast_shapes(widths.shape, values.shape) != values.shape or np.any(widths < 0):
        raise ShapeError(f"pad_width {pad_width} does not suit shape {array.shape}")
    for axis, pair in enumerate(np.broadcast_to(widths, values.shape)):
        if pair.any():
            before, after = (
                broadcast_to(value, (*array.shape[:axis], width, *array.shape[axis + 1 :]))
                for value, width in zip(values[axis], pair)
            )
            array = Concatenate(axis)(before, array, after)
    return array
