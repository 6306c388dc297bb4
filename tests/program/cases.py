"""Small functions that between them use every rule. Each also runs untraced, on plain arrays."""

from typing import NamedTuple
from zlib import crc32

import numpy as np
from scipy.sparse import csr_array
from scipy.special import erf

import einfold

WEIGHTS = csr_array([[0, 2.0, -1], [3, 0, 0]])


class Case(NamedTuple):
    function: object
    arguments: tuple

    @property
    def varying(self):
        return [at for at, x in enumerate(self.arguments) if x.dtype.kind in "fc"]


def real(*shape):
    return lambda rng: rng.normal(size=shape)


def positive(*shape):
    return lambda rng: rng.uniform(0.5, 2, shape)


def complexes(*shape):
    return lambda rng: rng.normal(size=shape) + 1j * rng.normal(size=shape)


def indices(bound, *shape):
    return lambda rng: rng.integers(-bound, bound, shape)


def contraction(equation, *makers, **options):
    return (lambda *operands: einfold.einsum(equation, *operands, **options), *makers)


def traced_only(name):
    """NumPy's function for arrays, which is the oracle, and einfold's for tracers."""

    def function(*arguments, **keywords):
        given = arguments[0] if isinstance(arguments[0], list) else arguments
        is_traced = any(type(each).__name__ == "Tracer" for each in given)
        plain = {"put_along_axis": put_by_loop, "scatter_add": add_by_loop}
        chosen = getattr(einfold, name) if is_traced else plain.get(name) or getattr(np, name)
        return chosen(*arguments, **keywords)

    return function


def put_by_loop(array, where, values, axis, adds=False):
    result = np.array(array)
    across = [1 if n == axis % result.ndim else length for n, length in enumerate(result.shape)]
    shape = np.broadcast_shapes(tuple(across), np.shape(where))
    where, values = np.broadcast_to(where, shape), np.broadcast_to(values, shape)
    for at in np.ndindex(shape):
        place = [n % length for n, length in zip(at, across)]
        place[axis] = where[at]
        result[tuple(place)] = values[at] + result[tuple(place)] if adds else values[at]
    return result


def add_by_loop(array, where, values, axis):
    return put_by_loop(array, where, values, axis, adds=True)


take, take_along_axis, put_along_axis, scatter_add, concatenate, stack, split = map(
    traced_only,
    ("take", "take_along_axis", "put_along_axis", "scatter_add", "concatenate", "stack", "split"),
)


def logic(x, y):
    inside = ((x > 0) & (y <= 1) | (x < -1)) ^ ~(y >= x)
    return np.where(inside, x * y, y) + (x == y) + (x != y) * x


def assignments(x, y, at):
    r = np.zeros_like(x)
    r[1:, ::2] = y[:2] * x[:2, :2]
    r[0] += y
    r[at[0]][1] = x[1, 1]
    r[at, 1:] *= x[:1, 1:]
    r[r < 0] = 0.5
    return r * r


def scatters(x, at, v):
    results = [x.copy() for _ in range(4)]
    for ufunc, result in zip((np.maximum, np.minimum, np.multiply, np.add), results):
        ufunc.at(result, at, v)
    return np.stack(results) ** 2


def at_an_offset(x, i):
    start, r = i % 3, x * 2
    r[:, start + 1 : start + 3] = x[i, 2 * start : 2 * (start + 1)] ** 2
    return r


def ranks(x, v):
    found = np.searchsorted(np.sort(x[0]), v) + np.searchsorted([-1, 0, 1], v, "right")
    flags = (x > 0).any(0) * 2 + np.all(np.isfinite(x) & ~np.isnan(x) & (x < 1), 0)
    return (
        np.sort(x, 0) ** 2 * (x.argsort() + x.argmax(0) - np.argmin(x) + flags) + found.sum() * v[0]
    )


def dequantized(x, scales, offsets):
    weights = einfold.Quantized(_WEIGHTS.packing, (_WEIGHTS.arrays[0], scales, offsets))
    return np.sin(weights @ x)


_WEIGHTS = einfold.quantize(np.sin(np.arange(24.0)).reshape(3, 8), 4, 4)
CASES = {
    "quantized weights": (dequantized, real(8), real(3, 2), real(3, 2)),
    "more functions": (
        lambda x, z: (
            np.expm1(x) * np.log1p(x)
            + np.square(z) * np.reciprocal(x) * np.sign(z)
            + erf(x) * np.sign(x)
        ),
        positive(3),
        complexes(3),
    ),
    "sorting": (ranks, real(3, 5), real(4)),
    "running totals": (
        lambda x: x.cumsum(0) * np.cumprod(x, 1) + x.prod(1, keepdims=True) * x.mean(0),
        real(2, 5),
    ),
    "triangles": (lambda x: np.tril(np.flip(x), -1) * x + np.triu(x, 1) ** 2, real(2, 3, 4)),
    "views": (lambda z: (z.view(float)[:, ::-1].copy() ** 2).view(complex) * z, complexes(2, 3)),
    "one slice": (lambda x: np.exp(x[1:]), real(3)),
    "assignments": (assignments, real(3, 3), real(3), indices(3, 2)),
    "scatters that combine": (scatters, real(3, 2), indices(3, 5), real(5, 2)),
    "slices at an offset": (at_an_offset, real(3, 6), indices(3)),
    "arithmetic": (lambda x, y: (x + y) * (x - 2) / y - (-x) ** 2, real(2, 3), positive(3)),
    "powers": (lambda x, y: x**y + 2**y + x**3, positive(2, 1), real(3)),
    "division with a remainder": (lambda x, y: (7 * x) % y * y, real(4), positive(4)),
    "whole division": (lambda x, n: x * (n // 2), real(4), indices(9, 4)),
    "transcendentals": (
        lambda x: np.exp(np.sin(x)) * np.log(x) + np.sqrt(x) * np.tanh(np.cos(x)),
        positive(5),
    ),
    "kinks": (
        lambda x, y: abs(x) * np.maximum(x, y) + np.minimum(x, 0.1) * np.clip(y, -0.5, x * x),
        real(3, 4),
        real(4),
    ),
    "logic": (logic, real(3, 4), real(4)),
    "complex parts": (
        lambda z, x: (z * x).conj() * z.real + z.imag * abs(z) + np.exp(z) / x,
        complexes(2, 3),
        positive(3),
    ),
    "reshaping": (
        lambda x: np.broadcast_to(x.reshape(4, -1).T.reshape(2, 1, 6), (2, 2, 3, 6)) ** 2,
        real(2, 3, 2),
    ),
    "slicing": (lambda x: x[::-2, None, ..., 1] * x[1, 1:2, :1] + x[3:1].sum(), real(5, 3, 2)),
    "padding": (
        lambda x, c: np.pad(x * x, ((1, 2), (0, 1)), constant_values=((1, 2), (3, 4))) * c,
        real(2, 3),
        real(),
    ),
    "reductions": (
        lambda x: x.max(1, keepdims=True) * x.min((0, 2))[:, None] * x.sum(0) + x.max(),
        real(2, 3, 4),
    ),
    "matrix products": (lambda a, b, v: v @ (a @ b) @ v, real(2, 1, 3, 4), real(2, 4, 3), real(3)),
    "joining": (
        lambda x, y: stack([concatenate([x, y * y], -1), concatenate([y, x], 1)], 1),
        real(2, 3),
        real(2, 1),
    ),
    "splitting": (lambda x: split(x, [1, 4], 1)[1] * split(x, 2, 1)[0], real(2, 6)),
    "take": (lambda x, at: take(x, at, 1) ** 2, real(2, 3, 2), indices(3, 2, 4)),
    "take along": (lambda x, at: take_along_axis(x * x, at, 0), real(3, 2, 4), indices(3, 5, 2, 1)),
    "put": (
        lambda x, at, v: put_along_axis(x, at, v, 1) ** 2,
        real(2, 3),
        indices(3, 2, 5),
        real(5),
    ),
    "put across a broadcast": (
        lambda x, at, v: put_along_axis(x, at, v, 0) ** 2,
        complexes(4, 1),
        indices(4, 2, 3),
        complexes(2, 3),
    ),
    "scatter": (
        lambda x, at, v: scatter_add(x, at, v, 0) ** 2,
        complexes(3, 2),
        indices(3, 5, 1),
        real(5, 2),
    ),
    "chain": contraction("ij,jk,kl,lm->mi", real(2, 3), real(3, 4), real(4, 2), real(2, 3)),
    "diagonals": contraction("iij,jkk,k->ii", real(2, 2, 3), real(3, 2, 2), real(2)),
    "broadcast labels": contraction("...j,...jk,j->...k", real(2, 1, 3), real(2, 3, 2), real(1)),
    "labels in one operand": contraction("ia,ibc,d->c", real(2, 3), real(2, 2, 3), real(2)),
    "real by complex": contraction("ij,jk,k->i", complexes(2, 3), real(3, 2), complexes(2)),
    "an operand twice": (lambda a: einfold.einsum("ij,jk,ki->", a, a, a), real(3, 3)),
    "an empty label": contraction("ij,jk,k->i", real(2, 0), real(0, 3), real(3)),
    "a label only in the output": contraction("i,i->ij", real(2), real(2), sizes={"j": 3}),
    "a strided window": contraction(
        "c[2*x+k-1],oc,k->ox", real(2, 6), real(3, 2), real(3), sizes={"x": 4}
    ),
    "windows with two boundaries": contraction(
        "[x+i-1][y-j],i,j->xy",
        real(4, 3),
        real(3),
        real(2),
        sizes={"x": 4, "y": 3},
        boundary={"x": "clamp"},
    ),
    "a normalised window": contraction(
        "[x+k-1],k->x", real(4), positive(3), sizes={"x": 7}, boundary="normalize"
    ),
    "a window in the output": contraction(
        "xc,k,c->[2*x+k-1]", real(3, 2), real(3), real(2), sizes={"2*x+k-1": 4}
    ),
    "fixed indices": contraction("[1][1]i,i->i", real(2, 3, 2), real(2)),
    "log": contraction(
        "ij,jk,kk,a->i", real(2, 3), real(3, 2), real(2, 2), real(2), semiring="log"
    ),
    "log with a window": contraction(
        "[x+k-1],k->x", real(3), real(2), sizes={"x": 4}, semiring="log"
    ),
    "max-plus": contraction(
        "bij,bjk,ka->ib",
        real(2, 3, 11),
        real(2, 11, 2),
        real(2, 2),
        semiring="max-plus",
        optimize=False,
    ),
    "min-plus with a window": contraction(
        "[x+k-1],k->x", real(4), real(3), sizes={"x": 4}, semiring="min-plus"
    ),
    "sparse operand": (
        lambda x, y: einfold.einsum("ij,jk,ik->i", WEIGHTS, x, y),
        real(3, 2),
        real(2, 2),
    ),
    "max-times into a window": contraction(
        "x,k->[x+k]", positive(4), positive(3), semiring="max-times"
    ),
}


def draw(name, seed=0):
    function, *makers = CASES[name]
    rng = np.random.default_rng([crc32(name.encode()), seed])
    return Case(function, tuple(np.asarray(make(rng)) for make in makers))
