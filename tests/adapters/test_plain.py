"""Operands that become NumPy arrays, and those that are refused because they mean more."""

import h5py
import numpy as np
import pandas
import pytest
import scipy.sparse
import xarray
from numpy.testing import assert_array_equal

import einfold

A = np.arange(9.0).reshape(3, 3)
ENTRY_POINTS = {
    "einsum": lambda x: einfold.einsum("...,...->...", x, x),
    "contraction": lambda x: einfold.compile("ij,jk", A, A)(A, x),
    "constant": lambda x: einfold.compile("ij,jk", A, constants={0: x})(A),
    "tensordot": lambda x: einfold.tensordot(A, x, 1),
    "take": lambda x: einfold.take(x, [1, 0]),
    "values": lambda x: einfold.put_along_axis(A, np.zeros((3, 3), int), x, 0),
    "stack": lambda x: einfold.stack([A, x]),
    "vmap": lambda x: einfold.vmap(lambda row: row.sum())(x),
    "grad": lambda x: einfold.grad(lambda y: (y * y).sum())(x),
    "captured": lambda x: einfold.grad(lambda y: (y * x).sum())(A),
    "program": lambda x: einfold.Program.trace(lambda y: y * 2, A)(x),
}
every_entry_point = pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


class OnDisk:
    """It has a shape, a dtype and slicing, and counts its reads."""

    shape, dtype, reads = A.shape, A.dtype, 0

    def __getitem__(self, key):
        self.reads += 1
        return A[key]


@every_entry_point
def test_a_masked_element_is_refused(call):
    masked = np.ma.masked_equal(A, 4)
    with pytest.raises(einfold.DTypeError, match=r"\.filled\(0\)"):
        call(masked)


def test_a_masked_element_is_refused_in_a_list_and_in_out():
    masked = np.ma.masked_equal(A, 4)
    for call in (
        lambda: einfold.einsum("ij->", list(masked)),
        lambda: einfold.einsum("i->", [1, np.ma.masked]),
        lambda: einfold.einsum("ij,jk", A, A, out=masked),
        lambda: einfold.stack(A, out=masked),
    ):
        with pytest.raises(einfold.DTypeError, match="masked"):
            call()
    assert_array_equal(masked.data, A)


@pytest.mark.parametrize("name", ["take", "values", "stack", "vmap", "captured", "program"])
@pytest.mark.parametrize("sparse", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_operand_is_refused_outside_einsums(name, sparse):
    with pytest.raises(einfold.ArgumentError, match="sparse"):
        ENTRY_POINTS[name](sparse(A))


@every_entry_point
def test_what_is_only_its_elements_gives_a_numpy_array(call):
    want = call(A)
    for given in (
        np.ma.array(A),
        A.tolist(),
        A.data,
        pandas.DataFrame(A),
        xarray.DataArray(A),
        OnDisk(),
    ):
        got = call(given)
        assert type(got) is np.ndarray
        assert_array_equal(got, want)


def test_planning_reads_no_data():
    stored = OnDisk()
    assert einfold.plan("ij,jk", stored, stored).multiply_adds == 27
    contraction = einfold.compile("ij,jk", stored, A)
    einfold.Program.trace(lambda x: x * 2, stored)
    assert stored.reads == 0
    assert_array_equal(contraction(stored, A), A @ A)


def test_a_dataset_is_an_operand_or_out(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["a"], file["out"] = A, np.zeros((3, 3))
        a, out = file["a"], file["out"]
        assert einfold.einsum("ij,kj", a, a, out=out) is out
        assert_array_equal(out, A @ A.T)
        assert einfold.take(a, [2, 1, 0], 0, out=out) is out
        assert_array_equal(out, A[::-1])
        with pytest.raises(einfold.ShapeError, match="out has shape"):
            einfold.einsum("ij->i", a, out=out)
        assert_array_equal(out, A[::-1])
