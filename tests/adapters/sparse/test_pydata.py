"""The sparse arrays of pydata, and xarray over them."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import einfold
from tests.adapters.sparse.oracle import DENSE

sparse, xr = map(pytest.importorskip, ("sparse", "xarray"))


def pydata(dense, fill_value=0.0):
    """Made from sorted coordinates, which spares pydata its compiler."""
    where = np.array(np.nonzero(dense))
    return sparse.COO(where, dense[*where], dense.shape, False, True, fill_value=fill_value)


def test_pydatas_arrays_give_pydatas():
    got = einfold.einsum("ij,j->ji", pydata(DENSE), np.arange(6.0))
    assert type(got) is sparse.COO
    assert_array_equal(got.todense(), (DENSE * np.arange(6)).T)
    rows = sp.csr_array(DENSE)
    compressed = sparse.GCXS((rows.data, rows.indices, rows.indptr), (4, 6), compressed_axes=(0,))
    assert_array_equal(einfold.einsum("ij,kj->ik", compressed, DENSE), DENSE @ DENSE.T)


def test_a_fill_value_is_the_semirings_zero():
    best = einfold.einsum("ij->ji", pydata(DENSE, -np.inf), semiring="max-plus")
    assert best.fill_value == -np.inf
    with pytest.raises(einfold.ArgumentError, match=r"fill_value 1\.0"):
        einfold.einsum("ij->i", pydata(DENSE, 1.0))


def test_xarray_regrids_with_sparse_weights():
    weights = xr.DataArray(pydata(DENSE), dims=("new", "old"))
    field = xr.DataArray(np.arange(12.0).reshape(2, 6), dims=("time", "old"))
    got = xr.dot(field, weights, backend="einfold")
    assert_array_equal(got.transpose("time", "new").data, field.data @ DENSE.T)
    lazy = xr.dot(field.chunk(time=1, old=4), weights, backend="einfold")
    assert lazy.chunksizes["time"] == (1, 1)
    xr.testing.assert_equal(lazy.compute(), got)
