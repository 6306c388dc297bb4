"""The largest and the smallest along axes. A sum is an einsum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Array
from einfold.planner.bind import Shape
from einfold.planner.dtypes import working_dtype
from einfold.program.primitive import DISCRETE, NOT_LINEAR, Lack, Machine, Primitive, Tangent
from einfold.program.primitives.shapes import read_axes, require_axis, reshape
from einfold.program.promotion import astype
from einfold.program.tracer import Form, Tracer, provides


@dataclass(frozen=True)
class Max(Primitive):
    """The axes stay, with length 1."""

    axes: tuple[int, ...]

    lacks: ClassVar[Mapping[str, Lack]] = {"transposition": NOT_LINEAR}

    def infer(self, x: Form) -> Form:
        return Form(_reduced(self.name, x.shape, self.axes), x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return methodcaller(self.name, axis=self.axes, keepdims=True)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))(*operands)

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        ties = astype(operands[0] == result, working_dtype(result.dtype))
        total = (tangents[0] * ties).sum(self.axes, keepdims=True)
        return total / ties.sum(self.axes, keepdims=True)


class Min(Max):
    pass


@dataclass(frozen=True)
class Argmax(Primitive):
    """The first position of the largest element. The axis stays, with length 1."""

    axis: int

    lacks: ClassVar[Mapping[str, Lack]] = {"linearisation": DISCRETE, "transposition": DISCRETE}

    def infer(self, x: Form) -> Form:
        return Form(_reduced(self.name, x.shape, (self.axis,)), np.dtype(np.int64))

    def cost(self, result: Form, x: Form) -> tuple[int, int]:
        return super().cost(result, x)[0], result.nbytes + x.nbytes  # NumPy makes it contiguous.

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return methodcaller("argmax", axis=self.axis, keepdims=True)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return Argmax(self.axis + 1)(*operands)


def _reduced(name: str, shape: Shape, axes: tuple[int, ...]) -> Shape:
    if len(set(axes)) < len(axes) or not all(shape[require_axis(n, shape)] for n in axes):
        raise ShapeError(f"{name} needs distinct axes that are not empty, not {axes} of {shape}")
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def _reduction(kind: type[Max]) -> Callable[..., Tracer]:
    def reduce(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        axes = read_axes(range(a.ndim) if axis is None else axis, a.ndim)
        result = kind(tuple(sorted(axes)))(a) if axes else a
        kept = [length for at, length in enumerate(a.shape) if at not in axes]
        return result if keepdims else reshape(result, kept)

    return reduce


provides(np.max, np.amax)(_reduction(Max))
provides(np.min, np.amin)(_reduction(Min))
