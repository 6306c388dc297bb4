"""Answers on a GPU, in every dtype, layout and semiring."""

import math
from functools import partial

import numpy as np
import pytest

import einfold
from einfold.executor.cuda import runner
from tests.executor.cuda.emulator import finish_compiling
from tests.executor.cuda.networks import in_turn, random_gates
from tests.executor.test_semirings import SEMIRINGS, whole_product_reduced
from tests.oracle import BFLOAT16, DTYPES, assert_same, expected, random_array, random_equation

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cupy_operands_give_a_cupy_result(cupy, dtype):
    rng = np.random.default_rng(200 + dtype.num)
    for _ in range(12):
        equation, shapes = random_equation(rng)
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        held = list(map(cupy.asarray, operands))
        for _ in range(2):  # The second call takes the short path.
            result = einfold.einsum(equation, *held)
            assert isinstance(result, cupy.ndarray)
            assert_same(result.get(), expected(equation, *operands), equation)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1, ::-1],
        lambda a: a[::2, 1::3],
        lambda a: a.T,
        lambda a: a[1:, 1:],
        lambda a: a.ravel()[1 : 1 + 256 * 512].reshape(256, 512),
    ],
    ids=["reversed", "stepped", "transposed", "cropped", "off a vector's boundary"],
)
def test_views_on_the_gpu_are_read_in_place(cupy, view):
    whole = random_array(np.random.default_rng(0), (640, 520), "f4")
    a, held = view(whole), view(cupy.asarray(whole))
    for equation in ("ij,kj->ik", "ij,ij->j", "ij,ij->ji", "ij,ik->jk"):
        for _ in range(2):
            assert_same(einfold.einsum(equation, held, held).get(), np.einsum(equation, a, a))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", BFLOAT16], ids=str)
@pytest.mark.parametrize("equation", ["ik,kj->ij", "ki,jk->ji", "bik,bjk->bij", "iak,kja->ij"])
def test_large_products_agree_with_numpy(cupy, dtype, equation):
    rng = np.random.default_rng(0)
    sizes = {"i": 1024, "j": 768, "k": 512, "a": 2, "b": 3}
    terms = equation.split("->")[0].split(",")
    operands = [random_array(rng, [sizes[label] for label in term], dtype) for term in terms]
    wide = [operand.astype(np.result_type(dtype, "f4")) for operand in operands]
    want = np.einsum(equation, *wide, optimize=True).astype(dtype)
    for order in ("any", "C"):
        got = einfold.einsum(equation, *map(cupy.asarray, operands), order=order)
        assert_same(got.get(), want)


@pytest.mark.parametrize("columns", [1024, 24])
def test_tf32_is_used_only_when_asked_for(cupy, columns):
    a = cupy.asarray(np.random.default_rng(0).standard_normal((1024, 1024)), "f4")
    b = a[:, :columns]
    want = a.get().astype("f8") @ b.get().astype("f8")

    def error(**options):
        got = einfold.compile("ij,jk->ik", a, b, **options)(a, b).get()
        return np.linalg.norm(got - want) / np.linalg.norm(want)

    assert error() < 2e-6 < error(precision="tf32") < 2e-3


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i->", [(50_000_000,)]),
        ("i,i->", [(30_000_001,)] * 2),
        ("ij->j", [(20_000_000, 3)]),
        ("ik,jk->ij", [(8, 20_000_000)] * 2),
        ("ki,kj->ij", [(10_000_000, 32)] * 2),
    ],
)
def test_long_sums_in_float32_keep_their_digits(cupy, equation, shapes):
    rng = cupy.random.default_rng(0)
    operands = [rng.random(shape, dtype="f4") for shape in shapes]
    want = einfold.einsum(equation, *operands, dtype="f8").get()
    assert np.allclose(
        want, operands[0].size / want.size ** (1 / len(shapes)) / 2 ** len(shapes), rtol=0.01
    )
    for call in (partial(einfold.einsum, equation), einfold.compile(equation, *operands)):
        np.testing.assert_allclose(call(*operands).get(), want, rtol=5e-7)
        finish_compiling()


def test_a_tensor_may_have_more_than_2_to_the_31_elements(cupy):
    rows, columns = 70_000, 32_000
    a = cupy.ones((rows, columns), "f4")
    a[-1, -1] = 5
    ones = cupy.ones((columns, 16), "f4")
    sums = np.full(rows, columns, "f4")
    sums[-1] += 4
    assert_same(einfold.einsum("ij->i", a).get(), sums)
    assert_same(einfold.einsum("ij,jk->ki", a, ones).get(), np.tile(sums, (16, 1)))
    assert math.isclose(einfold.einsum("ij,ij->", a, a).item(), rows * columns, rel_tol=1e-6)
    del a
    i, j = cupy.arange(rows, dtype="i1"), cupy.arange(columns, dtype="i1")
    outer = einfold.einsum("i,j->ij", i, j)
    assert_same(outer[-3:].get(), np.outer(i[-3:].get(), j.get()))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", "i1"])
def test_products_in_any_layout_agree_on_general_and_specialised_kernels(cupy, dtype):
    einfold.einsum("i,i", *cupy.ones((2, 2), dtype))
    finish_compiling()
    rng = np.random.default_rng(np.dtype(dtype).num)
    for trial in range(40):
        roles = dict(zip("abcdef", [*"mnk", *rng.choice(list("bmnk"), 3)]))
        sizes = [*rng.choice([5, 24, 67, 200], 3), *rng.choice([1, 2, 7], 3)]
        terms = [
            "".join(rng.permutation([label for label in roles if roles[label] in groups]))
            for groups in ("bmk", "bnk", "bmn")
        ]
        shapes = ([sizes["abcdef".index(label)] for label in term] for term in terms[:2])
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        equation, held = "{},{}->{}".format(*terms), list(map(cupy.asarray, operands))
        wide = [operand.astype(np.result_type(dtype, "f8")) for operand in operands]
        want = np.einsum(equation, *wide, optimize=True)
        want = (want.astype("i8") if dtype == "i1" else want).astype(dtype)
        assert_same(einfold.einsum(equation, *held, order="C").get(), want, equation)
        if trial < 5:
            assert_same(einfold.compile(equation, *held, order="C")(*held).get(), want, equation)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_large_products_and_long_sums_follow_the_semiring(cupy, semiring, dtype):
    rng = np.random.default_rng(0)
    for rows, columns, terms in ((200, 150, 131), (17, 12, 20_011), (2, 1, 1_000_003)):
        a, b = (abs(9 * rng.standard_normal((n, terms))).astype(dtype) for n in (rows, columns))
        a[1, terms // 2] = np.nan
        got = einfold.einsum("ij,kj->ik", cupy.asarray(a), cupy.asarray(b), semiring=semiring)
        want = whole_product_reduced("ij,kj->ik", [a, b], semiring)
        np.testing.assert_allclose(got.get(), want, 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "alpha"), [("c8", 2j), ("f2", 2), (BFLOAT16, 2), ("i4", -1)])
@pytest.mark.parametrize("options", [{}, {"max_size": 2**12}, {"order": "any"}])
def test_arrays_on_the_gpu_are_scaled_accumulated_and_conjugated(cupy, dtype, alpha, options):
    rng = np.random.default_rng(0)
    a, b, old = (random_array(rng, (400, 400), dtype) for _ in range(3))
    wide = "c8" if dtype == "c8" else "f4"
    want = alpha * a.astype(wide).conj() * b.astype(wide).T
    call, out = ("ij,ji->ij", cupy.asarray(a), cupy.asarray(b)), cupy.asarray(old)
    options = {**options, "alpha": alpha, "conjugate": [0]}
    assert_same(einfold.einsum(*call, **options).get(), want.astype(dtype))
    assert einfold.einsum(*call, out=out, beta=3, **options) is out
    assert_same(out.get(), (want + 3 * old.astype(wide)).astype(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", "i4"])
def test_chains_of_gates_on_a_large_tensor_agree_with_numpy(cupy, dtype):
    rng = np.random.default_rng(np.dtype(dtype).num)
    for steps in (2, 3, 4):
        equation, shapes = random_gates(rng, steps, (50_021, 2**16))
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        wide = [operand.astype("c16" if "c" in dtype else "f8") for operand in operands]
        want = np.einsum(equation, *wide, optimize=["einsum_path", *in_turn(steps)]).astype(dtype)
        held = list(map(cupy.asarray, operands))
        contraction = einfold.compile(equation, *held, optimize=in_turn(steps))
        for _ in range(3):
            assert_same(contraction(*held).get(), want, equation)


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16], ids=str)
@pytest.mark.parametrize("equation", ["bik,bkj->bij", "bki,bjk->bji", "ibk,jbk->bij"])
def test_thin_products_in_half_precision_agree_with_numpy(cupy, dtype, equation):
    rng = np.random.default_rng(0)
    for sizes in ((40, 256, 24, 40), (3, 1001, 37, 19)):
        terms = equation.split("->")[0].split(",")
        operands = [random_array(rng, [sizes["bijk".index(n)] for n in t], dtype) for t in terms]
        held = list(map(cupy.asarray, operands))
        want = expected(equation, *operands)
        for call in (partial(einfold.einsum, equation), einfold.compile(equation, *held)) * 2:
            assert_same(call(*held).get(), want)
            finish_compiling()


@pytest.mark.parametrize("columns", [20, 1024])
@pytest.mark.parametrize(
    ("left", "right"), [("i1", "f4"), ("f2", "f8"), ("f4", "c8"), ("c8", "c8")]
)
def test_large_products_convert_conjugate_and_accumulate(cupy, left, right, columns):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (2000, 512), left), random_array(rng, (512, columns), right)
    held, product = (cupy.asarray(a), cupy.asarray(b)), a.astype(right) @ b.conj()
    out = cupy.full(product.shape, np.nan, right)
    for times in range(1, 40):  # It gets a fast path, and then kernels of its own.
        einfold.einsum("ij,jk", *held, out=out, alpha=2, beta=int(times > 1), conjugate=[1])
        finish_compiling()
    assert_same(out.get(), 2 * times * product)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("equation", ["abc->cba", "abc->acb", "abc->bca"])
def test_large_transposes_agree_with_numpy(cupy, monkeypatch, dtype, equation):
    monkeypatch.setattr(runner, "_RECURRING_MICROSECONDS", 0)
    for shape in ((256, 192, 160), (211, 203, 157)):
        a = random_array(np.random.default_rng(0), shape, dtype)
        for _ in range(3):
            got = einfold.einsum(equation, cupy.asarray(a), order="C", alpha=2)
            assert_same(got.get(), 2 * np.einsum(equation, a))
            finish_compiling()
