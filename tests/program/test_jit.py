import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from einfold import einsum, grad, jit, vmap

X = np.arange(1.0, 7).reshape(2, 3)


def test_it_traces_once_for_each_structure_shape_and_dtype(on_device):
    traces = []

    def square(x):
        traces.append(x.shape)
        return (x * x).sum()

    slopes = jit(vmap(grad(square)))
    for x in (X, X + 1, np.asfortranarray(X), X[::-1], X.T, X.astype("f4"), X):
        assert_array_equal(on_device(slopes, x), 2 * x, strict=True)
    assert traces == [(3,), (2,), (3,)]


def test_numbers_keywords_nested_and_static_arguments(on_device):
    traces = []

    def function(pair, name="sum", *, scale=1):
        traces.append(name)
        return {name: [getattr(pair[0] * scale, name)()], "other": pair[1] + 1}

    compiled, x = jit(function, static_argnums=1), X.astype("f4")
    for scale in (2.0, 3.0):
        got = compiled((x, 1), "max", scale=scale)
        assert got == {"max": [6 * scale], "other": 2}
        assert type(got["max"][0]) is np.float32
    assert compiled((x, 1), name="min")["min"] == [1]
    assert compiled((x, 1), scale=np.float64(1))["sum"][0].dtype == np.float64
    assert traces == ["max", "min", "sum"]
    assert_array_equal(on_device(jit(np.multiply), x, 2), 2 * x, strict=True)
    with pytest.raises(einfold.DTypeError, match="static_argnums"):
        jit(function)((x, 1), "max")
    with pytest.raises(einfold.ArgumentError, match="hashable"):
        compiled((x, 1), ["max"])


def test_static_arguments_that_are_only_equal_get_their_own_traces():
    compiled, x = jit(np.multiply, static_argnums=1), np.ones(1, int)
    for factor in ((1,), (1.0,), 0.0, -0.0):
        assert repr(compiled(x, factor)) == repr(x * factor)


def test_captured_arrays_are_constants_but_traced_values_are_not():
    weights = X.copy()
    compiled = jit(lambda x: x * weights)
    compiled(X)
    weights[:] = 0
    assert_array_equal(compiled(X), X * X)

    held = []
    inner = jit(lambda x: (x * held[-1]).sum())
    for scale in (1, 2):
        slope = grad(lambda w: held.append(w * scale) or inner(X))  # noqa: B023
        assert_array_equal(slope(X), scale * X)


def test_results_are_new_and_arrays_may_lie_anyhow():
    compiled = jit(lambda x: (x, x.T * 1, x.sum()))
    unaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(float).reshape(2, 3)
    unaligned[...] = X
    for x in (X, X, X.astype(">f8"), unaligned, X.tolist(), np.broadcast_to(X[0], (2, 3)), X[:0]):
        same, turned, total = compiled(x)
        assert not np.shares_memory(same, x)
        assert_array_equal(same, x)
        assert_array_equal(turned, np.transpose(x))
        assert (type(total), total) == (np.float64, np.sum(x))


def test_equal_dtypes_of_two_names_are_one():
    compiled = jit(np.square)
    for dtype in (np.longlong, np.int64, np.dtype("i8").newbyteorder("<"), np.longlong):
        assert compiled(np.arange(3, dtype=dtype)).tolist() == [0, 1, 4]


def test_threads_share_a_function():
    compiled, x = jit(lambda x, y: np.tanh(x[:, None] * y) @ y), np.linspace(0, 1, 300)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda n: compiled(x * n, x), range(16)))
    assert_allclose(got, [np.tanh(x[:, None] * n * x) @ x for n in range(16)])


def test_pytorch_differentiates_through_it():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    jit(lambda x: np.exp(x).sum())(x).backward()
    assert_allclose(x.grad, np.exp(X))


def test_a_common_factor_is_taken_out_only_where_that_is_cheaper(on_device):
    def function(a, b, c, t):
        first = 0.5 * einsum("ik,kj->ij", a, t) - einsum("pq,pr->qr", t, b).T
        return first - 3 * (einsum("mn,xm->xn", t, c) + einsum("kl,lj,ik->ij", b, t, c)) + 1

    def with_a_vector(a, b, c, t):
        return a @ t[0] + b @ t[0]

    arrays = np.random.default_rng(0).normal(size=(4, 80, 80))
    for each, work in ((function, 2 * 80**3), (with_a_vector, 2 * 80**2)):
        assert_allclose(on_device(jit(each), *arrays), each(*arrays), 1e-9)
        assert jit(each).trace(*arrays).multiply_adds == work


def test_the_printout_has_the_users_labels_and_the_costs():
    def energy(t, g):
        return einsum("[occ]a,a[virt]->", t, np.exp(g))

    program = jit(vmap(energy, (0, None)), memory_limit="1 MiB").trace(np.ones((5, 2, 3)), X.T)
    assert "'b[occ]a,a[virt]->b'" in str(program)
    assert str(program).startswith(f"{program.multiply_adds} multiply-adds, ")
    assert str(pickle.loads(pickle.dumps(program))).startswith(str(program).splitlines()[0])
