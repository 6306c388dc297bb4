"""Reading and writing evenly spaced elements, at offsets that are known when tracing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import itemgetter
from typing import NamedTuple

from einfold.errors import IndexingError, ShapeError
from einfold.executor.backend import Array
from einfold.planner.bind import Shape
from einfold.planner.form import Form
from einfold.program.checks import (
    integers,
    same_dtype,
)
from einfold.program.primitive import Linear, Machine, zeros
from einfold.program.primitives.shapes import ViewOf, all_mapped
from einfold.program.tracer import Tracer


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
class Slice(ViewOf):
    spans: tuple[Span, ...]

    def infer(self, x: Form) -> Form:
        return Form(_spanned(self.spans, x.shape), x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return itemgetter(_key(self.spans))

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
        slices = _key(self.spans)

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


class _SliceUpdate(Linear, is_abstract=True):
    """Its first operand is an array, and each of the others belongs to one slice of that."""

    def _checked(self, slices: Sequence[tuple[Span, ...]], array: Form, *parts: Form) -> Form:
        if [_spanned(spans, array.shape) for spans in slices] != [form.shape for form in parts]:
            raise ShapeError(f"{self.name} needs one operand of each slice's shape")
        return Form(array.shape, same_dtype(array, *parts))

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        return sum(prod(form.shape) for form in operands), result.nbytes


@dataclass(frozen=True)
class SetSlice(_SliceUpdate):
    """A copy of an array, with other values in one slice."""

    spans: tuple[Span, ...]

    arity = 2

    def infer(self, array: Form, values: Form) -> Form:
        return self._checked([self.spans], array, values)

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        key = _key(self.spans)

        def set_slice(array: Array, values: Array) -> Array:
            result = array.copy()
            result[key] = values
            return result

        return set_slice

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        array, values = all_mapped(operands, is_mapped)
        return SetSlice((Span(0, 1, len(array)), *self.spans))(array, values)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        if position:
            return Slice(self.spans)(cotangent)
        return self(cotangent, zeros(operands[1].form))


@dataclass(frozen=True)
class AddSlices(_SliceUpdate):
    """A copy of an array, with values added to each of several slices, which may overlap."""

    slices: tuple[tuple[Span, ...], ...]

    arity = None

    def infer(self, array: Form, *parts: Form) -> Form:
        return self._checked(self.slices, array, *parts)

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        keys = list(map(_key, self.slices))

        def add_slices(array: Array, *parts: Array) -> Array:
            result = array.copy()
            for key, values in zip(keys, parts):
                result[key] += values
            return result

        return add_slices

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        operands = all_mapped(operands, is_mapped)
        whole = Span(0, 1, len(operands[0]))
        return AddSlices(tuple((whole, *spans) for spans in self.slices))(*operands)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return Slice(self.slices[position - 1])(cotangent) if position else cotangent


def _key(spans: Sequence[Span]) -> tuple[slice, ...]:
    return tuple(span.as_slice() for span in spans)


def span_of(entry: int | slice, axis: int, length: int) -> Span:
    """The positions that an entry of a key picks."""
    if isinstance(entry, slice):
        integers([n for n in (entry.start, entry.stop, entry.step) if n is not None], "a slice")
    try:
        chosen = range(length)[entry]
    except (IndexError, ValueError):
        raise IndexingError(f"index {entry} does not fit axis {axis}, of length {length}") from None
    if not isinstance(chosen, range):
        return Span(chosen, 1, 1)
    return Span(chosen.start, chosen.step if len(chosen) > 1 else 1, len(chosen))


def is_whole(spans: Sequence[Span], shape: Shape) -> bool:
    return all(span == (0, 1, length) for span, length in zip(spans, shape))


def sliced(a: Tracer, spans: Sequence[Span]) -> Tracer:
    return a if is_whole(spans, a.shape) else Slice(tuple(spans))(a)


def part(a: Tracer, axis: int, *bounds: int | None) -> Tracer:
    """`slice(*bounds)` along one axis."""
    spans = [Span(0, 1, length) for length in a.shape]
    spans[axis] = span_of(slice(*bounds), axis, a.shape[axis])
    return sliced(a, spans)


def flipped(a: Tracer, axis: int) -> Tracer:
    return part(a, axis, None, None, -1)
