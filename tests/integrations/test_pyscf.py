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
def test_ccsd_gives_the_same_energy(einfold_calls, method):
    molecule = gto.M(atom="O 0 0 0; H 0 .757 .587; H 0 -.757 .587", basis="sto-3g", verbose=0)
    with lib.with_omp_threads(1):
        field = scf.RHF(molecule).run()
        want = method(field).run().e_corr
        pyscf.install()
        try:
            got = method(field).run().e_corr
        finally:
            pyscf.uninstall()
    assert einfold_calls() > 20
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


def test_the_hook_gives_what_pyscf_gives(einfold_calls):
    rng = np.random.default_rng(0)
    t, m, small = rng.random((9, 10, 11)), rng.random((11, 60)), np.full((2, 3), 100, np.int8)
    calls = [
        lambda: lib.einsum("ijk->ik", t),
        lambda: lib.einsum("ijk->kji", t),
        lambda: lib.einsum("ijk,kl->ijl", t, m * 1j, dtype=np.complex64),
        lambda: lib.einsum("ijk,kl->ijl", lib.tag_array(t, tag=1), m),
        lambda: lib.einsum("...k,kl->...l", t, m),
        lambda: lib.einsum("ijk,kl,ml->ijm", t, m, m, optimize=True),
        lambda: lib.einsum("ijk,ijk", t, t),
        lambda: lib.einsum("ij,kj->ik", small, small),
        lambda: lib.contract("ijk,kl->ijl", t, m, 2, 1, np.ones((9, 10, 60), np.float32)),
        lambda: lib.contract("ijk,kl->ijl", t, m, 2j, np.float64(0.5), np.ones((9, 10, 60), "D")),
        lambda: lib.contract("ijk,kl->lij", t.astype("f4"), m.astype("f4"), np.float64(-2), 3),
    ]
    wanted = [call() for call in calls]
    pyscf.install()
    try:
        found = [call() for call in calls]
    finally:
        pyscf.uninstall()
    assert einfold_calls() >= 4
    for got, want in zip(found, wanted):
        assert type(got) is type(want)
        assert got.flags.c_contiguous >= want.flags.c_contiguous
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
