"""A tensor apart from its elements and its layout, as programs and the wire describe it."""

from math import prod
from typing import NamedTuple

from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, is_narrow_float


class Form(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_inexact(self) -> bool:
        """Whether it can have a derivative."""
        return self.dtype.kind in "fc" or is_narrow_float(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"
