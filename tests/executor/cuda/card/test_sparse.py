"""CuPy's sparse matrices, and the fast path that they share with PyTorch's."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import einfold
from tests.adapters.sparse.oracle import expected, layer

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant)")]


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
    matrix.indices[-1] = 20_000
    with pytest.raises(einfold.IndexingError, match="index 20000 of axis 1"):
        einfold.einsum("jk,ij->ik", *given)
