"""A constant is what its array held when the traced function used it."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import einfold
from einfold import Program, einsum


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def xp(request):
    return np if request.param == "host" else pytest.importorskip("cupy")


@pytest.mark.parametrize("side", [3, 60])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_scratch_matrix_may_be_refilled_between_its_uses(xp, side, dtype):
    scratch = xp.zeros((side, side), dtype)

    def function(x):
        total = 0
        for value in (1, 2, 2, 3):
            scratch[1, 2] = value
            total = total + einsum("i,ij,j->", x, scratch, x).real
        scratch[1, 2] = 0
        return total

    x = xp.ones(side)
    assert function(x) == 8
    assert einfold.vmap(function)(xp.stack([x, 2 * x])).tolist() == [8, 32]
    assert einfold.grad(function)(x)[:3].tolist() == [0, 8, 8]
    assert Program.trace(function, x)(x) == 8


def test_indices_may_be_refilled_and_the_sign_of_a_zero_counts(xp):
    indices, zeros = xp.zeros(1000, int), xp.zeros(1000)

    def function(x):
        before = einfold.take(x, indices) / zeros
        indices[777] = 1
        zeros[5:6] *= -1  # CuPy would assign -0.0 as 0.0.
        return before, einfold.take(x, indices) / zeros

    x = xp.asarray([1.0, -1.0])
    before, after = Program.trace(function, x)(x)
    assert (before == np.inf).all()
    assert xp.flatnonzero(after < 0).tolist() == [5, 777]


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_array_that_does_not_change_is_copied_once():
    matrix = np.full((400, 400), np.nan)

    def function(x):
        for _ in range(20):
            x = matrix.T @ x
        return x

    Program.trace(function, matrix[0])
    assert peak_bytes(lambda: Program.trace(function, matrix[0])) < 2 * matrix.nbytes


@pytest.mark.parametrize(
    "view_of",
    [
        lambda x: np.broadcast_to(x[::-1], (2000, 2000)),
        lambda x: sliding_window_view(x, 1000)[::-1],
    ],
)
def test_a_view_that_repeats_elements_is_not_spread_out(view_of):
    base, programs = np.arange(2000.0), []
    view = view_of(base)
    x, want = np.ones(view.shape[1]), view.sum(1)
    assert (
        peak_bytes(lambda: programs.append(Program.trace(lambda v: view @ v, x))) < view.nbytes / 4
    )
    base[:] = 0
    assert_array_equal(programs[0](x), want)
