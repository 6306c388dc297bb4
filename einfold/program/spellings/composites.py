"""NumPy's functions that are a line or two of others."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from einfold.errors import ShapeError
from einfold.planner.parse import Equation
from einfold.program.checks import integers, read_axis
from einfold.program.contracting import einsum
from einfold.program.primitives.joining import concatenate
from einfold.program.primitives.shapes import broadcast_to, reshape
from einfold.program.primitives.slices import part
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, as_tracer, call, provides, refuse

_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


def _at_least(rank: int, given: Any) -> Tracer:
    a = as_tracer(given)
    return reshape(a, (1,) * (rank - a.ndim) + a.shape)


provides(np.atleast_1d, views=True)(partial(_at_least, 1))
provides(np.atleast_2d, views=True)(partial(_at_least, 2))
provides(np.vstack)(lambda tup: concatenate([_at_least(2, x) for x in tup]))
provides(np.flipud, views=True)(lambda m: m[::-1])
provides(np.fliplr, views=True)(lambda m: m[:, ::-1])
provides(np.logical_xor)(lambda x, y: astype(x, bool) ^ astype(y, bool))
provides(np.vecdot)(lambda x, y: np.einsum("...i,...i", as_tracer(x).conj(), y))


@provides(np.hstack)
def _hstack(tup: Sequence[Any]) -> Tracer:
    arrays = [_at_least(1, x) for x in tup]
    return concatenate(arrays, min(arrays[0].ndim - 1, 1))


@provides(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Tracer:
    return concatenate([arr, values], axis)


@provides(np.tile)
def _tile(A: Any, reps: Any) -> Tracer:
    a = _at_least(len(counts := integers(reps, "reps")), A)
    counts = (1,) * (a.ndim - len(counts)) + counts
    spread = broadcast_to(_interleaved(a, 1), [n for pair in zip(counts, a.shape) for n in pair])
    return reshape(spread, [count * length for count, length in zip(counts, a.shape)])


@provides(np.kron)
def _kron(a: Any, b: Any) -> Tracer:
    a, b = _at_least(np.ndim(b), a), _at_least(np.ndim(a), b)
    product = _interleaved(a, 0) * _interleaved(b, 1)
    return reshape(product, [m * n for m, n in zip(a.shape, b.shape)])


def _interleaved(a: Tracer, place: int) -> Tracer:
    """Each axis becomes a pair, in which it has this place and the other has length 1."""
    return reshape(a, [n if at == place else 1 for n in a.shape for at in range(2)])


@provides(np.repeat)
def _repeat(a: Tracer, repeats: Any, axis: Any = None) -> Tracer:
    a, axis = (reshape(a, a.size), 0) if axis is None else (a, read_axis(axis, a.ndim))
    counts, before, (length, *after) = integers(repeats, "repeats"), a.shape[:axis], a.shape[axis:]
    if len(counts) != 1:
        return a.take(np.arange(length).repeat(counts), axis)
    spread = broadcast_to(
        reshape(a, (*before, length, 1, *after)), (*before, length, *counts, *after)
    )
    return reshape(spread, (*before, length * counts[0], *after))


@provides(np.diff, views=True)
def _diff(a: Tracer, n: Any = 1, axis: Any = -1) -> Tracer:
    (order,), axis = integers([n], "n"), read_axis(axis, a.ndim)
    if order < 0:
        raise ShapeError(f"the order of a difference cannot be {order}")
    for _ in range(order):
        later, earlier = part(a, axis, 1, None), part(a, axis, 0, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@provides(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Any]) -> Tracer:
    """It is one einsum, so its order is the cheapest. The first and the last may be vectors."""
    operands = list(map(as_tracer, arrays))
    chain: list[tuple[int, ...]] = list(pairwise(range(len(operands) + 1)))
    output = [0, len(operands)]
    if operands[-1].ndim == 1:
        chain[-1], output = chain[-1][:1], output[:-1]
    if operands[0].ndim == 1:
        chain[0], output = chain[0][1:], output[1:]
    if any(a.shape[-1:] != b.shape[:1] for a, b in pairwise(operands)):
        raise ShapeError(f"shapes {[x.shape for x in operands]} do not fit a chain of products")
    return einsum(Equation(tuple(chain), tuple(output)), operands)


@provides(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return call(ufunc, reshape(a, a.shape + (1,) * b.ndim), b)


@provides(np.ufunc.reduce)
def _reduce(ufunc: np.ufunc, array: Tracer, axis: Any = 0, **keywords: Any) -> Any:
    function = _REDUCTIONS.get(ufunc) or refuse(f"numpy.{ufunc.__name__}.reduce")
    return call(function, array, axis, **keywords)


@provides(np.fill_diagonal)
def _fill_diagonal(a: Tracer, val: Any) -> None:
    if a.ndim != 2 and (a.ndim < 2 or len(set(a.shape)) > 1):
        raise ShapeError(f"shape {a.shape} has no diagonal to fill")
    a[(np.arange(min(a.shape)),) * a.ndim] = val
