"""Factors, conjugates and operands of other dtypes, inside the kernels, on the emulator."""

import numpy as np
import pytest

import einfold
from tests.api import test_scaling as on_any_backend
from tests.executor.cuda.test_kernels import TEMPLATES, has_run, random_product
from tests.oracle import assert_same, expected, random_array, random_equation


def check(emulated, equation, operands, out, alpha, beta, conjugate=()):
    contraction = einfold.compile(equation, *operands, conjugate=conjugate)
    given = [x.conj() if at in conjugate else x for at, x in enumerate(operands)]
    product = expected(equation, *given)
    for _ in range(4):  # The later calls take the fast path, and kernels of their own.
        want = np.asarray(alpha * product + (beta * out if beta else 0)).astype(out.dtype)
        old = out.copy()
        assert_same(contraction(*operands, out=out, alpha=alpha, beta=beta), want, equation)
        emulated.finish_compiling()
        out[...], alpha = old, -alpha


@pytest.mark.parametrize("template", [*TEMPLATES, "cuBLAS"])
@pytest.mark.parametrize(("dtype", "splits"), [("c8", 1), ("f2", 3)])
def test_any_kernel_scales_accumulates_and_conjugates(emulated, force, template, dtype, splits):
    force(template, 1, splits)
    rng = np.random.default_rng(splits)
    equation, operands = random_product(rng, dtype)
    out = random_array(rng, expected(equation, *operands).shape, dtype, "F")
    check(emulated, equation, operands, out, 2j if dtype == "c8" else 2, 3, (splits // 2,))
    assert template == "cuBLAS" or has_run(emulated, template)


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_output_of_a_transpose_with_prime_sizes_is_accumulated_twice(emulated, force, template):
    force(template, 2, 1)
    rng = np.random.default_rng(0)
    operands = [random_array(rng, shape, "f4") for shape in ((37, 5, 41), (7, 5))]
    check(emulated, "aed,ce->dca", operands, random_array(rng, (41, 7, 37), "f4"), 1, 1)
    assert has_run(emulated, template)


def test_each_call_of_a_graph_brings_its_own_factors(emulated, general):
    rng = np.random.default_rng(0)
    operands = [random_array(rng, (24, 24)) for _ in range(6)]
    check(emulated, "ab,bc,ac,ab,bd,de->ae", operands, np.full((24, 24), np.nan), 2, 0)
    assert emulated.driver.graph_launches


def test_random_networks_of_mixed_dtypes_are_scaled_and_conjugated(emulated, general):
    rng = np.random.default_rng(0)
    for _ in range(20):
        equation, shapes = random_equation(rng, (1, 5), (1, 2, 3, 5), 400)
        dtypes = ["c16", *rng.choice(["c16", "f8"], 4)]
        operands = [random_array(rng, *form) for form in zip(shapes, dtypes)]
        product = lambda *given: expected(equation, *given)  # noqa: B023, E731
        on_any_backend.check(rng, equation, operands, product, "c16")


@pytest.mark.parametrize(
    ("template", "left", "right"),
    [
        ("general_direct.cu", "i1", "u8"),
        ("general_direct.cu", "?", "c8"),
        ("general_tiled.cu", "i4", "f8"),
        ("direct.cu", "i2", "i8"),
        ("tiled.cu", "u1", "f4"),
        ("tiled.cu", "f2", "c16"),
        ("cuBLAS", "f2", "f4"),
    ],
)
def test_an_operand_is_converted_as_it_is_loaded(emulated, force, template, left, right):
    force(template, 0, 1)
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (600, 12), left), random_array(rng, (12, 9), right)
    contraction = einfold.compile("ij,jk->ik", a, b)
    assert_same(contraction(a, b), a @ b)
    assert template == "cuBLAS" or contraction.plan.peak_bytes < a.nbytes / 2


@pytest.mark.parametrize(("template", "dtype"), [("general_tiled.cu", "f8"), ("tiled.cu", "c16")])
def test_two_halves_are_multiplied_in_double_precision_on_request(emulated, force, template, dtype):
    force(template, 0, 1)
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (40, 70), "f2"), random_array(rng, (70, 9), "f2")
    assert_same(einfold.compile("ij,jk->ik", a, b, dtype=dtype)(a, b), a.astype(dtype) @ b)
    assert has_run(emulated, template)


@pytest.mark.parametrize("dtype", ["f2", "c8"])
def test_an_alpha_of_zero_hides_no_nan_in_a_large_product(emulated, force, dtype):
    force("cuBLAS", 0)
    a, b, out = np.ones((2, 20, 12), dtype), np.ones((2, 12, 9), dtype), np.ones((2, 20, 9), dtype)
    a[1, 3, 5] = np.nan
    want = 0 * (a @ b) + 3 * out
    assert "cuBLAS" in str(einfold.plan("bij,bjk->bik", a, b))
    einfold.einsum("bij,bjk->bik", a, b, out=out, alpha=0, beta=3)
    np.testing.assert_array_equal(out, want)
