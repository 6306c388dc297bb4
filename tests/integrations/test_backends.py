"""The libraries that find einfold by its name, with nothing installed."""

import cotengra
import numpy as np
import opt_einsum
import pytest
import xarray

import einfold

EQUATION, SHAPES = "ab,bcd,de,ce,af->fa", [(4, 5), (5, 6, 7), (7, 3), (6, 3), (4, 2)]
OPERANDS = [np.random.default_rng(n).random(shape) for n, shape in enumerate(SHAPES)]
WANT = np.einsum(EQUATION, *OPERANDS)


@pytest.fixture(autouse=True)
def einfold_does_the_work(einfold_calls):
    yield
    assert einfold_calls()


def test_opt_einsum_takes_einfold_as_backend_and_as_optimiser():
    got = opt_einsum.contract(EQUATION, *OPERANDS, backend="einfold", optimize=einfold.Optimizer())
    np.testing.assert_allclose(got, WANT)
    out = np.empty_like(WANT)
    expression = opt_einsum.contract_expression(
        EQUATION, *OPERANDS[:2], *SHAPES[2:], constants=[0, 1]
    )
    expression(*OPERANDS[2:], backend="einfold", out=out)
    np.testing.assert_allclose(out, WANT)


def test_cotengra_takes_einfold_as_backend_and_as_optimiser():
    got = cotengra.einsum(EQUATION, *OPERANDS, backend="einfold", optimize=einfold.Optimizer())
    np.testing.assert_allclose(got, WANT)
    assert cotengra.einsum("ab->ab", OPERANDS[0], backend="einfold") is OPERANDS[0]


def test_cotengra_takes_einfolds_functions_as_its_implementation():
    implementation = einfold.einsum, einfold.tensordot
    expression = cotengra.einsum_expression(EQUATION, *SHAPES, implementation=implementation)
    np.testing.assert_allclose(expression(*OPERANDS), WANT)


def test_cotengra_can_slice_and_strip_exponents():
    tree = cotengra.einsum_tree(EQUATION, *SHAPES).remove_ind("f").remove_ind("d")
    np.testing.assert_allclose(tree.contract(OPERANDS, backend="einfold"), WANT)
    mantissa, exponent = tree.contract(OPERANDS, backend="einfold", strip_exponent=True)
    np.testing.assert_allclose(mantissa * 10**exponent, WANT)


def test_xarray_takes_einfold_as_the_backend_of_dot():
    a = xarray.DataArray(OPERANDS[0], dims=["time", "x"], coords={"time": [3, 4, 5, 6]})
    b = xarray.DataArray(OPERANDS[1], dims=["x", "y", "z"])
    xarray.testing.assert_allclose(xarray.dot(a, b, backend="einfold"), xarray.dot(a, b))
    got = xarray.dot(a, b, b, dim=["y", "z"], backend="einfold", optimize=einfold.Optimizer())
    xarray.testing.assert_allclose(got, xarray.dot(a, b, b, dim=["y", "z"]))
