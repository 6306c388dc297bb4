"""`scaled_einsum` with the GPU's own kernel for rescaling, on the emulator."""

import numpy as np
import pytest

import einfold
from benchmarks.scaled import ising
from einfold.planner.cuda import rescale
from tests.api import test_scaled
from tests.api.test_scaled import log_partition_function, value
from tests.oracle import assert_same, random_array


@pytest.mark.parametrize(("dtype", "bits"), [("f8", 900), ("c8", -100)])
def test_arrays_of_one_strip_and_of_several(emulated, general, monkeypatch, dtype, bits):
    monkeypatch.setattr(rescale, "_MOST_IN_ONE_BLOCK", 1000)
    a, b, c = (random_array(np.random.default_rng(n), (n, 30), dtype) for n in (301, 30, 30))
    got = einfold.scaled_einsum("ij,jk,kl->il", *(x * 2.0**bits for x in (a, b, c)))
    assert_same(value(*got, 3 * bits), a @ b @ c)
    assert any("of_strips" in text for text in emulated.driver.launched)


def test_infinities_and_zeros_set_no_scale(emulated, general):
    given = np.array([[np.inf, 2.0**999], [np.nan, 0]])
    mantissa, exponent = einfold.scaled_einsum("ij,ij->ij", given, given)
    np.testing.assert_array_equal(mantissa, [[np.inf, 0.5], [np.nan, 0]])
    assert exponent == 1999
    assert einfold.scaled_einsum("i,i", np.array([0, 1e300]), np.array([1e300, 0])) == (0, 0)


@pytest.mark.parametrize(
    "check",
    [
        test_scaled.test_operands_of_any_size_with_any_slices,
        test_scaled.test_a_product_that_shrinks_although_its_factors_are_near_one,
    ],
)
def test_what_holds_on_a_card(emulated, general, check):
    check("cuda")
    assert emulated.launch_lists


def test_windows_are_rescaled_between_commands(emulated, general):
    image, taps = np.arange(9.0), np.array([1.0, 2, 3])
    got = einfold.scaled_einsum("[x+k],k->x", image * 2.0**800, taps * 2.0**800)
    assert_same(value(*got, 1600), np.correlate(image, taps))


def test_a_repeated_call_is_one_graph_whatever_its_operands_hold(emulated, general):
    for beta in (10, 0.3, 20, 0.4, 10):
        emulated.finish_compiling()
        emulated.driver.graph_launches = 0
        mantissa, exponent = einfold.scaled_einsum(*ising(11, beta, "f4"))
        got = np.log(mantissa) + exponent * np.log(2)
        assert got == pytest.approx(log_partition_function(11, beta), abs=1e-3)
    assert emulated.driver.graph_launches == len(emulated.launch_lists) == 1


def test_a_repeated_call_that_underflows_is_worked_out_step_by_step(emulated, general):
    for small in (1, 1, 2.0**-40, 1):
        pair = np.diag(np.float32([1, small])), np.diag(np.float32([small, 1]))
        got = einfold.scaled_einsum("ab,bc,cd,de,ef,fg,gh,hi->ai", *pair * 4, optimize=False)
        assert_same(value(*got, 4 * int(np.log2(small))), np.eye(2, dtype="f4"))


def test_operands_with_any_strides_and_a_result_that_is_a_diagonal(emulated, general):
    a, b = (random_array(np.random.default_rng(n), (6, 6), "c16") for n in range(2))
    given = a[::-2], b.astype("c8").T, np.broadcast_to(a[0].real, (6, 6)), np.array(2.0**900)
    mantissa, exponent = einfold.scaled_einsum("ij,jk,kl,->ill", *given, conjugate=[0, 1])
    want = np.einsum("il,lm->ilm", (a[::-2] @ b.T).conj() @ given[2], np.eye(6))
    assert_same(value(mantissa, exponent, 900), want)
