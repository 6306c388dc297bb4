"""A call apart from its arrays' addresses and values: what an executable is built for."""

from collections.abc import Iterable, Sequence
from numbers import Complex
from typing import Any, NamedTuple

import numpy as np

from einfold.engine.factors import Factors, widest_type
from einfold.errors import ArgumentError, DeviceError, OptionError
from einfold.executor.backend import Array, ArrayForm
from einfold.executor.devices import Device, common_device, device_of, is_cupy, name_of
from einfold.executor.stored import StoredArray
from einfold.planner.bind import Shape
from einfold.planner.layout import Strided, result_order
from einfold.planner.passes.slices.disk import Blocks


class Out(NamedTuple):
    """The array that a caller gave for the result."""

    form: ArrayForm
    is_aligned: bool
    overlaps: bool
    """Whether it may share memory with an operand."""
    blocks: Blocks | None = None
    """How it is stored, if it is on disk."""

    def can_take_pieces(self, shape: Shape) -> bool:
        """Whether a result of this shape can be written to it before all of that is known."""
        own, strides, _ = self.form
        repeats = any(length > 1 and not stride for length, stride in zip(own, strides))
        return own == shape and not self.overlaps and not repeats


class Call(NamedTuple):
    forms: tuple[ArrayForm, ...]
    aligned: tuple[bool, ...]
    home: Device
    """Where the operands are, and so where the result must be."""
    out: Out | None = None
    commutes: bool = True
    """Whether the operands' elements may be multiplied in any order."""
    factor_type: type | None = None
    """The wider of the types of alpha and beta, if the call has them."""
    blocks: tuple[Blocks | None, ...] = ()
    """If any operand is on disk, how each one is stored."""

    @property
    def uses_disk(self) -> bool:
        return bool(self.blocks or (self.forms and self.out and self.out.blocks))


def call_of(
    arrays: Sequence[Array], out: Any = None, home: Device = None, factors: Factors | None = None
) -> Call:
    """`home` counts only if there are no operands, as when all are constants."""
    home = common_device(arrays) if arrays else home
    forms, aligned = tuple(map(form_of, arrays)), tuple(map(_is_aligned, arrays))
    given = None if out is None else _read_out(out, arrays, home)
    commutes = len(arrays) < 2 or all(map(holds_numbers, arrays))
    blocks = () if all(aligned) else tuple(map(_blocks_of, arrays))
    widest = widest_type(factors) if factors else None
    return Call(forms, aligned, home, given, commutes, widest, blocks if any(blocks) else ())


def form_of(array: Array) -> ArrayForm:
    return ArrayForm(array.shape, array.strides, array.dtype)


def order_of(asked: str, forms: Iterable[ArrayForm]) -> str:
    """The layout of a new result of operands in these forms."""
    return result_order(asked, [Strided(x.shape, x.strides, x.dtype.itemsize) for x in forms])


def holds_numbers(array: Array) -> bool:
    """An array of Python objects may hold large integers, or else things that do not commute."""
    if array.dtype.kind != "O":
        return True
    return all(issubclass(kind, Complex) for kind in set(map(type, array.flat)))


def require_array(out: Any) -> None:
    """Raise unless `out` is something that a result can be written to."""
    if not isinstance(out, np.ndarray) and not is_cupy(out):
        raise ArgumentError(f"out must be an array, not {type(out).__name__}")


def _read_out(out: Any, arrays: Sequence[Array], home: Device) -> Out:
    if not isinstance(out, StoredArray):
        require_array(out)
    if device_of(out) != home:
        raise DeviceError(
            f"out is on {name_of(device_of(out))}, but the operands are on {name_of(home)}"
        )
    if not getattr(out.flags, "writeable", True):
        raise OptionError("out is read-only")
    overlaps = any(_may_overlap(out, each) for each in arrays if device_of(each) == home)
    return Out(form_of(out), _is_aligned(out), overlaps, _blocks_of(out))


def _may_overlap(out: Array, operand: Array) -> bool:
    if isinstance(out, StoredArray) or isinstance(operand, StoredArray):
        return type(out) is type(operand) and out.shares_storage(operand)
    return bool(np.may_share_memory(out, operand))  # CuPy answers NumPy's function with its own.


def _blocks_of(array: Array) -> Blocks | None:
    return array.blocks if isinstance(array, StoredArray) else None


def _is_aligned(array: Array) -> bool:
    return bool(getattr(array.flags, "aligned", True))  # CuPy has no such flag.
