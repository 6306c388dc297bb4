"""Ordinary NumPy code gives the same when it is traced."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from einfold import Program
from einfold.program.primitives.scatters import ScatterMax, ScatterMultiply

RNG = np.random.default_rng(0)
A = RNG.normal(size=(2, 3, 4)) * 3
SPELLINGS = [
    lambda xp, a: xp.einsum("ijk,ljk->il", a, a, optimize=True),
    lambda xp, a: xp.einsum(a, [0, 1, 2], a[0], [1, 2], [0]),
    lambda xp, a: xp.tensordot(a, a, ([0, 2], [0, 2])),
    lambda xp, a: (xp.dot(a, a.swapaxes(1, 2)), a[0].dot(a[1, 0]), xp.dot(a, a[0, 0, 0])),
    lambda xp, a: (xp.vdot(a, a.T), xp.vdot(a, a), xp.outer(a[0], a[1, 1]), xp.inner(a, a[0])),
    lambda xp, a: (xp.trace(a), a.trace(1, 2, 1), xp.diagonal(a, -1, 1, 2), a.diagonal(7)),
    lambda xp, a: (xp.diag(a[0]), xp.diag(a[0, 0]), xp.diag(a[0, 0], -2), xp.diag(a[0], 1)),
    lambda xp, a: [xp.linalg.norm(a, p, 1) for p in (None, 0, 1, 2, 3, -1, np.inf, -np.inf)],
    lambda xp, a: [xp.linalg.norm(a, p, (2, 0), True) for p in ("fro", 1, -1, np.inf, -np.inf)],
    lambda xp, a: (xp.linalg.norm(a), xp.moveaxis(a, (0, 1), (-1, 0)), xp.swapaxes(a, 0, -1)),
    lambda xp, a: (xp.ravel(a.T), a.flatten(), a[:1, :, :1].squeeze(), xp.expand_dims(a, (0, -1))),
    lambda xp, a: (xp.copy(a), xp.zeros_like(a), xp.ones_like(a, "f4"), xp.full_like(a, 7)),
    lambda xp, a: (xp.flip(a, (0, 2)), xp.roll(a, 5), xp.roll(a, -1, 1), xp.tril(a[0, 0])),
    lambda xp, a: (xp.mean(a), a.mean((0, 2), keepdims=True), a.var(1, ddof=1), xp.std(a)),
    lambda xp, a: (xp.prod(a[0], 1), a[:0].prod(0), xp.cumsum(a), a.cumprod(0), a[:0].all(0)),
    lambda xp, a: (xp.any(a, (0, 1)), xp.logical_and(a, a[0] * 0), xp.square(a), xp.triu(a)),
    lambda xp, a: (xp.sort(a.real, None), a.real.argmax(), xp.argmin(a.real, 1, keepdims=True)),
    lambda xp, a: xp.where(a.real > 0, xp.concatenate([a[1:], a[:1]]), xp.maximum(a.real, 1)),
    lambda xp, a: (xp.hstack([a, a]), xp.hstack([a[0, 0], a[1, 1]]), xp.vstack([a[0], a[1, 0]])),
    lambda xp, a: (xp.tile(a, (2, 1, 1, 3)), xp.tile(a, 2), a.repeat(2), xp.repeat(a, [2, 0], 0)),
    lambda xp, a: (xp.kron(a, a[0]), xp.diff(a, 2), xp.diff(a, axis=0), xp.append(a, a[0])),
    lambda xp, a: (xp.flipud(a), xp.fliplr(a), xp.atleast_2d(a[0, 0]), xp.logical_xor(a, a[0] * 0)),
    lambda xp, a: (
        np.subtract.outer(a[0], a[1, 0]),
        np.add.reduce(a),
        np.maximum.reduce(a.real, 1),
    ),
    lambda xp, a: (np.linalg.multi_dot([a[0, 0], a[0].T, a[1]]), np.vecdot(a, a[0])),
]


def listed(results):
    return results if isinstance(results, tuple | list) else [results]


@pytest.mark.parametrize("dtype", ["f4", "c16", "i2"])
def test_numpys_spellings(dtype):
    a = (A + 1j * A[::-1] if dtype == "c16" else A).astype(dtype)
    for spelling in SPELLINGS:
        with np.errstate(all="ignore"):
            expected = listed(spelling(np, a))
        program = Program.trace(lambda a, spelling=spelling: spelling(np, a), a)
        for got, want in zip(listed(program(a)), expected, strict=True):
            assert_allclose(got, want, 1e-5, strict=True)


def accumulated(xp, a):
    total = xp.zeros(a.shape[1:])
    for term in a:
        total += xp.exp(term)
    return total


@pytest.mark.gpu
def test_cupys_spellings():
    import cupy

    own, there = cupy.einsum, cupy.asarray(A)
    for spelling in [*SPELLINGS, accumulated, lambda xp, a: xp.matmul(a[0], a[1].T)]:
        program = Program.trace(lambda a, spelling=spelling: spelling(cupy, a), there)
        for got, want in zip(listed(program(there)), listed(spelling(np, A)), strict=True):
            assert_allclose(got.get(), want, 1e-10, strict=True)
    assert cupy.einsum is own


@pytest.mark.gpu
def test_cupys_new_arrays_take_traced_values():
    import cupy

    def function(xp, a):
        total = xp.zeros(a.shape[1:])
        total[1:] = a[0, :2]
        total[:, ::2] += xp.asarray(a)[1, :, :2]
        return total

    got = einfold.jit(function, static_argnums=0)(cupy, cupy.asarray(A))
    assert_allclose(got.get(), function(np, A))


def test_cupys_functions_are_wrapped_only_while_a_trace_is_open(monkeypatch):
    cupy = ModuleType("cupy")
    cupy.linalg, cupy.ndarray = ModuleType("cupy.linalg"), type("ndarray", (), {})
    cupy.outer = own = lambda a, b: np.full(4, 2.0)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    program = Program.trace(lambda x: cupy.outer(x, x) * cupy.outer(1, 1), A[0, 0])
    assert cupy.outer is own
    assert_allclose(program(A[0, 0]), 2 * np.outer(A[0, 0], A[0, 0]))


ROWS, COLUMNS = np.array([[1], [-2]]), np.array([3, 0, 3])
KEYS = [
    lambda i, rows: (i,),
    lambda i, rows: (None, ..., i),
    lambda i, rows: (slice(None), rows, COLUMNS),
    lambda i, rows: (rows, slice(None, None, -1), COLUMNS),
    lambda i, rows: (0, slice(None), [2, 1]),
    lambda i, rows: (slice(None), rows, None, i),
    lambda i, rows: (slice(None), rows, ..., 0),
    lambda i, rows: (slice(i, i + 1), None, rows, slice(i - 1, 3 + i, 2)),
    lambda i, rows: (..., slice(-i - 2, -i)),
    lambda i, rows: (A[..., 0] > 0, slice(1, None)),
    lambda i, rows: (i, []),
]


@pytest.mark.parametrize("key", KEYS)
def test_keys_read_and_write_what_they_do_in_numpy(key, on_device):
    def function(a, i, rows):
        written, added, read = a.copy(), a.copy(), a[key(i, rows)]
        written[key(i, rows)] = 2 * read
        np.add.at(added, key(i, rows), read)
        return read, written, added

    got = on_device(Program.trace(function, A, 1, ROWS), A, 1, ROWS)
    for each, want in zip(got, function(A, 1, ROWS)):
        assert_allclose(each, want, strict=True)


@pytest.mark.parametrize("start", [3, -2, -1, -9])
def test_a_slice_that_numpy_would_shorten_is_an_error(start):
    program = Program.trace(lambda x, i: x[i : i + 2], np.arange(4), 0)
    with pytest.raises(einfold.IndexingError):
        program(np.arange(4), start)


def test_writes_reach_the_names_and_slices_that_they_do_in_numpy():
    def halve(array):
        array /= 2

    def function(a):
        a = a + 0
        same, row, copied, cast, before = a, a[0], a.copy(), a.astype(a.dtype), a * 1
        a[0, 1:] += 1
        row[0][::2] = a[1, 0, :2]
        halve(same)
        a[0, 0, 0], a[1, 1, 1] = a[1, 1, 1], a[0, 0, 0]
        for each in copied:
            each *= row
        np.multiply(cast, 3, out=cast)
        cast[0].sort()
        like = np.zeros((2, 3), like=a)
        like[1] = a[0, :, 0]
        return a, same, row, copied, cast, before, like, accumulated(np, a)

    for got, want in zip(Program.trace(function, A)(A), function(A)):
        assert_allclose(got, want, strict=True)


def assembled(a):
    """None of these arrays is traced when it is made."""
    blocks, sums = np.zeros((5, 5), np.result_type(a, 1.0)), np.empty(2)
    rows, is_kept = blocks[3:], np.zeros(4, bool)
    blocks[:3, 1:] = a[0]
    rows[:, :4] -= np.asarray(a)[1, :2]
    np.fill_diagonal(blocks, a.sum())
    np.einsum("ijk->i", a, out=sums)
    sums[0] = a[0, 0, 0]
    sums.astype(float, copy=False)[1] *= 2
    is_kept[::2] = True
    return blocks, sums, np.array([[a[0, 1, 2], 1], a[1, 1, is_kept]]), np.ones(2, like=a)


def test_numpys_new_arrays_take_traced_values():
    own = np.zeros
    for got, want in zip(einfold.jit(assembled)(A), assembled(A), strict=True):
        assert_allclose(got, want, strict=True)
    slopes = einfold.jit(einfold.vmap(einfold.grad(lambda a: assembled(a)[1].sum())))(A[None])
    assert_array_equal(slopes[0, :, 0], [[1, 0, 0, 0], [2] * 4])
    assert np.zeros is own


def test_another_thread_makes_plain_arrays_meanwhile():
    def function(a):
        total = np.zeros(4)
        total[1:] = a[0, 0, 1:]
        with ThreadPoolExecutor(1) as pool:
            assert type(pool.submit(lambda: np.zeros(4)).result()) is np.ndarray
        return total

    assert_array_equal(einfold.jit(function)(A), function(A))


def test_a_write_leaves_what_a_transformed_function_returned_before():
    def function(x):
        same = einfold.vmap(lambda row: row)(x)
        x[0] = 0
        return same

    assert_array_equal(Program.trace(function, A)(A), A)


def test_searches_and_sorts_put_nan_last():
    lanes = np.sort([[0, 1, 1, np.nan, np.nan], [-np.inf, 0, 2, 2, np.inf]])
    values = np.array([np.nan, 1, 2, -np.inf, np.inf])
    for side in ("left", "right"):
        found = einfold.vmap(np.searchsorted, (0, None))(lanes, values, side=side)
        assert_array_equal(found, [np.searchsorted(lane, values, side) for lane in lanes])


@pytest.mark.parametrize("kind", [ScatterMax, ScatterMultiply])
def test_a_gpus_way_to_scatter_agrees_with_numpys(kind):
    offsets, values = RNG.integers(0, 5, 37), RNG.normal(size=37)
    got, want = np.ones(6), np.ones(6)
    kind(0, "raise").combine_sorted(np, got, offsets, values)
    kind.ufunc.at(want, offsets, values)
    assert_allclose(got, want)


def test_a_ufuncs_methods_write_to_a_traced_out():
    def function(a):
        sums, products = a[0] * 0, a[0] * 0
        np.add.reduce(a, out=sums)
        np.multiply.outer(a[0, :, 0], a[1, 1], out=products)
        return sums, products

    assert_allclose(einfold.jit(function)(A), function(A))
