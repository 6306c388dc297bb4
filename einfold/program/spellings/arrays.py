"""NumPy's functions that make arrays, or rearrange one."""

from functools import partial
from typing import Any

import numpy as np

from einfold.errors import ShapeError
from einfold.options import shown
from einfold.planner.form import Form
from einfold.program.checks import integers, read_axes, read_axis
from einfold.program.primitive import zeros
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.joining import concatenate, stack
from einfold.program.primitives.shapes import broadcast_to, reshape, transpose
from einfold.program.primitives.slices import flipped, part
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, as_array, as_tracer, form_of, provides


def distinct_axes(given: Any, rank: int) -> tuple[int, ...]:
    axes = read_axes(given, rank)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axes {shown(given)} are not distinct")
    return axes


@provides(np.copy)
def _copy(a: Tracer, order: Any = "K") -> Tracer:
    """A traced value has no layout yet, so the order makes no difference."""
    return astype(a, a.dtype)


@provides(np.asarray, np.asanyarray, views=True)
def _asarray(a: Any, dtype: Any = None, order: Any = None) -> Tracer:
    if isinstance(a, list | tuple):
        a = stack(list(map(_asarray, a)))
    if type(a) is not Tracer or a.is_weak:
        a = as_tracer(a).apart()
        a.is_weak = False
    if order in ("C", "F"):  # Whether NumPy would copy is not known, so writes must not pass.
        now, a = as_tracer(a), as_tracer(a).apart()
        a.memory = now.memory
    array: Tracer = a
    return array if dtype is None else array.astype(dtype, copy=False)


@provides(np.ascontiguousarray, np.asfortranarray, views=True)
def _contiguous(a: Any, dtype: Any = None) -> Tracer:
    a = _asarray(a, dtype, "C")
    return reshape(a, a.shape or 1)


@provides(np.array)
def _array(object: Any, dtype: Any = None, *, order: Any = "K") -> Tracer:
    return as_tracer(_asarray(object, dtype)).apart()


@provides(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Tracer:
    value = as_tracer(fill_value) if dtype is None else astype(fill_value, dtype)
    return broadcast_to(value, shape).apart()


@provides(np.full_like)
def _full_like(
    a: Tracer, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Tracer:
    own_shape, own_dtype = form_of(as_array(a))
    return _full(
        own_shape if shape is None else shape, fill_value, own_dtype if dtype is None else dtype
    )


def _filled(value: int, shape: Any, dtype: Any = None, order: Any = "C") -> Tracer:
    return _full(shape, value, float if dtype is None else dtype)


def _filled_like(value: int, a: Tracer, *arguments: Any, **keywords: Any) -> Tracer:
    return _full_like(a, value, *arguments, **keywords)


provides(np.zeros, np.empty)(partial(_filled, 0))  # They get here with `like=`.
provides(np.ones)(partial(_filled, 1))
provides(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
provides(np.ones_like)(partial(_filled_like, 1))


@provides(np.ravel, views=True)
def ravel(a: Tracer, order: str = "C") -> Tracer:
    return reshape(a, a.size, order)


@provides(np.squeeze, views=True)
def _squeeze(a: Tracer, axis: Any = None) -> Tracer:
    ones = [n for n, length in enumerate(a.shape) if length == 1]
    axes = ones if axis is None else distinct_axes(axis, a.ndim)
    if not set(axes) <= set(ones):
        raise ShapeError(f"only axes of length 1 can be squeezed, not {shown(axis)} of {a.shape}")
    return reshape(a, [length for n, length in enumerate(a.shape) if n not in axes])


@provides(np.expand_dims, views=True)
def _expand_dims(a: Tracer, axis: Any) -> Tracer:
    rank = a.ndim + len(integers(axis, "an axis"))
    axes, lengths = distinct_axes(axis, rank), iter(a.shape)
    return reshape(a, [1 if n in axes else next(lengths) for n in range(rank)])


@provides(np.swapaxes, views=True)
def _swapaxes(a: Tracer, axis1: Any, axis2: Any) -> Tracer:
    first, second = read_axis(axis1, a.ndim), read_axis(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(n, n) for n in range(a.ndim)])


provides(np.matrix_transpose, views=True)(lambda x: _swapaxes(x, -1, -2))


@provides(np.moveaxis, views=True)
def moveaxis(a: Tracer, source: Any, destination: Any) -> Tracer:
    sources, targets = distinct_axes(source, a.ndim), distinct_axes(destination, a.ndim)
    if len(sources) != len(targets):
        raise ShapeError(f"axes {shown(source)} cannot move to axes {shown(destination)}")
    moved, others = dict(zip(targets, sources)), (n for n in range(a.ndim) if n not in sources)
    return transpose(a, [moved[n] if n in moved else next(others) for n in range(a.ndim)])


@provides(np.flip, views=True)
def _flip(m: Tracer, axis: Any = None) -> Tracer:
    for each in range(m.ndim) if axis is None else distinct_axes(axis, m.ndim):
        m = flipped(m, each)
    return m


@provides(np.roll)
def _roll(a: Tracer, shift: Any, axis: Any = None) -> Tracer:
    if axis is None:
        return reshape(_roll(ravel(a), shift, 0), a.shape)
    for steps, each in np.broadcast(integers(shift, "shift"), read_axes(axis, a.ndim)):
        cut, along = int(-steps % max(a.shape[each], 1)), int(each)
        a = concatenate([part(a, along, cut, None), part(a, along, cut)], along)
    return a


def _triangle(is_kept: np.ufunc, m: Tracer, k: Any = 0) -> Tracer:
    """The mask comes from two short constants."""
    if not m.ndim:
        raise ShapeError("a triangle needs an array with axes")
    rows, columns = (as_tracer(np.arange(length)) for length in (m.shape[-2:] * 2)[:2])
    return where(is_kept(columns, rows[:, None] + k), m, zeros(Form((), m.dtype)))


provides(np.tril)(partial(_triangle, np.less_equal))
provides(np.triu)(partial(_triangle, np.greater_equal))
