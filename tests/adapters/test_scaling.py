"""`alpha`, `beta` and `conjugate` on other libraries' arrays."""

import numpy as np
import pytest

import einfold
from tests.oracle import assert_same

A, B = np.arange(12.0).reshape(3, 4) * (1 + 2j), np.arange(20.0).reshape(4, 5) * (2 - 1j)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("library", ["jax.numpy", "dask.array", "torch"])
def test_a_library_keeps_its_kind_of_array(library):
    module = pytest.importorskip(library)
    a, counts = module.asarray(A), module.asarray(np.arange(3))
    contraction = einfold.compile("ij,jk", a, constants={1: B}, conjugate=[0, 1])
    for got, want in [
        (einfold.einsum("ij,jk", a, B, alpha=2j, conjugate=[0]), 2j * A.conj() @ B),
        (contraction(a, alpha=-3), -3 * (A @ B).conj()),
        (einfold.einsum("ij->(ji)", a, alpha=2, conjugate=[0]), 2 * A.T.conj().ravel()),
        (einfold.einsum("i->", counts, alpha=0.5, conjugate=[0]), 1.5),
    ]:
        assert isinstance(got, type(a))
        assert np.array_equal(np.asarray(got), want)
    with pytest.raises(einfold.ArgumentError, match="alpha must be an int"):
        einfold.einsum("ij,jk", a, B, alpha=counts[1])
    with pytest.raises(einfold.OptionError, match="sum-product"):
        einfold.einsum("ij->i", a.real, alpha=2, semiring="max-plus")


def test_traced_values_have_the_derivatives_of_the_plain_expression():
    def scaled(a):
        return einfold.einsum("ij,jk->", a, B, alpha=2 + 1j, conjugate=[0]).real

    def plain(a):
        return ((2 + 1j) * einfold.einsum("ij,jk->", a.conj(), B)).real

    assert_same(einfold.grad(scaled)(A), einfold.grad(plain)(A))
    doubled = einfold.vmap(lambda x: einfold.einsum("i->", x, alpha=0.5))(np.ones((2, 3), "i1"))
    assert_same(doubled, np.full(2, 1.5))


def test_a_stored_out_is_read_if_beta_asks_for_it(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "out.h5", "w") as file:
        out = file.create_dataset("out", data=np.ones((3, 5), complex))
        einfold.einsum("ij,jk", A, B, out=out, alpha=2, beta=3)
        assert_same(out[...], 2 * A @ B + 3)


def test_tensors_get_the_gradients_that_pytorch_gives(torch):
    a, b = (torch.tensor(x, requires_grad=True) for x in (A, B))
    contraction = einfold.compile("ij,jk", a, b, conjugate=[0])
    want = (2 - 1j) * (a.conj() @ b.conj())
    weights = torch.tensor(np.arange(15).reshape(3, 5) * (1 - 3j))
    for got in [
        einfold.einsum("ij,jk", a, b.conj(), alpha=2 - 1j, conjugate=[0]),
        einfold.einsum("ij,jk", a.conj(), b.conj(), alpha=2 - 1j),
        contraction(a, b.conj(), alpha=2 - 1j),
    ]:
        assert torch.equal(got, want)
        found, wanted = (torch.autograd.grad(y, (a, b), weights, True) for y in (got, want))
        assert all(map(torch.equal, found, wanted))
    real = torch.ones(3, requires_grad=True)
    einfold.einsum("i,i", real, real, alpha=2j).imag.backward()
    assert torch.equal(real.grad, torch.full((3,), 4.0))


def test_a_tensor_accumulates_and_two_conjugations_cancel(torch):
    a, b, out = torch.tensor(A), torch.tensor(B), torch.ones(3, 5, dtype=torch.complex128)
    einfold.einsum("ij,jk", a.conj(), b.conj(), out=out, alpha=2, beta=1j, conjugate=[1])
    assert_same(out, 2 * A.conj() @ B + 1j)
    assert_same(einfold.compile("ij,jk", b, constants={0: a})(b.conj()), A @ B.conj())


def test_a_lazily_conjugated_view_is_not_copied(torch):
    x = torch.full((2**16,), 1j)
    einfold.einsum("i,i", x.conj(), x)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert einfold.einsum("i,i", x.conj(), x) == len(x)
    assert max([0, *(event.cpu_memory_usage for event in profile.events())]) < x.nbytes / 2
