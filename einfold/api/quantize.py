"""Weights that are stored in 8 or 4 bits."""

import sys
from typing import Any

import numpy as np

from einfold.adapters.arrays import as_constant
from einfold.adapters.dispatch import run_graph
from einfold.api.einsum import einsum
from einfold.errors import DTypeError, OptionError, ShapeError
from einfold.executor.devices import current, device_of, is_cupy
from einfold.options import shown
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, working_dtype
from einfold.program.checks import integers
from einfold.program.contracting import matmul_equation
from einfold.program.functions import Function
from einfold.program.packing import Packing
from einfold.program.primitives.dequantize import BITS
from einfold.program.tracer import Packed, Tracer, form_of


class Quantized(Packed):
    """What `quantize` gives. It is an operand of `einsum` and of `@`, and may be traced."""

    __module__ = "einfold"
    __array_ufunc__ = None  # So that `x @ weights` comes here, and makes no whole array.

    @property
    def shape(self) -> Shape:
        return (*self.arrays[0].shape[:-1], self.packing.length)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """That of the weights that it stands for."""
        return self.packing.dtype  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        return sum(form_of(array).nbytes for array in self.arrays)

    def dequantize(self) -> Any:
        """The weights that it stands for, as a new array."""
        compiled = Function(_unpacked, (self.packing,)).compiled_for(self.arrays)
        return run_graph(compiled, self.arrays)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.dequantize(), dtype)

    def __matmul__(self, other: Any) -> Any:
        return einsum(matmul_equation(self.shape, np.shape(other)), self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return einsum(matmul_equation(np.shape(other), self.shape), other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_version_1, (tuple(self.packing), self.arrays)

    def __repr__(self) -> str:
        bits, group_size, *_ = self.packing
        return f"<einfold.Quantized {form_of(self)} in {bits} bits, groups of {group_size}>"


def quantize(w: Any, bits: int = 8, group_size: int = 64) -> Quantized:
    """Real weights in 8 or 4 bits. Each group along the last axis has evenly spaced levels from its
    smallest element to its largest, and each element becomes the nearest of them."""
    (bits,), (size,) = integers([bits], "bits"), integers([group_size], "group_size")
    if bits not in BITS:
        raise OptionError(f"bits must be 8 or 4, not {shown(bits)}")
    if size < 1 or size * bits % 8:
        raise OptionError(f"group_size must be positive, and even for 4 bits, not {shown(size)}")
    weights = as_constant(w, "w")
    shape, dtype = form_of(weights)
    if working_dtype(dtype).char not in "fd":
        raise DTypeError(f"quantize takes real floats of at most 64 bits, not {dtype}")
    if not shape:
        raise ShapeError("quantize needs an array with an axis to make groups along")
    size = min(size, max(shape[-1] + shape[-1] % 2, 2))  # A longer group would only be padding.
    packing, xp = (
        Packing(bits, size, shape[-1], dtype),
        sys.modules["cupy"] if is_cupy(weights) else np,
    )
    with current(device_of(weights)), np.errstate(all="ignore"):
        arrays = packing.packed(xp, weights)
        if not xp.isfinite(arrays[1] * 2**bits).all():
            raise OptionError("quantize needs finite weights, but w has a NaN or is out of range")
    return Quantized(packing, arrays)


def _unpacked(packing: Packing, *arrays: Tracer) -> list[Tracer]:
    return [packing.unpacked(arrays)]


def _from_version_1(packing: tuple[Any, ...], arrays: tuple[Any, ...]) -> Quantized:
    """Pickles name this function, so it stays, and another format gets another."""
    return Quantized(Packing(*packing), arrays)
