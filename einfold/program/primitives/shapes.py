"""Primitives that give the same elements another shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from operator import methodcaller, mul
from typing import Any, ClassVar

import numpy as np

from einfold.errors import ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.options import shown
from einfold.planner.bind import Shape
from einfold.planner.form import Form
from einfold.program.checks import (
    broadcast_shapes,
    integers,
    read_axes,
)
from einfold.program.primitive import Linear, Machine, Primitive
from einfold.program.tracer import Tracer, as_tracer, provides


class ViewOf(Linear, is_abstract=True):
    may_be_view: ClassVar[bool] = True

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        return 0, 0


@dataclass(frozen=True)
class Reshape(ViewOf):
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
class Transpose(ViewOf):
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
class Broadcast(ViewOf):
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


def all_mapped(operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> list[Tracer]:
    """The operands, with those that have no batch repeated along one."""
    size = len(operands[is_mapped.index(True)])
    return [x if m else broadcast_to(x, (size, *x.shape)) for x, m in zip(operands, is_mapped)]


def with_rank(x: Tracer, rank: int) -> Tracer:
    """A mapped operand with axes of length 1 after the batch, until `rank` axes follow it."""
    return reshape(x, (len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:]))


@provides(np.reshape, views=True)
def reshape(a: Tracer, shape: Any, order: str = "C") -> Tracer:
    a, shape = as_tracer(a), integers(shape, "a shape")
    if order not in ("C", "F"):
        raise TraceError(f"reshape with order={shown(order)} is not supported on a traced value")
    if shape.count(-1) == 1 and (known := -prod(shape)) > 0 and a.size % known == 0:
        shape = tuple(a.size // known if length == -1 else length for length in shape)
    if order == "F":
        return transpose(reshape(transpose(a), shape[::-1]))
    if isinstance(a.primitive, Reshape) and a.memory is a.operands[0].memory:
        a = a.operands[0]
    return a if shape == a.shape and not a.is_weak else Reshape(shape)(a)


@provides(np.transpose, views=True)
def transpose(a: Tracer, axes: Any = None) -> Tracer:
    axes = tuple(range(a.ndim))[::-1] if axes is None else read_axes(axes, a.ndim)
    return a if axes == tuple(range(a.ndim)) else Transpose(axes)(a)


def move_axis(a: Tracer, source: int, target: int) -> Tracer:
    axes = [axis for axis in range(a.ndim) if axis != source]
    return transpose(a, (*axes[:target], source, *axes[target:]))


@provides(np.broadcast_to, views=True)
def broadcast_to(array: Tracer, shape: Any) -> Tracer:
    shape = integers(shape, "a shape")
    return array if shape == array.shape else Broadcast(shape)(array)
