"""`scaled_einsum` with the GPU's own kernel for rescaling, on the emulator."""

import numpy as np
import pytest

import einfold
from einfold.executor.cuda import scaler
from tests.api.test_scaled import value
from tests.oracle import assert_same, random_array


@pytest.mark.parametrize(("dtype", "bits"), [("f8", 900), ("c8", -100)])
def test_arrays_of_one_strip_and_of_several(emulated, general, monkeypatch, dtype, bits):
    monkeypatch.setattr(scaler, "_STRIP", 256)
    a, b, c = (random_array(np.random.default_rng(n), (n, 30), dtype) for n in (41, 30, 30))
    got = einfold.scaled_einsum("ij,jk,kl->il", *(x * 2.0**bits for x in (a, b, c)))
    assert_same(value(*got, 3 * bits), a @ b @ c)
    assert any("of_strips" in text for text in emulated.driver.launched)


def test_infinities_and_zeros_set_no_scale(emulated, general):
    given = np.array([[np.inf, 2.0**999], [np.nan, 0]])
    mantissa, exponent = einfold.scaled_einsum("ij,ij->ij", given, given)
    np.testing.assert_array_equal(mantissa, [[np.inf, 0.5], [np.nan, 0]])
    assert exponent == 1999
    assert einfold.scaled_einsum("i,i", np.array([0, 1e300]), np.array([1e300, 0])) == (0, 0)
