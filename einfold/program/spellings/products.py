"""NumPy's products, diagonals and norms, as einsums."""

from math import inf
from typing import Any

import numpy as np

from einfold.engine.arguments import read_call
from einfold.engine.axes import pair_axes
from einfold.errors import ShapeError, TraceError
from einfold.options import read_options, shown
from einfold.planner.dtypes import read_dtype, working_dtype
from einfold.planner.parse import Equation, parse
from einfold.program.checks import integers
from einfold.program.contracting import einsum
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.joining import pad
from einfold.program.primitives.shapes import reshape
from einfold.program.promotion import astype
from einfold.program.spellings.arrays import distinct_axes, moveaxis, ravel
from einfold.program.tracer import Tracer, as_tracer, provides


@provides(np.einsum, views=True)
def _einsum(
    first: Any,
    *others: Any,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Tracer:
    """The order is always einfold's, since `optimize` changes only NumPy's speed."""
    equation, operands = read_call(first, others)
    requested = None if dtype is None else read_dtype(dtype)
    return einsum(equation, operands, requested, read_options({"casting": casting}))


@provides(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    return einsum(parse(pair_axes(a.ndim, b.ndim, axes).equation_for(a.shape, b.shape)), (a, b))


@provides(np.dot)
def _dot(a: Any, b: Any) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    return _tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


@provides(np.inner)
def _inner(a: Any, b: Any) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    return _tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


@provides(np.vdot)
def _vdot(a: Any, b: Any) -> Tracer:
    a, b = as_tracer(a).conj(), as_tracer(b)
    return _tensordot(a, b, a.ndim) if a.shape == b.shape else _tensordot(ravel(a), ravel(b), 1)


@provides(np.outer)
def _outer(a: Any, b: Any) -> Tracer:
    return _tensordot(ravel(as_tracer(a)), ravel(as_tracer(b)), 0)


@provides(np.diagonal, views=True)
def _diagonal(a: Tracer, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tracer:
    (shift,) = integers([offset], "offset")
    a = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-shift, 0) :, max(shift, 0) :]
    side = min(a.shape[-2:])
    return einsum(parse("...ii->...i"), [a[..., :side, :side]])


@provides(np.trace)
def _trace(a: Tracer, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Tracer:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@provides(np.diag, views=True)
def _diag(v: Tracer, k: Any = 0) -> Tracer:
    if v.ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, not shape {v.shape}")
    if v.ndim == 2:
        return _diagonal(v, k)
    (shift,) = integers([k], "k")
    above, below = max(shift, 0), max(-shift, 0)
    return pad(einsum(Equation(((0,),), (0, 0)), [v]), ((below, above), (above, below))).apart()


@provides(np.linalg.norm)
def _norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tracer:
    x = x if x.form.is_inexact else astype(x, np.float64)
    axes = tuple(range(x.ndim)) if axis is None else distinct_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ShapeError(f"a norm is along one axis or two, not {len(axes)}")
    wide = astype(x, working_dtype(x.dtype))
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        norm = _root((wide * wide.conj()).real.sum(axes, keepdims=True), 2)
    elif len(axes) == 2 and ord in (1, -1, inf, -inf):
        summed, compared = axes if ord in (1, -1) else axes[::-1]
        norm = _norm(_norm(wide, 1, summed, True), ord * inf, compared, True)
    elif len(axes) == 2 or isinstance(ord, str):
        raise TraceError(f"this norm is not supported on a traced value: ord={shown(ord)}")
    elif ord in (inf, -inf):
        norm = (np.max if ord > 0 else np.min)(abs(wide), axes, keepdims=True)
    elif ord in (0, 1):
        norm = (abs(wide) if ord else x != 0).sum(axes, keepdims=True)
    else:
        norm = _root((abs(wide) ** ord).sum(axes, keepdims=True), ord)
    kept = [length for n, length in enumerate(norm.shape) if keepdims or n not in axes]
    return astype(reshape(norm, kept), x.real.dtype)


def _root(total: Tracer, degree: float) -> Tracer:
    """Its slope at 0 counts as 0, as that of `abs` does."""
    safe = where(total == 0, 1, total)
    return where(
        total == 0, 0 if degree > 0 else inf, np.sqrt(safe) if degree == 2 else safe ** (1 / degree)
    )
