"""`alpha`, `beta` and `conjugate`. All numbers are small and whole, so the answers are exact."""

import pickle

import numpy as np
import pytest

import einfold
from einfold.planner.passes import pieces, progress
from tests.loops import by_loops, random_case, spoiled_case
from tests.memory import allocations
from tests.oracle import BFLOAT16, LAYOUTS, assert_same, expected, random_array, random_equation

A, B = np.arange(12.0).reshape(3, 4), np.arange(20.0).reshape(4, 5)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_ELEMENTS", 1)
    einfold.release_memory()
    yield
    einfold.release_memory()


def check(rng, equation, operands, product, dtype, **options):
    """`product` takes the operands, and gives what they contract to."""
    conjugate = [at for at in range(len(operands)) if rng.random() < 0.5]
    choices = [1, 2, -1, 0, *([1j, 2 - 1j] * (np.dtype(dtype).kind == "c"))]
    alpha, beta = (choices[at] for at in rng.integers(len(choices), size=2))
    given = [
        x.conj() if at in conjugate and x.dtype.kind == "c" else x for at, x in enumerate(operands)
    ]
    wide = np.result_type(dtype, "f4") if np.dtype(dtype).kind in "fV" else dtype
    want = alpha * np.asarray(product(*(np.asarray(x, wide) for x in given)))
    options |= {"conjugate": conjugate, "alpha": alpha}
    got = einfold.einsum(equation, *operands, **options)
    assert_same(got, np.asarray(want, dtype), (equation, options))
    out = random_array(rng, want.shape, dtype, rng.choice([*LAYOUTS[:5], "unaligned"]))
    want = np.asarray(want + beta * out.astype(wide), dtype)
    if beta == 0 and out.dtype.kind in "fc":
        out[...] = np.nan
    assert einfold.einsum(equation, *operands, out=out, beta=beta, **options) is out
    assert_same(out, want, (equation, beta, options))


@pytest.mark.parametrize("options", [{}, {"max_size": 3}, {"order": "any", "memory_limit": 2**20}])
def test_random_equations_agree_with_numpy(backend, small_pieces, options):
    rng = np.random.default_rng(0)
    for number in range(50):
        dtype = ["c16", "f8", "c16", "i8", "f2"][number % 5]
        equation, shapes = random_equation(rng, (1, 3), (1, 2, 3, 5), 60 if options else 400)
        own = [dtype, *rng.choice([dtype, "c8", "f8"] if dtype == "c16" else [dtype], 2)]
        operands = [random_array(rng, *form, rng.choice(LAYOUTS)) for form in zip(shapes, own)]
        product = lambda *given: expected(equation, *given)  # noqa: B023, E731
        check(rng, equation, operands, product, dtype, backend=backend, **options)


@pytest.mark.parametrize("options", [{}, {"memory_limit": 2**20, "progress": lambda *_: None}])
def test_random_windows_agree_with_nested_loops(backend, small_pieces, options):
    rng = np.random.default_rng(1)
    for _ in range(30):
        case = random_case(rng, most_terms=150)
        operands = [random_array(rng, s, "c16", rng.choice(LAYOUTS)) for s in case.shapes]
        product = lambda *given: by_loops(case, given)  # noqa: B023, E731
        check(
            rng, case.equation, operands, product, "c16", backend=backend, **case.options, **options
        )


def test_a_term_that_is_left_out_adds_no_nan_to_out(backend, small_pieces):
    rng = np.random.default_rng(2)
    for _ in range(10):
        case, operands, path = spoiled_case(rng, np.inf)
        want = by_loops(case, operands)
        out, options = np.ones_like(want), {"optimize": path, "backend": backend, **case.options}
        einfold.einsum(case.equation, *operands, out=out, alpha=2, beta=3, **options)
        assert_same(out, 2 * want + 3, case.equation)


@pytest.mark.parametrize(
    ("equation", "shapes", "options"),
    [
        ("ij,jk->iki", [(3, 4), (4, 5)], {}),
        ("i->ii", [(4,)], {}),
        ("ij,jk->ik", [(3, 0), (0, 5)], {}),
        ("ij,kl->(ik)(jl)", [(3, 4), (2, 5)], {}),
        ("(ij)->ji", [(12,)], {"sizes": {"i": 3}}),
        ("ij,jk->ik", [(3, 4), (4, 5)], {"max_size": 2}),
    ],
)
def test_diagonals_empty_sums_and_split_axes(backend, equation, shapes, options):
    rng = np.random.default_rng(3)
    for dtype in ["c16", "c8", BFLOAT16] * 3:
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        product = lambda *given: einfold.einsum(equation, *given, **options)  # noqa: E731
        check(rng, equation, operands, product, dtype, backend=backend, **options)


def test_normalised_windows_conjugate_their_divisor_too(backend):
    x, w, out = np.arange(6) * (1 + 2j), np.array([1, 2j, 3]), np.ones(6, complex)
    options = {"sizes": {"x": 6}, "boundary": "normalize", "backend": backend}
    want = np.correlate(x, w, "same") / np.correlate(np.ones(6), w, "same")
    einfold.einsum("[x+k-1],k->x", x, w, out=out, alpha=2, beta=1j, conjugate=[1], **options)
    np.testing.assert_allclose(out, 2 * want + 1j)


def test_out_may_overlap_an_operand_or_take_a_broadcast(backend):
    square, out = A[:, :3].copy(), np.ones((3, 5))
    want = 2 * square @ square - square
    einfold.einsum("ij,jk", square, square, out=square, alpha=2, beta=-1, backend=backend)
    assert_same(square, want)
    einfold.einsum("ij,jk", A[:1], B, out=out, alpha=2, beta=3, backend=backend)
    assert_same(out, np.broadcast_to(2 * A[:1] @ B + 3, (3, 5)))


def test_progress_is_reported_while_accumulating(backend, monkeypatch):
    monkeypatch.setattr(progress, "_LEAST_TERMS", 2000)
    rng, reports = np.random.default_rng(4), []
    for _ in range(3):
        operands = [random_array(rng, s, "c16") for s in [(600, 4), (4, 5), (5, 6)]]
        options = {"backend": backend, "progress": lambda *each: reports.append(each)}
        check(rng, "ij,jk,kl", operands, lambda a, b, c: a @ b @ c, "c16", **options)
    assert any(0 < done < total for done, total in reports)
    assert all(done <= total for done, total in reports)


def test_a_contraction_conjugates_its_constants_and_takes_factors_at_each_call(backend):
    a, b, c = A * (1 + 2j), B * (2 - 1j), B.T * 1j
    made = einfold.compile("ij,jk,kl", a, constants={1: b, 2: c}, conjugate=(0, 2), backend=backend)
    want, out = a.conj() @ b @ c.conj(), np.ones((3, 4), complex)
    for contraction in (made, made, pickle.loads(pickle.dumps(made))):
        assert_same(contraction(a, alpha=2j), 2j * want)
        assert_same(contraction(a), want)
        assert_same(contraction(a, out=out.copy(), alpha=-1, beta=2), 2 - want)
    assert_same(einfold.compile("ij->ji", constants={0: a}, backend=backend)(alpha=2), 2 * a.T)


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "c8", "O", "g"])
def test_factors_are_promoted_as_python_numbers_are(backend, dtype):
    a, b = np.eye(3).astype(dtype), (A < 5).astype(dtype)
    contraction = einfold.compile("ij,jk", a, b, backend=backend)
    for alpha in [2j, 0.5, 1.0, 3, True, np.float64(0.5), np.array(3), 2j, 0.5, 3]:
        want = np.asarray(alpha).item() * b
        assert_same(einfold.einsum("ij,jk", a, b, alpha=alpha, backend=backend), want, alpha)
        assert_same(contraction(a, b, alpha=alpha), want, alpha)


def test_half_precision_is_rounded_after_it_is_scaled(backend):
    a, out = np.full((3, 8), 256, np.float16), np.ones((3, 3), np.float16)
    for options in [{}, {"max_size": 2}]:
        got = einfold.einsum("ij,kj", a, a, alpha=2**-10, backend=backend, **options)
        assert_same(got, np.full((3, 3), 512, np.float16))
    einfold.einsum("ij,kj", a, a, out=out, alpha=2**-10, beta=2, backend=backend)
    assert_same(out, np.full((3, 3), 514, np.float16))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(
    ("equation", "shapes", "options"),
    [
        ("ij,jk->ki", [(700, 4), (4, 700)], {}),
        ("ij,jk->ki", [(700, 4), (4, 700)], {"memory_limit": "1GiB", "progress": lambda *_: None}),
        ("ij,ji->ij", [(700, 700), (700, 700)], {}),
        ("ij->ji", [(700, 700)], {}),
        ("i->ii", [(700,)], {}),
        ("ij,jk->ik", [(700, 0), (0, 700)], {}),
        ("[x+i-1][y+j-1],ij->xy", [(700, 700), (2, 1)], {"sizes": {"x": 700, "y": 700}}),
    ],
)
def test_nothing_as_large_as_the_result_is_allocated(backend, equation, shapes, options):
    operands, out = [np.ones(shape, complex) for shape in shapes], np.ones((700, 700), complex)
    want = 2j * einfold.einsum(equation, *operands, **options) + 3
    options = {**options, "alpha": 2j, "beta": 3, "conjugate": [len(shapes) - 1]}
    einfold.einsum(equation, *operands, out=out.copy(), backend=backend, **options)
    einfold.release_memory()
    with allocations() as traced:
        einfold.einsum(equation, *operands, out=out, backend=backend, **options)
    assert_same(out, want)
    assert traced.peak < out.nbytes / 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beta": 1, "out": None}, einfold.ArgumentError, "needs out="),
        ({"alpha": "2"}, einfold.ArgumentError, "alpha must be an int"),
        ({"beta": np.ones(5)}, einfold.ArgumentError, "beta must be an int"),
        ({"alpha": None}, einfold.ArgumentError, "alpha must be an int"),
        ({"alpha": 10**400}, einfold.OptionError, "cannot hold"),
        ({"alpha": 1j}, einfold.DTypeError, "from complex128 to float64"),
        ({"alpha": 1j, "dtype": float}, einfold.DTypeError, "is a complex, but dtype is float64"),
        ({"alpha": 2, "semiring": "log"}, einfold.OptionError, "need 'sum-product'"),
        ({"conjugate": [0], "semiring": "log"}, einfold.OptionError, "needs 'sum-product'"),
        ({"conjugate": (2,)}, einfold.OptionError, "operands are 0 to 1"),
        ({"conjugate": (-1,)}, einfold.OptionError, "operands are 0 to 1"),
        ({"conjugate": (0, 0)}, einfold.OptionError, "twice"),
        ({"conjugate": 0}, einfold.ArgumentError, "must list"),
        ({"conjugate": [True, False]}, einfold.ArgumentError, "must list"),
    ],
)
def test_bad_input_is_refused_and_out_is_kept(options, error, message):
    out = np.ones((3, 5))
    with pytest.raises(error, match=message):
        einfold.einsum("ij,jk", A, B, **{"out": out, **options})
    assert (out == 1).all()


def test_factors_belong_to_calls_and_must_fit_an_integer_dtype():
    with pytest.raises(einfold.ArgumentError, match="each call"):
        einfold.compile("ij,jk", A, B, alpha=2)
    with pytest.raises(einfold.ArgumentError, match="not 'conjugate'"):
        einfold.compile("ij,jk", A, B)(A, B, conjugate=[0])
    with pytest.raises(einfold.OptionError, match="uint8 cannot hold"):
        einfold.einsum("ij,jk", A.astype("u1"), B.astype("u1"), alpha=-1)


@pytest.mark.parametrize("dtype", [">f8", ">c8", ">f2", ">i4"])
def test_a_compiled_transpose_scales_a_byte_swapped_operand(backend, dtype):
    a = A.astype(dtype)
    transpose, native = einfold.compile("ij->ji", a, backend=backend), a.dtype.newbyteorder("=")
    assert_same(transpose(a, alpha=2), (2 * A.T).astype(native))
    out = np.ones((4, 3), native)
    assert_same(transpose(a, out=out, alpha=2, beta=3), (2 * A.T + 3).astype(native))
    assert np.shares_memory(transpose(a), a)
