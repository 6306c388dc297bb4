"""Each step but a contraction, as a view or as elementwise operations."""

from collections.abc import Sequence
from itertools import accumulate
from math import inf, prod
from typing import Any

import numpy as np

from einfold.planner.form import Form
from einfold.planner.graphs.operations import SHORTEST_LOOP
from einfold.program.fusion.arrays import SMALL_ELEMENTS, Listing, Order, Strided
from einfold.program.fusion.support import function_of
from einfold.program.primitive import Primitive
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Imag, Real
from einfold.program.primitives.joining import Concatenate
from einfold.program.primitives.reductions import Reduction
from einfold.program.primitives.shapes import Broadcast, Reshape
from einfold.program.primitives.slices import AddSlices, Embed, SetSlice, Slice, Span
from einfold.program.promotion import Cast


def viewed(listing: Listing, primitive: Primitive, x: Strided, form: Form) -> Strided:
    match primitive:
        case Broadcast():
            return x.broadcast(form.shape)
        case Slice():
            return x.sliced(primitive.spans)
        case Real():
            return x.part(isinstance(primitive, Imag))
        case Reshape():
            return x.reshaped(form.shape) or viewed(listing, primitive, listing.copy(x), form)
        case Einsum():
            (term,), output, _ = primitive.subscripts
            strides = x.by_label(term)
            return x.viewed(form.shape, [strides.get(label, 0) for label in output])
    return x


def performed(
    listing: Listing,
    primitive: Primitive,
    operands: Sequence[Strided],
    form: Form,
    order: Order | None,
) -> Strided:
    """A new result is laid out in `order`."""
    first, *others = operands
    match primitive:
        case Cast():
            return first if first.dtype == form.dtype else _cast(listing, first, form, order)
        case Reduction():
            result = listing.filled(_neutral(primitive.name, form), form, order)
            spread = result.broadcast(first.shape)
            listing.write(spread, function_of(primitive), spread, first)
        case Concatenate():
            result, axis = listing.new(form, order), primitive.axis
            for x, end in zip(operands, accumulate(x.shape[axis] for x in operands)):
                spans = [Span(0, 1, length) for length in x.shape]
                spans[axis] = Span(end - x.shape[axis], 1, x.shape[axis])
                listing.write(result.sliced(spans), "copy", x)
        case Embed():
            result = listing.filled(0, form, order)
            listing.write(result.sliced(primitive.spans), "copy", first)
        case SetSlice():
            result = first if first.is_spare else listing.copy(first, order)
            listing.write(result.sliced(primitive.spans), "copy", *others)
        case AddSlices():
            result = first if first.is_spare else listing.copy(first, order)
            for part, x in zip(map(result.sliced, primitive.slices), others):
                listing.write(part, np.add, part, x)
        case _:
            result = _mapped(listing, function_of(primitive), operands, form, order)
    return result


def _mapped(
    listing: Listing, function: Any, operands: Sequence[Strided], form: Form, order: Order | None
) -> Strided:
    """The loop runs along a long axis, and a small operand is first made dense along that. Along
    an axis on which every operand repeats itself, the result is computed only once."""
    spread = [x.broadcast(form.shape) for x in operands]
    shape = tuple(n if any(x.strides[at] for x in spread) else 1 for at, n in enumerate(form.shape))
    if shape != form.shape:
        once = [x.viewed(shape, x.strides) for x in spread]
        result = _mapped(listing, function, once, Form(shape, form.dtype), order)
        return result.broadcast(form.shape)
    count = prod(shape)
    long = [axis for axis, length in enumerate(shape) if length >= SHORTEST_LOOP]
    if order is None:
        order = sorted(range(len(shape)), key=lambda axis: axis in long[-1:])
    inner = [axis for axis in order if axis in long][-1:]

    def dense(x: Strided) -> Strided:
        if count <= SMALL_ELEMENTS or prod(x.shape) * SHORTEST_LOOP > count:
            return x
        x = x.broadcast((1,) * (len(shape) - len(x.shape)) + x.shape)
        has_gaps = any(x.strides[axis] not in (0, x.dtype.itemsize) for axis in inner)
        return listing.copy(x, sorted(order, key=inner.__contains__)) if has_gaps else x

    return listing.write(listing.new(form, order), function, *map(dense, operands))


def _cast(listing: Listing, x: Strided, form: Form, order: Order | None) -> Strided:
    """Complex numbers are cast a part at a time."""
    result = listing.new(form, order)
    if form.dtype.kind != "c":
        pairs = [(result, x.part(False) if x.dtype.kind == "c" else x)]
    elif x.dtype.kind == "c":
        pairs = [(result.part(n), x.part(n)) for n in (False, True)]
    else:
        pairs = [(result, listing.literal(0, form)), (result.part(False), x)]
    for target, source in pairs:
        listing.write(target, "copy" if source.dtype == target.dtype else "cast", source)
    return result


def _neutral(reduction: str, form: Form) -> Any:
    if reduction not in ("max", "min") or form.dtype == bool:
        return reduction not in ("max", "any")
    if form.dtype.kind == "f":
        return -inf if reduction == "max" else inf
    return np.iinfo(form.dtype).min if reduction == "max" else np.iinfo(form.dtype).max
