"""The sparse arrays of CuPy and PyTorch on a card."""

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
    layer,
    messy,
    numbers,
    random_call,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant)")]


@pytest.fixture(autouse=True)
def treat_calls():
    """It replaces the folder's fixture, which would run each test twice to no purpose."""


def on_gpu(x):
    """With its duplicates, and in its order."""
    import cupy
    import cupyx.scipy.sparse as cusp

    if not sp.issparse(x):
        return cupy.asarray(x)
    if x.format == "coo":
        return cusp.coo_matrix((on_gpu(x.data), tuple(map(on_gpu, x.coords))), x.shape)
    parts = tuple(map(on_gpu, (x.data, x.indices, x.indptr)))
    return getattr(cusp, f"{x.format}_matrix")(parts, x.shape)


def as_tensor(x):
    """With its duplicates, and in its order."""
    import torch

    if not sp.issparse(x):
        return torch.tensor(x, device="cuda")
    if x.format == "coo":
        return torch.sparse_coo_tensor(as_tensor(np.stack(x.coords)), as_tensor(x.data), x.shape)
    build = getattr(torch, f"sparse_{x.format}_tensor")
    return build(*map(as_tensor, (x.indptr, x.indices, x.data)), x.shape)


def with_hubs(rng, layout, dtype, index):
    """Most rows are empty or short, and the first has tens of thousands of entries."""
    rows, columns = (3000 * rng.random((2, 100_000)) ** [[9], [1]]).astype(index)
    listed = sp.coo_array((numbers(rng, 100_000, dtype), (rows, columns)), (4000, 3000))
    if layout == "coo":
        return listed
    order = np.argsort(rows, kind="stable")
    pointers = np.searchsorted(rows[order], np.arange(4001)).astype(index)
    matrix = sp.csr_array((listed.data[order], columns[order], pointers), listed.shape)
    return matrix if layout == "csr" else matrix.T


@pytest.mark.parametrize(
    ("convert", "layout", "dtype", "index", "columns"),
    [
        (on_gpu, "csr", "f4", np.int32, 64),
        (on_gpu, "csr", "f8", np.int32, 1),
        (on_gpu, "csc", "c8", np.int32, 6),
        (as_tensor, "csr", "f4", np.int64, 3),
        (as_tensor, "csr", "f8", np.int32, 200),
        (as_tensor, "coo", "f4", np.int64, 16),
    ],
)
def test_rows_may_be_of_any_length(convert, layout, dtype, index, columns):
    rng = np.random.default_rng(3)
    a = with_hubs(rng, layout, dtype, index)
    x = numbers(rng, (a.shape[1], columns), dtype)
    given = convert(a), convert(x)
    for _ in range(3):
        assert_array_equal(einfold.einsum("ij,jk->ik", *given).tolist(), a @ x)


@pytest.mark.parametrize("semiring", OPERATIONS)
def test_random_equations_give_the_sum_of_their_terms(semiring):
    rng = np.random.default_rng(4)
    for _ in range(12 if semiring == "sum-product" else 3):
        dtype = rng.choice(["f8", "c16", "i8"] if semiring == "sum-product" else ["f8"])
        assert_right(*random_call(rng, dtype), semiring, backend="cuda")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,ik,jk->ij"])
def test_cupys_matrices_give_cupys(equation, layout):
    operands = layer(np.random.default_rng(0), equation, layout)
    given = list(map(on_gpu, operands))
    for _ in range(2):
        got = einfold.einsum(equation, *given)
        assert type(got) is type(given[equation == "ij,jk->ik"])
        host = got.get()
        assert_allclose(host.toarray() if sp.issparse(host) else host, expected(equation, operands))


def test_two_sparse_matrices_are_multiplied():
    a, _ = layer(np.random.default_rng(1), "ij,jk->ik", "csr", share=0.3)
    assert_allclose(
        einfold.einsum("ij,kj->ik", *[on_gpu(a)] * 2).get().toarray(), (a @ a.T).toarray()
    )


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_recurring_call_reads_and_checks_a_changed_matrix(library):
    import torch

    a, x = layer(np.random.default_rng(2), "ij,jk->ik", "csr", sizes={"i": 3, "j": 20_000}, share=1)
    matrix, dense = on_gpu(a), on_gpu(x)
    given = [dense, matrix]
    if library == "torch":
        parts = map(torch.from_dlpack, (matrix.indptr, matrix.indices, matrix.data))
        given = [torch.from_dlpack(dense), torch.sparse_csr_tensor(*parts, a.shape)]
    for scale in (1, 2, 4):
        assert_allclose(einfold.einsum("jk,ij->ik", *given).tolist(), scale * a @ x)
        matrix.data *= 2
    for wrong in 20_000, 2**31 - 1:
        matrix.indices[-1] = wrong
        with pytest.raises(einfold.IndexingError, match=f"index {wrong} of axis 1"):
            einfold.einsum("jk,ij->ik", *given)
    matrix.indices[-1] = a.indices[-1]
    assert_allclose(einfold.einsum("jk,ij->ik", *given).tolist(), 8 * a @ x)


@pytest.mark.parametrize("semiring", ["sum-product", "min-plus"])
@pytest.mark.parametrize("equation", ["ij,ij->ji", "ij,jk->ik", "ij,jk,ik->", "ii->"])
def test_cupys_matrices_are_joined_in_any_semiring(equation, semiring):
    rng = np.random.default_rng(5)
    layouts = ("csr", "coo", "csc")[: equation.count(",") + 1]
    operands = [messy(rng, (40, 40), float, layout, 0.1) for layout in layouts]
    got = einfold.einsum(equation, *map(on_gpu, operands), semiring=semiring).get()
    dense, _ = dense_and_present(got, OPERATIONS[semiring][2])
    assert_allclose(dense, expected(equation, operands, semiring))


@pytest.mark.parametrize("convert", [on_gpu, as_tensor])
def test_a_matrix_without_entries_gives_zeros(convert):
    given = convert(sp.csr_array((5, 7))), convert(np.ones((7, 4)))
    for _ in range(2):
        assert einfold.einsum("ij,jk->ik", *given).tolist() == [[0] * 4] * 5


def test_a_recurring_call_takes_columns_that_start_anywhere():
    a, x = layer(np.random.default_rng(6), "ij,jk->ik", "csr", "f4", {"k": 16})
    matrix, dense = on_gpu(a), on_gpu(x)
    for first in (0, 0, 1, 2, 4):
        got = einfold.einsum("ij,jk->ik", matrix, dense[:, first : first + 8])
        assert_array_equal(got.get(), a @ x[:, first : first + 8])


def test_out_a_contraction_and_a_plan_take_cupys_matrices():
    a, x = layer(np.random.default_rng(7), "ij,jk->ik", "csr")
    matrix, dense, out = on_gpu(a), on_gpu(x), on_gpu(a @ x)
    assert einfold.einsum("ij,jk->ik", matrix, dense, out=out, alpha=2, beta=1) is out
    assert_allclose(out.get(), 3 * a @ x)
    compiled = einfold.compile("ij,jk->ik", dense, constants={0: matrix})
    assert_allclose(compiled(dense).get(), a @ x)
    assert compiled.plan.steps[0]["sparse"]


def test_derivatives_reach_the_values_of_cupys_matrices():
    a, x = layer(np.random.default_rng(8), "ij,jk->ik", "csr")

    def loss(a, x):
        return (einfold.einsum("ij,jk->ik", a, x) ** 2).sum()

    by_a, by_x = einfold.grad(loss, (0, 1))(on_gpu(a), on_gpu(x))
    assert_allclose(by_a.data.get(), (2 * a @ x @ x.T)[a.tocoo().row, a.indices])
    assert_allclose(by_x.get(), 2 * a.T @ (a @ x))


def test_gradients_flow_through_a_sampled_product_of_tensors():
    import torch

    a, u, v = layer(np.random.default_rng(9), "ij,ik,jk->ij", "coo")
    mask = as_tensor(dense_and_present(a)[1])
    leaves = [as_tensor(x).requires_grad_() for x in (a.toarray(), u, v)]
    matrix = torch.sparse_coo_tensor(mask.nonzero().T, leaves[0][mask], a.shape)
    scores = einfold.einsum("ij,ik,jk->ij", matrix, *leaves[1:])
    got = einfold.einsum("ij,jk->ik", scores, leaves[2])
    want = (leaves[0] * mask * (leaves[1] @ leaves[2].T)) @ leaves[2]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), leaves) for x in (got, want))
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_tensors_in_half_precision_are_summed_in_float32(name):
    import torch

    a, x = layer(np.random.default_rng(10), "ij,jk->ik", "csr", "f4", {"j": 3000, "k": 8})
    dtype = getattr(torch, name)
    got = einfold.einsum("ij,jk->ik", as_tensor(a).to(dtype), as_tensor(x).to(dtype))
    assert torch.equal(got, as_tensor(a @ x).to(dtype))


def test_a_call_follows_the_current_stream():
    import torch

    a, x = layer(np.random.default_rng(11), "ij,jk->ik", "csr")
    matrix, dense = as_tensor(a), as_tensor(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in (2, 4, 8):
            torch.cuda._sleep(10**7)
            dense *= 2
            assert_allclose(einfold.einsum("ij,jk->ik", matrix, dense).cpu(), scale * a @ x)
