"""Running sums and products along one axis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

from einfold.executor.backend import Array
from einfold.planner.form import Form
from einfold.program.checks import read_axis, require_axis
from einfold.program.primitive import NOT_LINEAR, Lack, Linear, Machine, Primitive, Tangent
from einfold.program.primitives.joining import concatenate
from einfold.program.primitives.reductions import accumulated, require_accumulated
from einfold.program.primitives.shapes import reshape
from einfold.program.primitives.slices import flipped, part
from einfold.program.tracer import Tracer, provides


@dataclass(frozen=True)
class AlongAxis(Primitive, is_abstract=True):
    """It works on each lane along one axis by itself."""

    axis: int

    def infer(self, x: Form) -> Form:
        require_axis(self.axis, x.shape)
        return x

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return replace(self, axis=self.axis + 1)(*operands)

    @classmethod
    def apply(cls, a: Tracer, axis: Any) -> Tracer:
        """With an axis of None, the array is one lane."""
        if axis is None or not a.ndim:
            a, axis = reshape(a, a.size), axis or 0
        return cls(read_axis(axis, a.ndim))(a)


class Scan(AlongAxis, is_abstract=True):
    """Stands behind the arrays' method of the same name."""

    def infer(self, x: Form) -> Form:
        require_accumulated(self.name, x)
        return super().infer(x)

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return methodcaller(self.name, axis=self.axis)


class Cumsum(Scan, Linear):
    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return flipped(self(flipped(cotangent, self.axis)), self.axis)


class Cumprod(Scan):
    lacks: ClassVar[Mapping[str, Lack]] = {"transposition": NOT_LINEAR}

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """Each round doubles the factors that an element has. Nothing divides, so a 0 does no
        harm."""
        (x,), (dx,), axis, reach = operands, tangents, self.axis, 1
        while reach < x.shape[axis]:
            (head, a, b), (dhead, da, db) = (
                [part(each, axis, reach), part(each, axis, -reach), part(each, axis, reach, None)]
                for each in (x, dx)
            )
            x, dx = concatenate([head, a * b], axis), concatenate([dhead, da * b + db * a], axis)
            reach *= 2
        return dx


@provides(np.cumsum)
def _cumsum(a: Tracer, axis: Any = None, dtype: Any = None) -> Tracer:
    return accumulated(lambda x: Cumsum.apply(x, axis), a, dtype)


@provides(np.cumprod)
def _cumprod(a: Tracer, axis: Any = None, dtype: Any = None) -> Tracer:
    return accumulated(lambda x: Cumprod.apply(x, axis), a, dtype)
