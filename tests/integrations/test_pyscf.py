import h5py
import numpy as np
import pytest
from pyscf import cc, gto, lib, scf
from pyscf.cc import gccsd

import einfold
from einfold.integrations import pyscf

THEIRS = lib.einsum


@pytest.fixture
def installed():
    einfold.integrations.pyscf.install()
    yield
    einfold.integrations.pyscf.uninstall()


@pytest.mark.parametrize("method", [cc.CCSD, cc.GCCSD])
def test_ccsd_gives_the_same_energy(monkeypatch, method):
    molecule = gto.M(atom="O 0 0 0; H 0 .757 .587; H 0 -.757 .587", basis="sto-3g", verbose=0)
    calls = []
    monkeypatch.setattr(pyscf, "einsum", lambda *a, **k: calls.append(a) or einfold.einsum(*a, **k))
    with lib.with_omp_threads(1):
        field = scf.RHF(molecule).run()
        want = method(field).run().e_corr
        pyscf.install()
        try:
            got = method(field).run().e_corr
        finally:
            pyscf.uninstall()
    assert len(calls) > 100
    assert got == pytest.approx(want, abs=1e-11)


def test_modules_that_were_loaded_first_are_served_and_then_restored():
    pyscf.install()
    pyscf.install()
    assert gccsd.einsum is lib.einsum is not THEIRS
    pyscf.uninstall()
    assert gccsd.einsum is lib.einsum is lib.numpy_helper.einsum is THEIRS


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (2, 0), (1, 1), (0.5, -3)])
def test_alpha_beta_and_out_mean_what_pyscf_means(installed, alpha, beta):
    a, b, c = np.random.default_rng(0).random((3, 30, 30))
    want = alpha * (a @ b).T + beta * c
    for contract in (lib.einsum, lib.contract):
        out = c.copy() if beta else np.full_like(c, np.nan)
        assert contract("ij, jk -> ki", a, b, alpha=alpha, beta=beta, out=out) is out
        np.testing.assert_allclose(out, want)
    np.testing.assert_allclose(lib.einsum("ij,jk", a, b, alpha=1j, optimize=True), 1j * a @ b)


def test_datasets_on_disk_are_operands(installed, tmp_path):
    a = np.arange(12.0).reshape(3, 4)
    with h5py.File(tmp_path / "integrals.h5", "w") as file:
        file["a"] = a
        assert np.array_equal(lib.einsum("ij,kj->ik", file["a"], file["a"]), a @ a.T)


def test_products_are_in_c_order_and_a_diagonal_is_a_view(installed):
    a, b = np.ones((200, 30)), np.ones((30, 3))
    assert lib.einsum("ij,jk->ik", np.asfortranarray(a), b).flags.c_contiguous
    square = np.zeros((3, 3))
    lib.einsum("ii->i", square)[:] += 1
    assert np.array_equal(square, np.eye(3))
