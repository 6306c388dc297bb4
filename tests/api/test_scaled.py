import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

import einfold
from benchmarks.scaled import ising
from tests import loops
from tests.executor.slices.test_chunks import CLIQUE, random_operands, with_random_slices
from tests.oracle import BFLOAT16, assert_same, expected, random_array, random_equation


def value(mantissa, exponent, removed=0):
    """With `removed` bits fewer, so that it is in range."""
    assert type(exponent) is int
    largest = np.abs(np.asarray(mantissa, complex)).max(initial=0)
    assert 0.5 <= largest <= 2 or (largest, exponent) == (0, 0)
    return mantissa * mantissa.dtype.type(2.0 ** (exponent - removed if largest else 0))


def log_partition_function(side, beta):
    """By a transfer matrix, a site at a time, with its logarithm taken after each row."""
    bond, total = np.exp(beta * np.array([[1, -1], [-1, 1]])), 0
    row = np.ones((2,) * side)
    for y in range(side):
        for x in range(side if y else 0):
            row = np.moveaxis(np.tensordot(bond, row, (1, x)), 0, x)
        for x in range(side - 1):
            row = row * bond.reshape([2 if at in (x, x + 1) else 1 for at in range(side)])
        total, row = total + math.log(row.sum()), row / row.sum()
    return total


@pytest.mark.parametrize(("dtype", "limit"), [("f8", None), ("f4", None), ("f4", 64)])
def test_a_partition_function_past_the_range(backend, dtype, limit):
    side, beta = (5, 20) if backend == "cuda" else (7, 10)
    mantissa, exponent = einfold.scaled_einsum(
        *ising(side, beta, dtype), backend=backend, max_size=limit
    )
    assert mantissa.dtype == dtype and exponent > 1024
    got = math.log(mantissa) + exponent * math.log(2)
    assert got == pytest.approx(log_partition_function(side, beta), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "limit"), [("f8", None), ("c8", None), ("f4", 256)])
def test_operands_on_a_gpu_may_change_their_size_from_call_to_call(dtype, limit):
    import cupy

    for beta in (10, 0.3, 20, 10):
        network = [cupy.asarray(x) if hasattr(x, "dtype") else x for x in ising(7, beta, dtype)]
        mantissa, exponent = einfold.scaled_einsum(*network, max_size=limit)
        assert isinstance(mantissa, cupy.ndarray) and mantissa.dtype == dtype
        got = math.log(abs(mantissa.item())) + exponent * math.log(2)
        assert got == pytest.approx(log_partition_function(7, beta), abs=1e-3)


def test_operands_of_any_size_with_any_slices(backend):
    rng = np.random.default_rng(0)
    for _ in range(12 if backend == "cuda" else 60):
        equation, shapes = random_equation(rng, most_terms=500)
        dtype = np.dtype(rng.choice(["f4", "f8", "c8", "c16"]))
        operands = random_operands(rng, shapes, [dtype])
        bits = rng.integers(-1, 2, len(shapes)) * (np.finfo(dtype).maxexp - 20)
        huge = [x * dtype.type(2.0 ** int(n)) for x, n in zip(operands, bits)]
        saved = with_random_slices(rng, einfold.plan(equation, *operands))
        got = einfold.scaled_einsum(equation, *huge, optimize=saved, backend=backend)
        assert_same(value(*got, int(bits.sum())), expected(equation, *operands), equation)


@pytest.mark.parametrize("bits", [-1060, -700, 700])
def test_large_operands_are_not_copied_and_still_stay_in_range(backend, bits):
    a, b = (random_array(np.random.default_rng(n), (300, 300)) for n in range(2))
    got = einfold.scaled_einsum("ij,jk,k->i", *np.ldexp([a, b], bits), a[0], backend=backend)
    assert_same(value(*got, 2 * bits), a @ b @ a[0])


def test_a_product_that_shrinks_although_its_factors_are_near_one(backend):
    first, second = np.diag([1, 2.0**-40]), np.diag([2.0**-40, 1])
    matrices = [np.float32(each) for each in [first, second] * 6]
    network = [x for at, each in enumerate(matrices) for x in (each, [at, at + 1])]
    got = einfold.scaled_einsum(*network, [0, 12], optimize=False, backend=backend)
    assert_same(value(*got, -240), np.eye(2, dtype="f4"))


def test_such_a_product_in_long_double():
    bits = np.finfo(np.longdouble).minexp // 3
    ends = np.ldexp(np.longdouble(1), [0, bits])
    pair = np.diag(ends), np.diag(ends[::-1])
    got = einfold.scaled_einsum("ab,bc,cd,de,ef,fg,gh,hi->ai", *pair * 4, optimize=False)
    assert_same(value(*got, 4 * bits), np.eye(2, dtype=np.longdouble))


@pytest.mark.parametrize("output", ["", "i"])
@pytest.mark.parametrize("threads", [0, 2])
def test_slices_of_very_different_sizes_are_added_at_the_largest(output, threads):
    powers = np.array([-900, 300, -np.inf, 899, 900, 5])
    a, equation = np.exp2(powers), f"i,i,i->{output}"
    saved = einfold.plan(equation, a, a, a).to_dict() | {"sliced_labels": ["i"]}
    with ThreadPoolExecutor(2) as pool:
        got = einfold.scaled_einsum(
            equation, a, a, a, optimize=saved, executor=pool if threads else None
        )
    want = np.exp2(3 * powers - 2700)
    assert_same(value(*got, 2700), want if output else want.sum())


def test_windows_split_axes_and_conjugates():
    rng = np.random.default_rng(1)
    for _ in range(15):
        case = loops.random_case(rng, most_terms=100)
        operands = [random_array(rng, shape) for shape in case.shapes]
        saved = with_random_slices(rng, einfold.plan(case.equation, *operands, **case.options))
        huge = [np.ldexp(x, 800) for x in operands]
        got = einfold.scaled_einsum(case.equation, *huge, optimize=saved, **case.options)
        assert_same(value(*got, 800 * len(huge)), loops.by_loops(case, operands), str(case))
    a = random_array(rng, (6, 4), "c16")
    got = einfold.scaled_einsum("(ab)c,(ab)d->(cd)a", a, a, sizes={"a": 2}, conjugate=[0])
    want = np.einsum("abc,abd->cda", a.conj().reshape(2, 3, 4), a.reshape(2, 3, 4))
    assert_same(value(*got), want.reshape(16, 2))


def test_integers_are_counted_past_64_bits_and_half_precision_past_its_range():
    mantissa, exponent = einfold.scaled_einsum(CLIQUE, *[np.full((4, 4), 2**60)] * 6)
    assert mantissa.dtype == float and Fraction(mantissa) * 2**exponent == 4**4 * 2**360
    for dtype in (np.float16, BFLOAT16):
        mantissa, exponent = einfold.scaled_einsum(CLIQUE, *[np.full((4, 4), 1024, dtype)] * 6)
        assert mantissa.dtype == dtype and float(mantissa) * 2**exponent == 4**4 * 2**60


def test_zeros_infinities_and_one_operand():
    assert einfold.scaled_einsum("i,i", [0.0, 1e300], [1e300, 0.0]) == (0, 0)
    assert einfold.scaled_einsum("i,i", np.ones(0), np.ones(0)) == (0, 0)
    given = np.array([[np.inf, 2.0**999], [np.nan, 0]])
    mantissa, exponent = einfold.scaled_einsum("ij,ij->ij", given, given)
    np.testing.assert_array_equal(mantissa, [[np.inf, 0.5], [np.nan, 0]])
    assert exponent == 1999
    plain = np.arange(6.0).reshape(2, 3)
    assert_same(value(*einfold.scaled_einsum("ij->ji", plain)), np.arange(6.0).reshape(2, 3).T)
    assert plain[1, 2] == 5


def test_the_mantissa_is_in_the_operands_library():
    torch = pytest.importorskip("torch")
    tensor = torch.full((4,), 2.0**100)
    mantissa, exponent = einfold.scaled_einsum("i,i->i", tensor, tensor)
    assert torch.equal(mantissa, torch.full((4,), 0.5)) and exponent == 201
    with pytest.raises(einfold.ArgumentError, match="requires a gradient"):
        einfold.scaled_einsum("i,i", tensor.requires_grad_(), tensor)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"semiring": "log"}, "semirings"),
        ({"out": np.ones(())}, "takes no out"),
        ({"dtype": int}, "floating-point"),
        ({"boundary": "normalize"}, "quotient"),
    ],
)
def test_what_cannot_be_scaled_is_refused(options, cause):
    with pytest.raises(einfold.EinfoldError, match=cause):
        einfold.scaled_einsum("i,i", [1], [1], **options)


@pytest.mark.gpu
def test_small_operands_on_a_gpu_may_have_any_strides_and_dtypes():
    import cupy

    for seed in range(3):
        a, b, c = (random_array(np.random.default_rng([seed, n]), (6, 6)) for n in range(3))
        placed = cupy.asarray(a)[::2], cupy.asarray(b, "f4").T, cupy.asarray(c)
        mantissa, exponent = einfold.scaled_einsum("ij,jk,kl,->ill", *placed, 2.0**900)
        want = np.einsum("il,lm->ilm", a[::2] @ b.T @ c, np.eye(6))
        assert_same(value(mantissa.get(), exponent, 900), want)
