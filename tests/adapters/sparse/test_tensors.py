"""PyTorch's sparse tensors, and autograd."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from tests.adapters.sparse.oracle import DENSE, dense_and_present, messy, random_call

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant checks)")
LAYOUTS = {
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 3)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
    "hybrid": lambda x: x.to_sparse(1),
}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@devices
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_a_tensor_is_read(layout, device):
    dense = torch.tensor(DENSE, device=device)
    a = LAYOUTS[layout](dense)
    torch.testing.assert_close(einfold.einsum("ij,kj->ik", a, dense), dense @ dense.T)
    got = einfold.einsum("ij,ij,->ji", a, dense, 2)
    assert got.layout == getattr(
        torch, {"r": "sparse_csr", "c": "sparse_csc"}.get(layout[-1], "sparse_coo")
    )
    torch.testing.assert_close(got.to_dense(), 2 * (dense * dense).T)


@devices
def test_a_batch_of_compressed_matrices_is_read(device):
    dense = torch.tensor(np.stack([DENSE, DENSE[::-1]]), device=device)
    got = einfold.einsum("bij,bkj->bik", dense.to_sparse_csr(), dense)
    torch.testing.assert_close(got, dense @ dense.mT)


@devices
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_tensors_indices_out_of_range_are_refused(requires_grad, device):
    a = torch.sparse_coo_tensor([[0, 0], [1, 2]], [1.0, 1.0], (2, 2), device=device)
    with pytest.raises(einfold.IndexingError, match="index 2 of axis 1"):
        einfold.einsum("ij,j->i", a.requires_grad_(requires_grad), torch.ones(2, device=device))


@devices
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_gradients_reach_a_sparse_tensor_at_its_entries(layout, device):
    dense = torch.tensor(DENSE, device=device, requires_grad=True)
    a = LAYOUTS[layout](dense.detach()).requires_grad_()
    x = torch.rand(6, 5, dtype=torch.float64, device=device, requires_grad=True)
    got = torch.autograd.grad(einfold.einsum("ij,jk->ik", a, x).sin().sum(), (a, x))
    want = torch.autograd.grad((dense @ x).sin().sum(), (dense, x))
    torch.testing.assert_close(got[0].to_dense(), want[0] * (dense != 0))
    torch.testing.assert_close(got[1], want[1])


@devices
@pytest.mark.parametrize("output", ["ij", "ji"])
def test_gradients_flow_through_a_sparse_result_whose_operand_has_duplicates(output, device):
    a = messy(np.random.default_rng(1), (5, 4), layout="csr", share=2)
    parts = (torch.tensor(x, device=device) for x in (a.indptr, a.indices, a.data))
    x = torch.arange(4.0, dtype=torch.float64, device=device, requires_grad=True)
    got = einfold.einsum(f"ij,j->{output}", torch.sparse_csr_tensor(*parts, a.shape), x)
    want = np.einsum(f"ij,j->{output}", a.toarray(), np.arange(4))
    assert_array_equal(got.detach().to_dense().cpu(), want)
    assert_array_equal(torch.autograd.grad(got.values().sum(), x)[0].cpu(), a.sum(0))


@devices
@pytest.mark.parametrize(("layout", "dtype"), [("csr", torch.complex64), ("csc", torch.float32)])
def test_the_gradient_of_a_sparse_result_is_never_dense(layout, dtype, device):
    count = 10**6
    ones = torch.ones(2, dtype=dtype, device=device)
    a = torch.sparse_coo_tensor([[0, 5], [7, 0]], ones, (count, count), device=device)
    a = LAYOUTS[layout](a.coalesce())
    x = torch.ones(count, dtype=dtype, device=device, requires_grad=True)
    scores = einfold.einsum("ij,i->ij", a, x)
    assert scores.layout == a.layout
    einfold.einsum("ij,j->", scores, x).real.backward(retain_graph=True)
    assert x.grad[:8].tolist() == [2, 0, 0, 0, 0, 1, 0, 1]
    other = torch.sparse_coo_tensor([[5, 6], [0, 0]], 3 * ones, a.shape, device=device)
    (gradient,) = torch.autograd.grad(scores, x, LAYOUTS[layout](other.coalesce()))
    assert gradient[:8].tolist() == [0, 0, 0, 0, 0, 3, 0, 0]


@devices
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_second_derivatives_pass_through_a_sparse_result(layout, device):
    dense = torch.tensor(DENSE, device=device)
    x = torch.linspace(1, 2, 6, dtype=dense.dtype, device=device, requires_grad=True)

    def curvature(a):
        total = einfold.einsum("ij,j->i", einfold.einsum("ij,j->ij", a, x), x).square().sum()
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    torch.testing.assert_close(curvature(LAYOUTS[layout](dense)), curvature(dense))


def test_torch_func_takes_second_derivatives_through_a_sparse_result():
    def curvature(a):
        def total(x):
            return einfold.einsum("ij,j->i", einfold.einsum("ij,j->ij", a, x), x).square().sum()

        return torch.func.grad(lambda x: torch.func.grad(total)(x).sum())(dense[1] + 1)

    dense = torch.tensor(DENSE)
    torch.testing.assert_close(curvature(dense.to_sparse()), curvature(dense))


def test_a_sum_of_bools_widens_as_a_dense_tensors_does():
    edges = torch.tensor(DENSE > 0)
    assert torch.equal(einfold.einsum("ij->i", edges.to_sparse()).to_dense(), edges.sum(1))


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_transformed_or_compiled_function_can_use_a_sparse_tensor(layout):
    dense, x = torch.tensor(DENSE), torch.ones(6, dtype=torch.float64)
    a = LAYOUTS[layout](dense)

    def total(x):
        return einfold.einsum("ij,j->i", a, x).sum()

    assert torch.equal(torch.func.grad(total)(x), dense.sum(0))
    assert torch.compile(total, backend="eager")(x.requires_grad_()) == dense.sum()


def test_scipys_weights_go_with_tensors():
    x = torch.ones(6, dtype=torch.float64, requires_grad=True)
    einfold.einsum("ij,j->i", sp.csr_array(DENSE), x).sum().backward()
    assert_array_equal(x.grad, DENSE.sum(0))


@devices
def test_gradients_of_random_equations_are_those_of_the_dense_ones(device):
    rng, backend = np.random.default_rng(0), "numpy" if device == "cpu" else "cuda"
    for _ in range(20 if device == "cpu" else 5):
        equation, operands = random_call(rng, rng.choice(["f8", "c16"]))
        arrays, masks = zip(*map(dense_and_present, operands))
        leaves = [torch.tensor(x.copy(), requires_grad=True) for x in arrays]
        given = [
            torch.sparse_coo_tensor(np.array(mask.nonzero()), leaf[mask], leaf.shape)
            if sp.issparse(operand)
            else leaf
            for operand, leaf, mask in zip(operands, leaves, masks)
        ]
        given = [x.to(device) for x in given]
        got = einfold.einsum(equation, *given, backend=backend).to_dense().cpu()
        masked = [leaf * torch.tensor(mask) for leaf, mask in zip(leaves, masks)]
        want = einfold.einsum(equation, *masked, backend="numpy")
        seed = torch.tensor(rng.random(want.shape)).to(want.dtype)
        assert_allclose(got.detach(), want.detach(), err_msg=equation)
        for pair in zip(*(torch.autograd.grad(x, leaves, seed) for x in (got, want))):
            assert_allclose(*(x.resolve_conj() for x in pair), atol=1e-12, err_msg=equation)
