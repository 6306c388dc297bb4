"""SciPy's sparse arrays, on every backend, against a sum of terms."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from tests.adapters.sparse.oracle import (
    OPERATIONS,
    assert_right,
    dense_and_present,
    expected,
    is_sparse_result,
    layer,
    messy,
    numbers,
    random_call,
)
from tests.memory import allocations

# Between them they take every loop of the kernels, with whole and partial vectors.
LAYERS = [
    ("ij,j->i", "csr"),
    ("ij,jk->ik", "csr"),
    ("ij,kj->ki", "csr"),
    ("ij,jk->ik", "csc"),
    ("ij,ik,jk->ij", "csr"),
    ("ij,ik,jk->k", "coo"),
    ("ij,ljk,il->ik", "csr"),
    ("ijl,jk,lk->ik", "coo"),
]


@pytest.mark.parametrize("semiring", OPERATIONS)
def test_random_equations_give_the_sum_of_their_terms(semiring):
    rng = np.random.default_rng(0)
    for _ in range(25):
        dtypes = ["f8", "f4", *["c16", "i1", "?", "g"] * (semiring == "sum-product")]
        equation, operands = random_call(rng, rng.choice(dtypes))
        assert_right(equation, operands, semiring, backend="numpy")


@pytest.mark.parametrize(("equation", "layout"), LAYERS)
def test_the_kernels_take_any_number_of_columns(equation, layout, backend):
    rng = np.random.default_rng(1)
    for columns in (5, 32, 37, 70):
        assert_right(equation, layer(rng, equation, layout, sizes={"k": columns}), backend=backend)


@pytest.mark.parametrize(
    ("dtype", "semiring"), [("c8", "sum-product"), ("?", "sum-product"), ("f4", "log")]
)
def test_the_kernels_take_other_arithmetic(dtype, semiring, backend):
    for equation, layout in LAYERS[1], LAYERS[4]:
        operands = layer(np.random.default_rng(2), equation, layout, dtype)
        assert_right(equation, operands, semiring, backend=backend)


@pytest.mark.parametrize("equation", ["ij,j->i", "ij,jk->ik", "ij,kj->ki", "ij,ik,jk->ij"])
def test_float32_fields_go_with_float64_weights_and_are_not_copied(equation):
    *others, field = layer(
        np.random.default_rng(2), equation, "csr", sizes={"j": 50_000}, share=1e-3
    )
    operands = [*others, field.astype("f4") / 3]
    got = einfold.einsum(equation, *operands)
    want = einfold.einsum(equation, *others, operands[-1].astype("f8"), backend="numpy")
    assert_allclose(*(dense_and_present(x)[0] for x in (got, want)), 1e-12, strict=True)
    with allocations() as traced:
        einfold.einsum(equation, *operands)
    assert traced.peak < field.nbytes / 2


def test_a_nan_that_no_absent_entry_meets_takes_no_more_memory():
    a, x, w = sp.eye_array(2000, format="csr"), np.ones((2000, 16)), np.ones((16, 64))
    x[3, 3] = np.nan
    got = einfold.einsum("ij,jk,kl->il", a, x, w, memory_limit=2 * x.nbytes)
    assert_array_equal(got, x @ w)


@pytest.mark.parametrize("semiring", ["sum-product", "min-plus"])
@pytest.mark.parametrize("equation", ["ij,jk,ik->", "ij,jk,ki->ki", "ijl,jk,ikl->i"])
def test_a_product_is_sampled_at_a_third_operands_entries(equation, semiring, backend):
    rng, terms = np.random.default_rng(3), equation.split("->")[0].split(",")
    shapes = [[2 if label == "l" else 50 for label in term] for term in terms]
    operands = [messy(rng, n, float, f, 0.05) for n, f in zip(shapes, ("csr", "coo", "csc"))]
    assert "sparse sample" in str(einfold.plan(equation, *operands))
    assert_right(equation, operands, semiring, backend=backend)


@pytest.mark.parametrize("rows", [40, 3000])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_workers_share_a_large_product(layout, rows, backend):
    rng = np.random.default_rng(3)
    a, x = layer(rng, "ij,jk->ik", layout, sizes={"i": rows, "j": 400_000 // rows}, share=0.04)
    assert_array_equal(einfold.einsum("ij,jk->ik", a, x, backend=backend), a @ x)


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,jk,kl->il"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_absent_entry_is_left_out_even_where_a_dense_step_is_cheaper(equation, poison):
    rng = np.random.default_rng(4)
    full = np.ones((60, 60))
    full[3] = 0
    operands = [sp.csr_array(full), rng.random((60, 50)), rng.random((50, 70))]
    operands = operands[: equation.count(",") + 1]
    operands[-1][2, 2] = poison
    assert not all(step["sparse"] for step in einfold.plan(equation, *operands).steps)
    assert_right(equation, operands)
    assert not einfold.einsum(equation, *operands)[3].any()


@pytest.mark.parametrize("name", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_a_sparse_result_is_of_the_first_sparse_operands_kind(name, kind):
    dense = np.triu(np.arange(1.0, 17).reshape(4, 4))
    a = getattr(sp, f"{name}_{kind}")(dense)
    got = einfold.einsum("ij,ij,ji->ij", dense, a, sp.coo_array(dense.T))
    assert type(got) is getattr(sp, f"{name if name[0] == 'c' else 'csr'}_{kind}")
    assert_array_equal(got.toarray(), dense**3)
    assert type(einfold.einsum("ij,jk->ik", a, dense)) is np.ndarray
    assert type(einfold.einsum("ij,ij->", a, a)) is np.float64


def test_a_result_shares_no_memory_and_leaves_the_operand_as_it_was():
    a = messy(np.random.default_rng(5), (6, 7), layout="csr")
    before = pickle.dumps((a.data, a.indices, a.indptr))
    for result in einfold.einsum("ij->ij", a), einfold.einsum("ij,j->ij", a, np.ones(7)):
        result.sum_duplicates()
        result.data[:] = result.indices[:] = -1
    assert pickle.dumps((a.data, a.indices, a.indptr)) == before


def test_an_operand_that_was_changed_in_place_is_read_anew():
    a, x = sp.csr_array(np.eye(3)), np.arange(3.0)
    compiled = einfold.compile("ij,j->i", a, x)
    for call in compiled, lambda *operands: einfold.einsum("ij,j->i", *operands):
        for _ in range(3):
            assert_array_equal(call(a, x), a.toarray() @ x)
            a.data += 1
            a.indices[:] = np.roll(a.indices, 1)


@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("indices", 1, 3, "index 3 of axis 1, whose length is 3"),
        ("indices", 2, -1, "index -1 of axis 1"),
        ("indptr", 1, 3, "pointers of operand 1"),
        ("indptr", 3, 2**30, "pointers of operand 1"),
        ("indptr", 0, -1, "pointers of operand 1"),
    ],
)
def test_indices_out_of_range_are_refused(name, at, value, message, backend):
    a, out = sp.csr_array(np.eye(3)), np.full(3, 7.0)
    einfold.einsum("j,ij->i", np.ones(3), a, backend=backend)
    getattr(a, name)[at] = value
    for given in None, out:
        with pytest.raises(einfold.IndexingError, match=message):
            einfold.einsum("j,ij->i", np.ones(3), a, out=given, backend=backend)
    assert_array_equal(out, 7)


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_a_recurring_call_checks_every_index(index):
    a, x = messy(np.random.default_rng(0), (70, 9), layout="csr", index=index), np.ones(9)
    assert_array_equal(*(einfold.einsum("ij,j", a, x) for _ in range(2)))
    for array, wrong in (a.indices, 9), (a.indptr, -1):
        for at in range(len(array)):
            array[at], kept = wrong, array[at]
            with pytest.raises(einfold.IndexingError):
                einfold.einsum("ij,j", a, x)
            array[at] = kept


def test_the_options_of_a_dense_call_hold():
    rng = np.random.default_rng(6)
    a, x = layer(rng, "ij,jk->ik", "csr", complex, {"i": 6})
    want, out = a.toarray() @ x, np.ones((6, 37), complex)
    assert einfold.einsum("ij,jk->ik", a, x, out=out, alpha=2, beta=1j) is out
    assert_allclose(out, 2 * want + 1j)
    assert_allclose(einfold.einsum("ij,jk", a, x, conjugate=[0]), a.toarray().conj() @ x)
    assert einfold.einsum("ij,jk", a, x, order="F").flags.f_contiguous
    narrow = einfold.einsum("ij,jk", a.real, x.real, dtype="f2", casting="same_kind")
    assert_allclose(narrow, (a.real @ x.real).astype("f2"), strict=True)
    assert_allclose(einfold.einsum("ij->ji", a, alpha=3).toarray(), 3 * a.toarray().T)
    assert_allclose(einfold.tensordot(x, a, (0, 1)), want.T)
    split = einfold.einsum("(ab)j,j...->(ba)...", a, x, sizes={"a": 2})
    assert_allclose(split, want.reshape(2, 3, -1).swapaxes(0, 1).reshape(6, -1))
    merged = einfold.einsum("(ab)j->a(bj)", a, sizes={"a": 2})
    assert_allclose(merged.toarray(), a.toarray().reshape(2, -1))


def test_dask_operands_give_a_lazy_result():
    da, rng, lazy_calls = pytest.importorskip("dask.array"), np.random.default_rng(11), 0
    for turn in range(40):
        equation, operands = random_call(rng)
        given = [x if sp.issparse(x) else da.from_array(x, 5) for x in operands]
        semiring = "max-plus" if turn % 2 else "sum-product"
        call = partial(einfold.einsum, equation, *given, semiring=semiring, backend="numpy")
        if not is_sparse_result(equation, operands) and not all(map(sp.issparse, operands)):
            got = call().compute(scheduler="synchronous")
            assert_allclose(got, expected(equation, operands, semiring), strict=True)
            lazy_calls += 1
    assert lazy_calls > 10
    with pytest.raises(einfold.ArgumentError, match="compute the Dask operands first"):
        einfold.einsum("ij,j->ij", sp.eye_array(3), da.ones(3))


def test_duplicates_add_up_in_the_operands_own_dtype():
    twice = sp.coo_array(([True, True], ([0, 0], [1, 1])), (2, 2))
    assert_array_equal(einfold.einsum("ij,j->i", twice, np.array([5.0, 7.0])), [7, 0])


def test_empty_axes_give_the_semirings_zero():
    got = einfold.einsum("ij,j->i", sp.csr_array((2, 0)), np.ones(0), semiring="min-plus")
    assert_array_equal(got, [np.inf] * 2)
    assert einfold.einsum("ij,jk", sp.csr_array((2, 0)), sp.csr_array((0, 3))).shape == (2, 3)


def test_axes_may_be_longer_than_any_dense_array(backend):
    far = 2**40
    a = sp.coo_array(([2.0, 3.0], ([5, far - 1], [far - 1, 5], [1, 1])), (far, far, far))
    assert einfold.einsum("ijk->", a, backend=backend) == 5
    assert einfold.einsum("ijk,jik->", a, a) == 12
    assert_array_equal(einfold.einsum("ijk,jlk->il", a, a).coords, [[5, far - 1]] * 2)


def test_what_a_sparse_call_cannot_do_is_named():
    a, full, x = sp.csr_array(np.eye(3)), sp.csr_array(np.ones((10, 10))), np.ones(3)
    for message, call in {
        "window": lambda: einfold.einsum("ij,[j+k],k->i", a, np.ones(4), np.ones(2)),
        "out must be a dense": lambda: einfold.einsum("ij->ij", a, out=a),
        "label 'j'": lambda: einfold.einsum("ij,j", a, x[1:]),
        "not sliced": lambda: einfold.einsum("ij,jk,kl", a, a, a, memory_limit=1),
        "no negative values": lambda: einfold.einsum("ij,j", -a, x, semiring="max-times"),
        "has 1,000 terms": lambda: einfold.einsum("ij,jk", full, full, memory_limit=2000),
        "only a dense": lambda: einfold.scaled_einsum("ij,j", a, x),
    }.items():
        with pytest.raises(einfold.EinfoldError, match=message):
            call()


def test_the_order_follows_the_entries_and_the_plan_shows_them():
    a = sp.eye_array(10**5, format="csr")
    narrowing = einfold.plan("ij,jk,kl->il", a, (10**5, 64), (64, 4))
    assert [step["sparse"] for step in narrowing.steps] == [False, True]
    assert narrowing.multiply_adds == 10**5 * (64 * 4 + 4)
    assert "operand 0 is sparse, with 100,000 entries" in str(narrowing)
    assert "sparse gather over 100,000 entries" in str(narrowing)
    widening = einfold.plan("ij,jk,kl->il", a, (10**5, 4), (4, 64))
    assert [step["sparse"] for step in widening.steps] == [True, False]
    forced = einfold.plan("ij,jk,kl->il", a, (10**5, 4), (4, 64), optimize=narrowing.path)
    assert forced.path == narrowing.path


def test_a_long_chain_is_ordered_too():
    rng = np.random.default_rng(7)
    matrices = [messy(rng, (9, 9), int, "csr") if n % 3 else numbers(rng, (9, 9)) for n in range(9)]
    labelled = [x for n, matrix in enumerate(matrices) for x in (matrix, [n, n + 1])]
    want = np.linalg.multi_dot([x.toarray() if sp.issparse(x) else x for x in matrices])
    assert_allclose(einfold.einsum(*labelled, [0, 9]), want)


def test_a_sampled_product_takes_memory_for_its_entries_alone():
    rng = np.random.default_rng(8)
    a, u = (
        sp.random_array((20_000, 20_000), density=1e-4, format="csr", rng=rng),
        np.ones((20_000, 64)),
    )
    assert_allclose(einfold.einsum("ij,ik,jk->ij", a, u, u).data, 64 * a.data)
    with allocations() as traced:
        einfold.einsum("ij,ik,jk->ij", a, u, u)
    assert traced.peak < 40 * a.nnz


def test_a_contraction_keeps_a_copy_of_a_sparse_constant_and_pickles():
    a, x = layer(np.random.default_rng(9), "ij,jk->ik", "csr")
    want, compiled = a @ x, einfold.compile("ij,jk->ik", x.shape, constants={0: a})
    assert_array_equal(einfold.compile("ij,jk->ik", a.shape, x.shape)(a, x), want)
    a.data[:] = 0
    for contraction in compiled, pickle.loads(pickle.dumps(compiled)):
        assert_array_equal(contraction(x), want)
        assert_array_equal(contraction(x, alpha=2), 2 * want)
        assert contraction.plan.steps[0]["sparse"]
        with pytest.raises(einfold.ShapeError, match=r"operand 1 has shape .* compiled for"):
            contraction(x[:, :2])


def test_derivatives_reach_the_stored_values():
    rng = np.random.default_rng(10)
    a, u, v = layer(rng, "ij,ik,jk->ij", "csr")

    def loss(a, u):
        return (einfold.einsum("ij,ik,jk->ij", a, u, v).data ** 2).sum()

    by_a, by_u = einfold.grad(loss, (0, 1))(a, u)
    rows, scores = a.tocoo().row, u @ v.T
    assert type(by_a) is sp.csr_array
    assert_array_equal(by_a.indices, a.indices)
    assert_allclose(by_a.data, 2 * a.data * scores[rows, a.indices] ** 2)
    weights = sp.csr_array((2 * a.data**2 * scores[rows, a.indices], a.indices, a.indptr), a.shape)
    assert_allclose(by_u, weights @ v)
    _, moved = einfold.jvp(lambda a: einfold.einsum("ij,jk->ik", a, v), (a,), (a,))
    assert_allclose(moved, expected("ij,jk->ik", [a, v]))
