"""Reading an array's bytes as another dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from einfold.errors import DTypeError, ShapeError
from einfold.executor.backend import Array
from einfold.planner.dtypes import DType, is_narrow_float, read_dtype
from einfold.planner.form import Form
from einfold.program.primitive import Machine, Primitive, Tangent
from einfold.program.tracer import Tracer, provides


@dataclass(frozen=True)
class View(Primitive):
    """The last axis grows or shrinks, if the elements change their size."""

    dtype: DType

    may_be_view: ClassVar[bool] = True

    def infer(self, x: Form) -> Form:
        # Kernels take a true element to be 1, which other bytes need not be.
        if self.dtype.kind not in "iufc" and not is_narrow_float(self.dtype):
            raise DTypeError(f"{x.dtype} cannot be viewed as {self.dtype} in a program")
        if x.dtype.itemsize == self.dtype.itemsize:
            return Form(x.shape, self.dtype)
        if not x.shape or x.shape[-1] * x.dtype.itemsize % self.dtype.itemsize:
            raise ShapeError(f"the last axis of {x} holds no whole number of {self.dtype}")
        length = x.shape[-1] * x.dtype.itemsize // self.dtype.itemsize
        return Form((*x.shape[:-1], length), self.dtype)

    def cost(self, result: Form, x: Form) -> tuple[int, int]:
        return super().cost(result, x)[0], 2 * result.nbytes

    def evaluate(self, machine: Machine, x: Form) -> Callable[..., Array]:
        return lambda array: machine.arrays.asarray(array, x.dtype, "C").view(self.dtype)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        return self(*operands)

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """It is linear between complex numbers and their parts, and otherwise has no derivative."""
        (dx,) = tangents
        if dx.real.dtype != result.real.dtype:
            raise DTypeError(f"a view of {dx.dtype} as {self.dtype} has no derivative")
        return self(dx)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return View(operands[0].dtype)(cotangent.conj()).conj()


@provides(np.ndarray.view, views=True)
def _view(a: Tracer, dtype: Any = None) -> Tracer:
    dtype = a.dtype if dtype is None else read_dtype(dtype)
    return a if dtype == a.dtype else View(dtype)(a)
