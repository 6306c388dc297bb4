import numpy as np
import pytest
from scipy.special import logsumexp

import einfold
from tests.oracle import BFLOAT16, LAYOUTS, lay_out, random_array, random_equation

SEMIRINGS = {
    "max-plus": (np.add, np.max, -np.inf),
    "min-plus": (np.add, np.min, np.inf),
    "max-times": (np.multiply, np.max, 0),
    "log": (np.add, logsumexp, -np.inf),
}
LENGTHS = [(1, 2, 3, 4, 5, 7), (2, 3, 5, 16, 17, 31, 100, 257, 1030)]


def whole_product_reduced(equation, operands, semiring):
    multiply, reduce, _ = SEMIRINGS[semiring]
    terms, output = equation.split("->")
    labels = list(dict.fromkeys(output + terms.replace(",", "")))
    product = np.float64(multiply.identity)
    for term, operand in zip(terms.split(","), operands):
        own = "".join(label for label in labels if label in term)
        aligned = np.einsum(f"{term}->{own}", operand.astype(float))
        product = multiply(product, aligned[(*(np.s_[:] if n in own else None for n in labels),)])
    summed = tuple(range(len(output), len(labels)))
    return reduce(product, axis=summed) if summed else product


def random_operand(rng, shape, semiring, dtype):
    values = random_array(rng, shape) + random_array(rng, shape) / 4
    if semiring == "max-times":
        values = abs(values)
    values = np.where(rng.random(shape) < 0.2, SEMIRINGS[semiring][2], values)
    return lay_out(rng, values.astype(dtype), rng.choice(LAYOUTS))


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_random_equations_agree_with_the_whole_product_reduced(backend, semiring, dtype):
    rng = np.random.default_rng(7)
    for number in range(40):
        equation, shapes = random_equation(rng, (1, 4), LENGTHS[number % 2], most_terms=150_000)
        operands = [random_operand(rng, shape, semiring, dtype) for shape in shapes]
        got = einfold.einsum(equation, *operands, semiring=semiring, backend=backend)
        tolerance = 30 * np.finfo(dtype).eps * (semiring == "log")
        want = whole_product_reduced(equation, operands, semiring)
        assert got.dtype.name == np.dtype(dtype).name
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=f"{equation} {shapes}")


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16, np.dtype("g")], ids=str)
def test_half_and_extended_precision_are_real_floats_too(backend, dtype):
    rng = np.random.default_rng(8)
    a, b = random_array(rng, (40, 50), dtype), random_array(rng, (50, 30), dtype)
    got = einfold.einsum("ij,jk", a, b, semiring="max-plus", backend=backend)
    assert got.dtype == dtype
    assert np.array_equal(got, (a[:, :, None] + b).max(1))


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f8", 1e3), ("f8", 1e300), ("f4", 1e3), ("f4", 1e37)]
)
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,ji->i", "ij,jk->"])
def test_log_is_accurate_where_no_shift_by_row_or_column_would_be(backend, equation, dtype, scale):
    rng = np.random.default_rng(9)
    a = (-scale * rng.random((70, 70))).astype(dtype)
    b = (-scale - a.T + rng.random((70, 70))).astype(dtype)
    got = einfold.einsum(equation, a, b, semiring="log", backend=backend)
    want = whole_product_reduced(equation, [a, b], "log")
    np.testing.assert_allclose(got, want, 0, 4 * np.finfo(dtype).eps * scale)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("length", [3, 90])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_term_that_is_not_finite_reaches_its_outputs_alone(backend, semiring, length, value):
    for place in (0, length - 1):
        a, b = np.ones((length, length)), np.ones((length, length))
        a[1, place] = a[2] = abs(value) if semiring == "max-times" else value
        for equation in ("ij,jk->ik", "ij,ij->i"):
            got = einfold.einsum(equation, a, b, semiring=semiring, backend=backend)
            np.testing.assert_allclose(got, whole_product_reduced(equation, [a, b], semiring))


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_an_empty_sum_and_an_off_diagonal_are_the_zero_of_the_semiring(backend, semiring):
    options, zero = {"semiring": semiring, "backend": backend}, SEMIRINGS[semiring][2]
    assert einfold.einsum("ij,j->i", np.ones((2, 0)), np.ones(0), **options).tolist() == [zero] * 2
    assert einfold.einsum("i->ii", [1.0, 2], **options).tolist() == [[1, zero], [zero, 2]]
    product = einfold.einsum("i,i->ii", [2.0, 2], [2.0, 2], **options)
    assert product.tolist() == [[4, zero], [zero, 4]]


def test_constants_are_folded_in_the_semiring(backend):
    rng = np.random.default_rng(10)
    a, b, c = rng.random((3, 6, 6))
    options = {"semiring": "min-plus", "backend": backend}
    contraction = einfold.compile("ij,jk,kl->il", c, constants={0: a, 1: b}, **options)
    want = whole_product_reduced("ij,jk,kl->il", [a, b, c], "min-plus")
    np.testing.assert_allclose(contraction(c), want)


@pytest.mark.parametrize("dtype", ["i8", "c16", "?"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(einfold.DTypeError, match="'log' takes real floats"):
        einfold.einsum("i->", np.ones(3, dtype), semiring="log")


@pytest.mark.parametrize("hidden", [1.0, np.nan])
def test_max_times_refuses_a_negative_value_on_every_call(hidden):
    good, bad = np.array([1.0, 2.0]), np.array([hidden, -2.0])
    compiled = einfold.compile("i,j->", good, good, semiring="max-times")
    for contract in (compiled, lambda *x: einfold.einsum("i,j->", *x, semiring="max-times")):
        assert contract(good, good) == contract(good, good) == 4
        with pytest.raises(einfold.OptionError, match="negative values, but operand 1"):
            contract(good, bad)
    with pytest.raises(einfold.OptionError, match="negative values, but operand 0"):
        einfold.compile("i,j->", good, constants={0: bad}, semiring="max-times")
