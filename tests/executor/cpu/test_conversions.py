"""Operands of another dtype than the arithmetic's, which the kernels convert as they pack."""

import numpy as np
import pytest

import einfold
from tests.executor.cpu.test_kernels import LENGTHS, RUNNABLE, pretend
from tests.memory import allocations
from tests.oracle import BFLOAT16, LAYOUTS, assert_same, random_array, random_equation

PAIRS = [
    *[(given, "f8") for given in ("?", "i1", "u4", "i8", "f2", BFLOAT16, "f4")],
    *[(given, "c16") for given in ("u1", "f4", "c8")],
    *[("f8", "f4"), ("i8", "i2"), ("u1", "i2"), ("i1", "i2"), ("i1", "f2")],
]


def converted_first(equation, *operands, dtype):
    wide = "f4" if dtype == "f2" else dtype
    return np.asarray(np.einsum(equation, *(x.astype(wide) for x in operands))).astype(dtype)


@pytest.mark.parametrize(("given", "dtype"), PAIRS, ids=str)
def test_any_equation_gives_what_converting_first_would(given, dtype):
    rng = np.random.default_rng(1)
    for number in range(40):
        equation, shapes = random_equation(rng, (1, 3), LENGTHS[number % 2], most_terms=30_000)
        operands = [
            random_array(rng, shape, given if rng.random() < 0.6 else dtype, rng.choice(LAYOUTS))
            for shape in shapes
        ]
        want = converted_first(equation, *operands, dtype=dtype)
        for limit in (None, "1MiB"):
            options = {"dtype": dtype, "casting": "unsafe", "memory_limit": limit}
            assert_same(einfold.einsum(equation, *operands, **options), want, equation)


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
def test_blocks_pieces_and_every_instruction_set_convert_alike(monkeypatch, isa):
    rng = np.random.default_rng(2)
    pretend(monkeypatch, isa, 2**12, 3)
    for number in range(24):
        equation, shapes = random_equation(rng, (2, 3), LENGTHS[number % 3], most_terms=200_000)
        operands = [random_array(rng, s, "i1", rng.choice(LAYOUTS[:6])) for s in shapes]
        dtype = ("f4", "c16")[number % 2]
        got = einfold.compile(equation, *operands, dtype=dtype)(*operands)
        assert_same(got, converted_first(equation, *operands, dtype=dtype), equation)


@pytest.mark.parametrize("given", ["?", "u1", "i1", "u4", "u8", "i8", "f2"])
def test_extreme_values_convert_as_in_numpy(given):
    patterns = np.random.default_rng(3).integers(0, 256, 8 * 501, np.uint8)
    patterns[:16] = [255] * 8 + [0] * 7 + [128]
    values = patterns.view(given)
    with np.errstate(all="ignore"):
        want = (values != 0 if given == "?" else values).astype("f8")
    np.testing.assert_array_equal(einfold.einsum("i,->i", values, np.ones(())), want)


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1GiB"}])
def test_a_large_operand_is_not_copied(options, two_cores):
    counts = np.ones((2000, 4000), np.uint8)
    einfold.einsum("ij->j", counts[:9], dtype="i8", **options)
    with allocations() as traced:
        total = einfold.einsum("ij->j", counts, dtype="i8", **options)
    assert (total == 2000).all()
    assert traced.peak < counts.nbytes / 4


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("kinds", ["iu", "ui"])
def test_integers_of_one_width_wrap_into_the_other_sign(kinds, width):
    given, dtype = (np.dtype(f"{kind}{width}") for kind in kinds)
    a = np.arange(-600, 600).reshape(30, 40).astype(given)
    want = np.einsum("ij,kj->ik", a, a, dtype=dtype, casting="unsafe")
    assert_same(einfold.einsum("ij,kj->ik", a, a, dtype=dtype, casting="unsafe"), want)
