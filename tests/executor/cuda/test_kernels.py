"""The generated kernels, run on a CPU. Each takes a fifth of a second to compile, so few are."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import einfold
from einfold.planner.cuda import gemm, lower, route
from einfold.planner.cuda.cost import H100
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.tiled import Tiled
from tests.executor.test_semirings import SEMIRINGS, random_operand, whole_product_reduced
from tests.oracle import BFLOAT16, LAYOUTS, assert_same, expected, random_array, random_equation


def check(equation, operands, calls=1, **options):
    contraction = einfold.compile(equation, *operands, **options)
    for _ in range(calls):
        assert_same(contraction(*operands), expected(equation, *operands), equation)


def random_product(rng, dtype):
    """Rows, columns and terms, with three more labels in any role, all in any order."""
    roles = dict(zip("abcdef", [*"mnk", *rng.choice(list("bmnk"), 3)]))
    sizes = dict(zip(roles, [*rng.choice([8, 13, 20, 37], 3), *rng.choice([1, 2, 3], 3)]))
    left, right, result = (
        "".join(rng.permutation([label for label in roles if roles[label] in groups]))
        for groups in ("bmk", "bnk", "bmn")
    )
    shapes = ([sizes[label] for label in term] for term in (left, right))
    operands = [random_array(rng, shape, dtype, rng.choice(LAYOUTS[:5])) for shape in shapes]
    return f"{left},{right}->{result}", operands


def kernels(backend):
    return [launch.kernel for program in backend.programs for launch in program.launches]


def choose_at_random(monkeypatch, seed, is_wanted):
    def any_route(task, gpu):
        options = [n for n in route.options(task, gpu, np.inf) if is_wanted(n.kernel)]
        return route.route_of(task, random.Random(seed).choice(options), gpu)

    monkeypatch.setattr(gemm, "_LEAST_TERMS", 0)
    monkeypatch.setattr(route, "_LEAST_TILED_TERMS", 0)
    monkeypatch.setattr(lower, "best_route", any_route)


@pytest.mark.parametrize("family", [Direct, Tiled, Gemm], ids=lambda family: family.__name__)
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", BFLOAT16, "i1", "?"], ids=str)
def test_any_kernel_that_could_be_chosen_gives_numpys_answer(emulated, monkeypatch, family, dtype):
    seed = np.dtype(dtype).num
    if family is Gemm and np.dtype(dtype).kind in "ib":
        family, seed = Tiled, seed + 100

    choose_at_random(monkeypatch, seed, lambda kernel: isinstance(kernel, family))
    rng = np.random.default_rng(seed)
    for order in ("any", "C"):
        check(*random_product(rng, dtype), order=order)
    assert any(isinstance(kernel, family) for kernel in kernels(emulated))


def check_semiring(equation, operands, semiring):
    got = einfold.compile(equation, *operands, semiring=semiring)(*operands)
    tolerance = 8 * np.finfo(got.dtype).eps * (semiring == "log")
    want = whole_product_reduced(equation, operands, semiring)
    np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=equation)


@pytest.mark.parametrize("family", [Direct, Tiled], ids=lambda family: family.__name__)
@pytest.mark.parametrize(
    ("semiring", "dtype"),
    [("max-plus", "f8"), ("min-plus", "f2"), ("max-times", "f4"), ("log", "f4"), ("log", "f8")],
)
def test_any_kernel_sums_in_any_semiring(emulated, monkeypatch, family, semiring, dtype):
    splits = dtype == "f4"
    choose_at_random(monkeypatch, 0, lambda n: isinstance(n, family) and (n.splits > 1) == splits)
    rng, terms = np.random.default_rng(0), 4099 if splits else 61
    operands = [random_operand(rng, (n, terms), semiring, dtype) for n in (11, 9)]
    left, right = (np.array(operand, dtype) for operand in operands)
    left[0], left[1, -1] = SEMIRINGS[semiring][2], np.nan
    if semiring == "log":
        left[2, :2], right[:, :2] = np.inf, 0
    check_semiring("ij,kj->ik", [left, right], semiring)


@pytest.mark.parametrize("semiring", ["min-plus", "log"])
def test_merged_steps_and_the_general_kernel_follow_the_semiring(emulated, general, semiring):
    rng = np.random.default_rng(1)
    for _ in range(8):
        equation, shapes = random_equation(rng, (4, 8), (2, 3, 9, 33), most_terms=30_000)
        check_semiring(equation, [random_operand(rng, s, semiring, "f8") for s in shapes], semiring)
    assert {Merged, Direct} <= set(map(type, kernels(emulated)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("equation", "weights", "is_wanted"),
    [
        ("cyxij,cij->cyx", (5, 3, 4), lambda n: isinstance(n, Direct) and n.tile and n.tile_terms),
        ("cyxij,ocij->oyx", (9, 5, 3, 4), lambda n: isinstance(n, Tiled)),
    ],
    ids=["Direct", "Tiled"],
)
def test_any_kernel_reads_windows_and_writes_between_gaps(
    emulated, monkeypatch, equation, weights, is_wanted, seed
):
    choose_at_random(monkeypatch, seed, is_wanted)
    rng = np.random.default_rng(seed)
    windows = sliding_window_view(random_array(rng, (5, 13, 32), "f4"), (3, 4), (1, 2))
    windows = windows[[np.s_[:], np.s_[:, ::2, ::2], np.s_[..., ::-1, ::-1], np.s_[:, :, 1:]][seed]]
    operands = windows, random_array(rng, weights, "f4")
    want = np.pad(np.einsum(equation, *operands), [(0, 0), (1, 1), (seed, 3)])
    got = np.zeros_like(want)
    einfold.compile(equation, *operands)(*operands, out=got[:, 1:-1, seed:-3])
    assert_same(got, want)


@pytest.mark.parametrize("dtype", ["f8", "c8", "f2", "u2"])
def test_tiny_steps_share_a_launch(emulated, dtype):
    rng = np.random.default_rng(np.dtype(dtype).num)
    for _ in range(15):
        equation, shapes = random_equation(rng, (3, 9), (1, 2, 3), most_terms=60)
        check(equation, [random_array(rng, s, dtype, rng.choice(LAYOUTS[:6])) for s in shapes])
    assert [type(kernel) for kernel in kernels(emulated)] == [Merged] * 15


def test_the_general_kernel_runs_any_network_in_any_order_that_its_graph_allows(emulated, general):
    rng = np.random.default_rng(0)
    for _ in range(25):
        equation, shapes = random_equation(rng, (6, 12), (2, 3, 9, 16, 33), most_terms=30_000)
        check(equation, [random_array(rng, s, "f8", rng.choice(LAYOUTS[:6])) for s in shapes], 3)
    assert sum(program.graphed > 4 for program in emulated.programs) > 3
    assert emulated.driver.graph_launches > 3


def test_out_may_run_backwards(emulated):
    a, out = random_array(np.random.default_rng(0), (40, 40)), np.zeros((40, 80))[::-1, ::-2]
    einfold.compile("ij,jk->ik", a, a)(a, a, out=out)
    assert_same(out, a @ a)


def test_operands_may_start_off_a_vectors_boundary(emulated):
    flat = random_array(np.random.default_rng(0), (1 + 128 * 128,), "f4")
    matrix = flat[1:].reshape(128, 128)
    check("ij,jk->ik", [matrix, matrix])
    check("ij,ij->i", [matrix, matrix])


def test_an_infinity_beside_the_padding_of_a_tile_makes_no_nan(emulated):
    left, right = np.ones((201, 67), "f4"), np.ones((67, 133), "f4")
    left[-1, -1] = right[-1, -1] = np.inf
    check("ij,jk->ik", [left, right])
    assert isinstance(kernels(emulated)[0], Tiled)


def test_a_long_sum_in_float32_keeps_its_digits(emulated):
    emulated._device.gpu = H100._replace(multiprocessors=1)  # Which leaves each thread many terms.
    terms = np.full(4_000_001, 0.1, "f4")
    assert einfold.compile("i->", terms)(terms) == pytest.approx(terms.sum(dtype="f8"), rel=1e-6)


def test_a_sum_of_complex_numbers_multiplies_nothing(emulated):
    terms = np.array([complex(np.inf, 1), 1j])
    assert einfold.einsum("i->", terms) == complex(np.inf, 2)
