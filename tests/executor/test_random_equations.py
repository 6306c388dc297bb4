import numpy as np
import pytest

import einfold
from tests.oracle import (
    BFLOAT16,
    DTYPES,
    LAYOUTS,
    assert_same,
    expected,
    random_array,
    random_equation,
)

LONG_LENGTHS = (2, 3, 5, 8, 16, 17, 31, 64, 100, 257, 1030)


def check(backend, equation, operands, **options):
    got = einfold.einsum(equation, *operands, backend=backend, **options)
    forms = [(operand.shape, operand.strides, operand.dtype) for operand in operands]
    assert_same(got, expected(equation, *operands), f"{equation} {forms} {options}")
    return got


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype("g"), np.dtype("G")], ids=str)
def test_every_dtype_agrees_with_numpy(backend, dtype):
    rng = np.random.default_rng(dtype.num)
    for _ in range(25):
        equation, shapes = random_equation(rng)
        check(backend, equation, [random_array(rng, shape, dtype) for shape in shapes])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_agrees_with_numpy(backend, layout):
    rng = np.random.default_rng(LAYOUTS.index(layout))
    for _ in range(25):
        equation, shapes = random_equation(rng)
        dtype = rng.choice(["f8", "f4", "c16", "i4"])
        check(backend, equation, [random_array(rng, shape, dtype, layout) for shape in shapes])


def test_mixed_dtypes_are_promoted_before_any_step(backend):
    rng = np.random.default_rng(1)
    dtypes = [dtype for dtype in DTYPES if dtype != BFLOAT16]
    for _ in range(100):
        equation, shapes = random_equation(rng, operands=(2, 4))
        operands = [
            random_array(rng, shape, rng.choice(dtypes), rng.choice(LAYOUTS)) for shape in shapes
        ]
        check(backend, equation, operands)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_steps_large_enough_to_be_tiled_agree_with_numpy(backend, dtype):
    rng = np.random.default_rng(100 + dtype.num)
    for _ in range(25):
        equation, shapes = random_equation(rng, (1, 3), LONG_LENGTHS, most_terms=600_000)
        operands = [random_array(rng, shape, dtype, rng.choice(LAYOUTS[:6])) for shape in shapes]
        order = rng.choice(["any", "any", "C", "F"])
        got = check(backend, equation, operands, order=order)
        assert order == "any" or np.asarray(got).flags[order]


def test_objects_are_multiplied_as_python_does():
    rng = np.random.default_rng(2)
    for _ in range(25):
        equation, shapes = random_equation(rng, most_terms=500)
        operands = [
            np.array(random_array(rng, s, "i8").astype(object) * 10**20, object) for s in shapes
        ]
        assert np.array_equal(einfold.einsum(equation, *operands), np.einsum(equation, *operands))
