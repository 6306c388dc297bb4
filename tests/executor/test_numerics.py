import numpy as np
import pytest

import einfold

TERMS = 30_000_000


@pytest.fixture(scope="module", params=[0, 1], ids=["equal terms", "random terms"])
def terms(request):
    """The terms, and the error that their sums may have."""
    if not request.param:
        return np.full(TERMS, 0.1, np.float32), 5e-6
    return np.random.default_rng(0).random(TERMS, np.float32) + np.float32(0.1), 4e-7


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i->", [(TERMS,)]),
        ("i,i->", [(TERMS,), (TERMS,)]),
        ("ij->j", [(TERMS // 2, 2)]),
        ("ij,j->i", [(2, TERMS // 2), (TERMS // 2,)]),
        ("ki,kj->ij", [(TERMS // 3, 3), (TERMS // 3, 3)]),
    ],
)
def test_a_long_float32_sum_keeps_its_digits(backend, equation, shapes, terms):
    values, tolerance = terms
    operands = [values[: np.prod(shape)].reshape(shape) for shape in shapes]
    exact = np.einsum(equation, *operands, dtype=np.float64)
    got = einfold.einsum(equation, *operands, backend=backend)
    # One running sum would be out by tens of per cent.
    np.testing.assert_allclose(got, exact, rtol=tolerance)


@pytest.mark.parametrize("side", [3, 70])
def test_a_nan_off_the_diagonal_stays_out(backend, side):
    a = np.full((side, side, side), np.nan)
    a[range(side), range(side)] = 1
    got = einfold.einsum("iij,jk->ik", a, np.ones((side, side)), backend=backend)
    assert np.array_equal(got, np.full((side, side), side))


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,kj->ik", "ji,jk->ik", "ij,ik->ik"])
def test_a_nan_reaches_its_outputs_and_no_others(backend, equation):
    a, b = np.ones((37, 37)), np.zeros((37, 37))
    a[36, 36] = np.nan
    np.testing.assert_array_equal(
        einfold.einsum(equation, a, b, backend=backend), np.einsum(equation, a, b)
    )


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize(
    ("equation", "shape"),
    [("i->", (2,)), ("i->", (300_000,)), ("ij->j", (70, 90)), ("ij->i", (70, 90))],
)
def test_an_infinite_part_of_a_complex_sum_leaves_the_other_part_alone(
    backend, equation, shape, dtype
):
    a = np.full(shape, 1j, dtype)
    a.flat[0] = complex(np.inf, 1)
    got, want = einfold.einsum(equation, a, backend=backend), np.einsum(equation, a)
    assert np.array_equal((got.real, got.imag), (want.real, want.imag))


def test_an_empty_sum_is_zero_whatever_the_rest_holds(backend):
    got = einfold.einsum(
        "ij,jk,k->ik", np.ones((2, 0)), np.ones((0, 3)), [np.nan] * 3, backend=backend
    )
    assert np.array_equal(got, np.zeros((2, 3)))


def test_half_precision_intermediates_do_not_overflow(backend):
    big, small = np.full(64, 200, np.float16), np.full(4, 2**-12, np.float16)
    got = einfold.einsum("i,i,j->j", big, big, small, optimize=False, backend=backend)
    assert got.tolist() == [625] * 4
