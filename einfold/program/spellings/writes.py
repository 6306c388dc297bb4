"""Assignments and operators such as `+=`. Each makes a new value, and leads the old name to it."""

import sys
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from einfold.errors import DTypeError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.planner.bind import Shape
from einfold.planner.dtypes import require_cast, working_dtype
from einfold.planner.form import Form
from einfold.program.primitive import zeros
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.indexing import ScatterAdd
from einfold.program.primitives.scatters import ScatterMax, ScatterMin, ScatterMultiply
from einfold.program.primitives.shapes import broadcast_to, reshape
from einfold.program.promotion import astype, promoted
from einfold.program.spellings.keys import Selection
from einfold.program.tracer import Tracer, as_tracer, call, form_of, provides, refuse

_SCATTERS = {kind.ufunc: kind for kind in (ScatterAdd, ScatterMax, ScatterMin, ScatterMultiply)}
_NOT_TRACED = "; start from numpy.zeros_like(x) or numpy.zeros(shape, like=x), for a traced x"


def _overwrite(target: Tracer, value: Tracer) -> None:
    if target.source is not None:
        _assign(*target.source, value)
        return
    now = as_tracer(target)
    now.memory.is_overwritten = True
    target.replacement = now.replacement = value.apart()


@provides(np.ndarray.__setitem__)
def _assign(target: Tracer, key: Any, value: Any) -> None:
    source = value.source if type(value) is Tracer else None
    if source is not None and source[0] is target and source[1] is key:
        return  # `a[key] += b` has written through the slice already.
    now = as_tracer(target)
    if type(key) is Tracer and key.dtype == bool and key.shape == now.shape[: key.ndim]:
        mask = reshape(key, key.shape + (1,) * (now.ndim - key.ndim))
        _overwrite(target, where(mask, _fitted(value, now.shape[key.ndim :], now), now))
    else:
        selection = Selection(now.shape, key)
        _overwrite(target, selection.written(now, _fitted(value, selection.shape, now)))


@provides(np.copyto)
def _copyto(dst: Any, src: Any) -> None:
    if type(dst) is not Tracer:
        raise TraceError(f"numpy.copyto cannot change an untraced array{_NOT_TRACED}")
    require_cast(promoted((dst, src))[1].dtype, dst.dtype, "same_kind", "the values")
    _assign(dst, ..., src)


def _fitted(value: Any, shape: Shape, target: Tracer) -> Tracer:
    if as_tracer(value).dtype.kind == "c" and target.dtype.kind not in "bc":
        raise DTypeError(f"complex values cannot be written to an array of {target.dtype}")
    values = astype(value, target.dtype)
    while values.ndim > len(shape) and len(values) == 1:
        values = reshape(values, values.shape[1:])
    return broadcast_to(values, shape)


@provides(np.ufunc.at)
def _at(ufunc: np.ufunc, target: Any, key: Any, values: Any = None) -> None:
    if ufunc is np.subtract:
        ufunc, values = np.add, -promoted((target, values))[1]
    if ufunc not in _SCATTERS:
        refuse(f"numpy.{ufunc.__name__}.at")
    if type(target) is not Tracer:
        raise TraceError(f"numpy.{ufunc.__name__}.at cannot change an untraced array{_NOT_TRACED}")
    now, selection = as_tracer(target), Selection(target.shape, key)
    values = promoted((now, values))[1]
    require_cast(working_dtype(values.dtype), working_dtype(now.dtype), "same_kind", "the values")
    values = _fitted(values, selection.shape, now)
    _overwrite(target, selection.written(now, values, _SCATTERS[ufunc]))


@provides(np.ufunc.__call__, views=True)
def _with_out(ufunc: np.ufunc, operands: tuple[Any, ...], out: Any) -> Any:
    """An untraced `out` stays as it is, so this must be `out += x`, which gives its name to the
    result, and nothing else may refer to it."""
    if type(out) is not Tracer:
        references = sys.getrefcount(out)
        if operands[-1] is _PROBE:
            return references
        xp = np if isinstance(out, np.ndarray) else sys.modules["cupy"]
        is_alone = references <= _references_of_one_name(xp) and _owns_its_memory(out)
        if not is_alone or operands[0] is not out:
            raise TraceError(
                f"numpy.{ufunc.__name__} cannot write a traced value to an untraced array that has "
                f"another name or a view; write a = a + b for a += b, or{_NOT_TRACED[1:]}"
            )
        if not out.any():  # Zeros need not be kept as a constant.
            operands = (zeros(form_of(out)), *operands[1:])
    result, form = call(ufunc, *operands), form_of(out)
    require_cast(result.dtype, form.dtype, "same_kind", f"the result of {ufunc.__name__}")
    if np.broadcast_shapes(result.shape, form.shape) != form.shape:
        raise ShapeError(f"{ufunc.__name__} cannot write shape {result.shape} to {form.shape}")
    result = broadcast_to(astype(result, form.dtype), form.shape)
    if type(out) is not Tracer:
        return result
    _overwrite(out, result)
    return out


_PROBE = Tracer(Form((), np.dtype(float)), 0)


@cache
def _references_of_one_name(xp: ModuleType) -> Any:
    """How many references an array has during `+=`, which depends on Python and on the library."""
    names = [xp.empty(0)]
    names[0] += _PROBE
    return names[0]


def _owns_its_memory(array: Array) -> bool:
    """A view does if nothing else has its base, as after `numpy.zeros(6).reshape(2, 3)`."""
    return array.base is None or sys.getrefcount(array.base) <= 2
