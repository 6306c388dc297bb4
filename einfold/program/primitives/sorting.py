"""Primitives that compare the elements of a lane. As in NumPy, a NaN counts as the largest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from einfold.errors import OptionError, ShapeError
from einfold.executor.backend import Array
from einfold.options import shown
from einfold.planner.dtypes import working_dtype
from einfold.planner.form import Form
from einfold.program.checks import broadcast_shapes, read_axis, same_dtype
from einfold.program.primitive import (
    NO_DERIVATIVES,
    NOT_LINEAR,
    Lack,
    Machine,
    Primitive,
    Tangent,
)
from einfold.program.primitives.indexing import INDEX_BYTES, take, take_along_axis
from einfold.program.primitives.scans import AlongAxis
from einfold.program.primitives.shapes import reshape
from einfold.program.promotion import promoted
from einfold.program.tracer import Tracer, as_tracer, provides

_INDEX = np.dtype(np.int64)
_ARRAYS_OF_A_SEARCH = 6  # The bounds, the middle, its element, and their comparisons.


def _widened(array: Array) -> Array:
    """Not every library sorts half precision."""
    return array.astype(working_dtype(array.dtype), copy=False)


class _Sorting(AlongAxis, is_abstract=True):
    def cost(self, result: Form, x: Form) -> tuple[int, int]:
        """A merge sort has a second array of indices, and one of the elements."""
        count = prod(x.shape)
        scratch = 2 * count * (INDEX_BYTES + working_dtype(x.dtype).itemsize)
        return count * x.shape[self.axis].bit_length(), result.nbytes + scratch


class Sort(_Sorting):
    lacks: ClassVar[Mapping[str, Lack]] = {"transposition": NOT_LINEAR}

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        sort = machine.arrays.sort
        return lambda array: sort(_widened(array), self.axis).astype(x.dtype, copy=False)

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return take_along_axis(tangents[0], Argsort(self.axis)(*operands), self.axis)


class Argsort(_Sorting):
    """Equal elements keep their order."""

    lacks = NO_DERIVATIVES

    def infer(self, x: Form) -> Form:
        return Form(super().infer(x).shape, _INDEX)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return lambda array: machine.arrays.argsort(_widened(array), self.axis, kind="stable")


class Argmax(AlongAxis):
    """The first place of the largest element. The axis stays, with length 1."""

    lacks = NO_DERIVATIVES

    def infer(self, x: Form) -> Form:
        shape = super().infer(x).shape
        if not shape[self.axis]:
            raise ShapeError(
                f"{self.name} needs elements, but axis {self.axis} of {shape} has none"
            )
        return Form((*shape[: self.axis], 1, *shape[self.axis + 1 :]), _INDEX)

    def cost(self, result: Form, x: Form) -> tuple[int, int]:
        """NumPy copies the array to make that axis the last."""
        return prod(x.shape), result.nbytes + 2 * prod(x.shape) * working_dtype(x.dtype).itemsize

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        find = getattr(machine.arrays, self.name)
        return lambda array: find(_widened(array), axis=self.axis, keepdims=True)

    @classmethod
    def find(cls, a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        axes = range(a.ndim) if axis is None else [read_axis(axis, max(a.ndim, 1))]
        shape = [1 if n in axes else a.shape[n] for n in range(a.ndim) if keepdims or n not in axes]
        return reshape(cls.apply(a, axis), shape)


class Argmin(Argmax):
    pass


@dataclass(frozen=True)
class Searchsorted(Primitive):
    """Where values would go in sorted lanes. Both operands' lanes are along their last axis, and
    the other axes broadcast."""

    side: str

    arity = 2
    lacks = NO_DERIVATIVES

    def infer(self, lanes: Form, values: Form) -> Form:
        if self.side not in ("left", "right"):
            raise OptionError(f"side must be 'left' or 'right', not {shown(self.side)}")
        if not len(lanes.shape) == len(values.shape) > 0:
            raise ShapeError(f"values of shape {values.shape} do not suit lanes of {lanes.shape}")
        same_dtype(lanes, values)
        return Form(broadcast_shapes((*lanes.shape[:-1], 1), values.shape), _INDEX)

    def cost(self, result: Form, lanes: Form, values: Form) -> tuple[int, int]:
        rounds = _ARRAYS_OF_A_SEARCH * lanes.shape[-1].bit_length()
        scratch = 3 * (lanes.nbytes + values.nbytes) + 2 * _ARRAYS_OF_A_SEARCH * result.nbytes
        return prod(lanes.shape) + prod(result.shape) * rounds, result.nbytes + scratch

    def evaluate(self, machine: Machine, lanes: Form, values: Form) -> Callable[..., Array]:
        xp = machine.arrays
        if prod(lanes.shape[:-1]) != 1:
            return partial(self._bisect, xp, self.infer(lanes, values))
        return lambda a, v: xp.searchsorted(_widened(a.ravel()), _widened(v), self.side)

    def _bisect(self, xp: ModuleType, result: Form, lanes: Array, values: Array) -> Array:
        """All the searches take each step together."""
        passed, length = xp.zeros(*result), lanes.shape[-1]
        for bit in reversed(range(length.bit_length())):
            further = passed + (1 << bit)
            last = xp.take_along_axis(lanes, xp.minimum(further, length) - 1, -1)
            goes = _precedes(last, values) if self.side == "left" else ~_precedes(values, last)
            passed = xp.where(goes & (further <= length), further, passed)
        return passed

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return self(*(x if mapped else x[None] for x, mapped in zip(operands, is_mapped)))


def _precedes(x: Array, y: Array) -> Array:
    return (x < y) | ((y != y) & (x == x))


@provides(np.sort)
def _sort(a: Tracer, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    return Sort.apply(a, axis)


@provides(np.argsort)
def _argsort(a: Tracer, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    return Argsort.apply(a, axis)


provides(np.argmax)(Argmax.find)
provides(np.argmin)(Argmin.find)


@provides(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tracer:
    lane, values = promoted((as_tracer(a), as_tracer(v)))
    if lane.ndim != 1:
        raise ShapeError(f"searchsorted needs an array with one axis, not shape {lane.shape}")
    lane = lane if sorter is None else take(lane, sorter)
    return reshape(Searchsorted(side)(lane, reshape(values, values.size)), values.shape)
