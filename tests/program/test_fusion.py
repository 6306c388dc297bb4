"""Fused steps give NumPy's answers, however they are cut into pieces."""

import random
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp

import einfold
from einfold import Program, einsum, jit
from tests.memory import allocations


def random_function(seed):
    """Some twenty steps on arrays of three axes, with every kind of view and of reuse."""

    def function(*arrays):
        rng, values = random.Random(seed), list(arrays)

        def pick(like=None):
            x = rng.choice(values[-3:] if rng.random() < 0.8 else values)
            if like is None:
                return x
            fits = [x.transpose(p) for p in ((0, 1, 2), (1, 0, 2), (2, 1, 0), (0, 2, 1))]
            return rng.choice([y for y in fits if y.shape == like.shape] or [like])

        def updated(x):
            y = x.copy()
            y[1:, :, ::2] += pick(x)[:-1, :, ::2]
            return y

        def contracted(x, equation):
            return np.einsum(equation, x, pick(x), pick(x)) / x.size

        steps = [
            lambda x: np.tanh(x) * pick(x),
            lambda x: x - rng.choice([1, -1, 0.5, 3]) * pick(x),
            lambda x: np.exp(-x * x) + x,
            lambda x: np.where(x > pick(x)[::-1] + 1e-3, x, 0.25),
            lambda x: x - x.max(rng.randrange(3), keepdims=True),
            lambda x: x / (1 + (x * x).sum(tuple(rng.sample(range(3), 2)), keepdims=True)),
            lambda x: x.transpose(rng.sample(range(3), 3)),
            lambda x: x[:, ::-1] + x[:1],
            lambda x: np.cos(x.reshape(x.shape[::-1])).reshape(x.shape),
            lambda x: np.concatenate([x[2:], -x[:2]]),
            lambda x: np.sort(x, rng.randrange(3)),
            lambda x: x * 2 - np.einsum("abc,abd->acd", x, pick(x)).sum(2)[:, None] / x.size,
            lambda x: np.sin(x) + np.einsum("abc,dc->abd", x, x[0].T @ x[1]) / x.size,
            lambda x: contracted(x, "abc,dbc,dbe->abe") - contracted(x, "abc,adc,ade->abe") * 2,
            lambda x: (x * 1j + 1).imag + (x > 0.1),
            updated,
        ]
        for _ in range(12):
            values.append(rng.choice(steps)(pick()))
        return values[-1], rng.choice(values).T, np.einsum("abc,abc->c", values[-2], values[-2])

    return function


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_in_small_pieces(seed, monkeypatch, on_device):
    monkeypatch.setattr("einfold.executor.cpu.graphs.runner.cache_bytes", lambda: 4096)
    monkeypatch.setattr("einfold.planner.graphs.cuts._FIRST_CACHE_BYTES", 64)
    for cost in ("_LAUNCH_CYCLES", "_CONTRACTION_CYCLES", "_SHARING_CYCLES"):
        monkeypatch.setattr(f"einfold.planner.graphs.cuts.{cost}", 0)
    monkeypatch.setattr("einfold.planner.graphs.cuts.CYCLES_WORTH_WAKING", 1)
    rng = np.random.default_rng(seed)
    shape = rng.choice([3, 11, 11, 18, 37], 3)
    arrays = [rng.normal(size=shape), np.asfortranarray(rng.normal(size=shape))[::-1]]
    function = random_function(seed)
    for got, want in zip(on_device(jit(function), *arrays), function(*arrays)):
        assert got.flags.c_contiguous
        assert_allclose(got, want, 1e-8, 1e-9 * abs(want).max(), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_exponentials_and_logarithms_are_accurate_over_the_whole_range(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.smallest_subnormal]
    bits = rng.integers(0, 256, 20_000 * limits.bits // 8, np.uint8).view(dtype)
    spread = [rng.uniform(-n, n, 20_000) for n in (2, 20, 1.1 * np.log(limits.max))]
    with np.errstate(all="ignore"):
        x = np.concatenate([edges, bits, *spread], dtype=dtype)
        for function in (np.exp, np.log, np.tanh):
            got, want = jit(function)(x), function(x.astype(np.longdouble)).astype(dtype)
            assert_array_equal(np.isnan(got), np.isnan(want))
            assert_array_equal(got[np.isinf(want)], want[np.isinf(want)])
            assert_array_max_ulp(got[np.isfinite(want)], want[np.isfinite(want)], 3)
            assert_array_equal(jit(function)(x[::7]), got[::7])


def test_casts_and_choices_between_dtypes(on_device):
    x = np.arange(-40, 40) * 3
    dtypes = ["?", "i1", "u2", "i8", "f4", "f8", "c8", "c16"]

    def function(x):
        reals = [x.astype(dtype) for dtype in dtypes[:-2]]
        casts = [y.astype(dtype) for y in reals[::2] for dtype in dtypes[1::2] if dtype != "u2"]
        return [*reals, *casts, *(np.where(x > 5, y, y[::-1]) for y in casts[:3])]

    for got, want in zip(on_device(jit(function), x), function(x)):
        assert_array_equal(got, want, strict=True)


UNARY = "negative absolute sign square reciprocal exp expm1 log log1p sqrt sin cos tanh isnan"
BINARY = "add subtract multiply divide floor_divide remainder maximum minimum equal less"


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8", "f2", "f4", "f8", "c8"])
def test_every_elementwise_function_at_its_edges(dtype, on_device):
    check_every_elementwise_function(dtype, lambda f, *arrays: on_device(jit(f), *arrays))


def check_every_elementwise_function(dtype, run):
    values = np.array([0, 1, 2, 3, 7, 50, -1, -2, -5, -50]).astype(dtype)
    names = [*UNARY.split(), *BINARY.split(), "isfinite", "conjugate"]
    if values.dtype.kind == "f":
        values = np.append(values, [0.1, -0.6, np.inf, -np.inf, np.nan]).astype(dtype)
        names += ["power"]
    elif values.dtype.kind == "c":
        values = values[1:5] + 0.5j * values[5:9] / 25
    else:  # NumPy leaves the reciprocal of 0 to the processor.
        names = [*(x for x in names if x != "reciprocal"), "invert", "bitwise_and", "bitwise_xor"]
    x, y = np.meshgrid(values, values)
    expected = {}
    for ufunc in (getattr(np, name) for name in names):
        with np.errstate(all="ignore"), suppress(TypeError):
            expected[ufunc] = ufunc(*(x, y)[: ufunc.nin])
    results = run(lambda *given: [ufunc(*given[: ufunc.nin]) for ufunc in expected], x, y)
    wrong = []
    for got, (ufunc, want) in zip(results, expected.items(), strict=True):
        tolerance = 8 * np.finfo(want.dtype).eps if want.dtype.kind in "fc" else 0
        if got.dtype != want.dtype or not np.allclose(got, want, tolerance, 0, equal_nan=True):
            wrong.append(ufunc.__name__)
    assert not wrong


def kernel_sum(x, y, weights):
    return np.exp(-((x[:, None] - y) ** 2)) @ weights


def allocated_by(function, *arguments):
    function(*arguments)
    einfold.release_memory()
    with allocations() as traced:
        result = function(*arguments)
    return result, traced.peak


def test_a_kernel_matrix_is_never_stored():
    arrays = np.random.default_rng(0).normal(size=(3, 1500))
    compiled = jit(kernel_sum)
    got, allocated = allocated_by(compiled, *arrays)
    assert_allclose(got, kernel_sum(*arrays), 1e-9)
    program = compiled.trace(*arrays)
    assert allocated - got.nbytes - 4096 < program.peak_bytes < 1500 * 1500 * 8 / 4
    assert "run together" in str(program)


def sums_of_chains(x, y):
    """Between them, a GPU shares these sums in every way that it has."""
    gaps = x[:, None] - y[0]
    return (
        x - 3 * einsum("ij,j->i", np.exp(-gaps * gaps), y[1]) + np.tanh(x) @ np.tanh(x),
        np.exp(x[0] - 2 * einsum("id,dj->ij", x.reshape(-1, 2), y[:2]) / 9).sum(1),
        np.cos(y).sum(0),
        np.cos(y.T + 1).max(0),
        (y * y + 1).min(),
    )


@pytest.mark.parametrize(("rows", "columns"), [(3, 70_001), (50_000, 2), (701, 333)])
def test_sums_of_chains_of_any_shape(rows, columns, on_device):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=70), rng.normal(size=(rows, columns))
    for got, want in zip(on_device(jit(sums_of_chains), x, y), sums_of_chains(x, y)):
        assert_allclose(got, want, 1e-9, 1e-9)


def test_memory_limit_bounds_the_whole_program():
    def function(x, y, weights):
        matrix = np.exp(-((x[:, None] - y) ** 2))
        return matrix @ weights, weights @ matrix

    arrays, limit = np.random.default_rng(0).normal(size=(3, 700)), 2**17
    compiled = jit(function, memory_limit=limit)
    got, allocated = allocated_by(compiled, *arrays)
    assert_allclose(got, function(*arrays), 1e-9)
    assert compiled.trace(*arrays).peak_bytes <= limit
    assert allocated < limit + 2 * arrays[0].nbytes + 4096
    with pytest.raises(einfold.OutOfMemoryError, match="past memory_limit=131072"):
        jit(lambda x: np.sort(x[:, None] - x)[0], memory_limit=limit)(arrays[0])


def test_an_einsum_is_sliced_to_fit_the_programs_limit():
    def function(a):
        return np.tanh(einsum("ab,ac,ad,bc,bd,cd->a", a, a, a, a, a, a))

    a = np.random.default_rng(0).normal(size=(40, 40)) / 4
    free, limited = Program.trace(function, a), Program.trace(function, a, memory_limit=2**17)
    assert limited.peak_bytes <= 2**17 < free.peak_bytes
    assert_allclose(limited(a), function(a), 1e-9)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_a_short_axis_leaves_both_arrays_strided(dtype):
    """At these strides NumPy's own loops for these have been wrong."""
    itemsize = np.dtype(dtype).itemsize
    x = np.arange(40 * itemsize).reshape(40, itemsize).astype(dtype)[:, :3]
    assert_array_equal(jit(np.negative)(x), 0 - x)
    assert jit(np.isfinite)(x).all()
    assert jit(np.isnan)((x * np.nan).repeat(2, 1)[:, :3]).all()


def test_a_loop_of_writes_and_its_gradient_keep_one_array():
    def recurrence(x):
        r = np.zeros_like(x)
        for i in range(1, len(x)):
            r[i] = r[i - 1] / 2 + x[i]
        return (r * r).sum()

    x = np.random.default_rng(0).normal(size=(24, 100))
    program = Program.trace(einfold.value_and_grad(recurrence), x)
    value, slope = program(x)
    assert_allclose([value, np.vdot(slope, x) / 2], recurrence(x))
    assert program.peak_bytes < 6 * x.nbytes


def test_a_program_that_no_memory_could_hold_is_refused_at_once():
    with pytest.raises(einfold.OutOfMemoryError, match="that the device has"):
        jit(lambda x: np.sort(x[:, None] - x)[0])(np.ones(10**6))
