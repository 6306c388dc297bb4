"""The largest and the smallest along axes. A sum is an einsum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Array
from einfold.planner.dtypes import working_dtype
from einfold.planner.form import Form
from einfold.program.checks import read_axes, require_axis
from einfold.program.primitive import NOT_LINEAR, Lack, Machine, Primitive, Tangent
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.shapes import reshape
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, provides


@dataclass(frozen=True)
class Max(Primitive):
    """The largest element along some axes, which stay with length 1."""

    axes: tuple[int, ...]

    lacks: ClassVar[Mapping[str, Lack]] = {"transposition": NOT_LINEAR}

    def infer(self, x: Form) -> Form:
        shape, axes = x.shape, self.axes
        if len(set(axes)) < len(axes) or not all(shape[require_axis(n, shape)] for n in axes):
            raise ShapeError(
                f"{self.name} needs distinct axes with elements, not {axes} of {shape}"
            )
        return Form(tuple(1 if n in axes else length for n, length in enumerate(shape)), x.dtype)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return methodcaller(self.name, axis=self.axes, keepdims=True)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))(*operands)

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        (x,), wide = operands, working_dtype(result.dtype)
        is_best = (x == result) | (x != x)  # A NaN is what the result is made of.
        total = where(is_best, astype(tangents[0], wide), 0).sum(self.axes, keepdims=True)
        return total / astype(is_best, wide).sum(self.axes, keepdims=True)


class Min(Max):
    pass


def _reduction(kind: type[Max]) -> Callable[..., Tracer]:
    def reduce(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        axes = read_axes(range(a.ndim) if axis is None else axis, a.ndim)
        result = kind(tuple(sorted(axes)))(a) if axes else a
        kept = [length for at, length in enumerate(a.shape) if at not in axes]
        return result if keepdims else reshape(result, kept)

    return reduce


provides(np.max, np.amax)(_reduction(Max))
provides(np.min, np.amin)(_reduction(Min))
