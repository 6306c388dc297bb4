"""Joining arrays along an axis, and splitting them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from einfold.errors import ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.options import read_options, shown
from einfold.planner.dtypes import read_dtype, require_cast
from einfold.planner.form import Form
from einfold.program.checks import (
    broadcast_shapes,
    integers,
    read_axis,
    require_axis,
    same_dtype,
)
from einfold.program.primitive import Linear, Machine
from einfold.program.primitives.shapes import all_mapped, broadcast_to, reshape
from einfold.program.primitives.slices import part
from einfold.program.promotion import astype, common_dtype
from einfold.program.tracer import Tracer, as_numbers, as_tracer, provides

_MOST_TRANSPOSED = 256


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
        return Concatenate(self.axis + 1)(*all_mapped(operands, is_mapped))

    def decompose(self, operands: Sequence[Form], varies: Sequence[bool]) -> Any:
        """Each transpose counts the operands before its own, so very many are joined in runs."""
        most = _MOST_TRANSPOSED
        if len(operands) <= most:
            return None
        return lambda *xs: self(*(self(*xs[at : at + most]) for at in range(0, len(xs), most)))

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        start = sum(x.shape[self.axis] for x in operands[:position])
        return part(cotangent, self.axis, start, start + operands[position].shape[self.axis])


@provides(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: str = "same_kind"
) -> Tracer:
    parts = list(map(as_tracer, arrays))
    if not parts:
        raise ShapeError("there must be at least one array to join")
    dtype = common_dtype(*(x.dtype for x in parts)) if dtype is None else read_dtype(dtype)
    read_options({"casting": casting})
    for position, each in enumerate(parts):
        require_cast(each.dtype, dtype, casting, f"array {position}")
    if axis is None:
        parts, axis = [reshape(x, x.size) for x in parts], 0
    return Concatenate(read_axis(axis, parts[0].ndim))(*(astype(x, dtype) for x in parts))


@provides(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: str = "same_kind") -> Tracer:
    parts = list(map(as_tracer, arrays))
    for position, each in enumerate(parts):
        if each.shape != parts[0].shape:
            raise ShapeError(
                f"array {position} has shape {each.shape}, but array 0 has {parts[0].shape}"
            )
        axis = read_axis(axis, each.ndim + 1)
    parts = [reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return concatenate(parts, axis, dtype=dtype, casting=casting)


@provides(np.split, views=True)
def split(ary: Tracer, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    axis = read_axis(axis, ary.ndim)
    length, cuts = ary.shape[axis], integers(indices_or_sections, "indices_or_sections")
    if not np.ndim(indices_or_sections):
        if cuts[0] <= 0 or length % cuts[0]:
            raise ShapeError(f"axis {axis}, of length {length}, has no {cuts[0]} equal parts")
        cuts = tuple(length // cuts[0] * n for n in range(1, cuts[0]))
    return [part(ary, axis, *ends) for ends in pairwise((0, *cuts, length))]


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
