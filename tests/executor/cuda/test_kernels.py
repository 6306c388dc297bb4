"""The generated kernels, run on a CPU. Each takes a fifth of a second to compile, so few are."""

from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import einfold
from einfold.executor.cuda.source import read_kernel
from einfold.planner.cuda import arguments, route
from einfold.planner.cuda.cost import H100
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.general import General
from einfold.planner.cuda.merging import Merged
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
    return [
        launch.kernel for launch_list in backend.launch_lists for launch in launch_list.launches
    ]


def has_run(backend, template):
    return any(text.endswith(read_kernel(template)) for text in backend.driver.launched)


DTYPES = ["f4", "f8", "c8", "c16", "f2", BFLOAT16, "i1", "?"]
TEMPLATES = ["direct.cu", "tiled.cu", "general_direct.cu", "general_tiled.cu"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_kernel_that_could_be_chosen_gives_numpys_answer(emulated, force, template, dtype):
    force(template, DTYPES.index(dtype))
    rng = np.random.default_rng(np.dtype(dtype).num)
    for order in ("any", "C") * (4 if "general" in template else 1):
        check(*random_product(rng, dtype), order=order)
    assert has_run(emulated, template)


@pytest.mark.parametrize("dtype", DTYPES[:6], ids=str)
def test_any_layout_reaches_cublas(emulated, force, dtype):
    force("cuBLAS", 0)
    rng = np.random.default_rng(np.dtype(dtype).num)
    for order in ("any", "C") * 4:
        check(*random_product(rng, dtype), order=order)
    assert sum(isinstance(kernel, Gemm) for kernel in kernels(emulated)) > 4


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_kernel_transposes_a_result_whose_sizes_are_prime(emulated, force, template):
    force(template, 2, 1)
    rng = np.random.default_rng(0)
    check(
        "aed,ce->dca",
        [random_array(rng, shape, "f4") for shape in ((37, 5, 41), (7, 5))],
        order="C",
    )
    assert has_run(emulated, template)


@pytest.mark.parametrize("seed", range(5))
def test_general_tiles_move_halves_in_vectors_whichever_way_they_lie(emulated, force, seed):
    force("general_tiled.cu", seed)
    rng, sizes = np.random.default_rng(seed), {"b": 2, "i": 40, "j": 24, "k": 72}
    for terms in product(("bik", "bki"), ("bjk", "kbj"), ("bij", "jbi")):
        a, b = (random_array(rng, [sizes[n] for n in term], "f2") for term in terms[:2])
        if rng.random() < 0.2:  # Off a vector's boundary.
            a = np.append(a.flat[0], a)[1:].reshape(a.shape)
        check("{},{}->{}".format(*terms), [a, b])
    assert has_run(emulated, "general_tiled.cu")


def test_a_tile_may_hold_whole_runs_of_a_transposed_result(emulated, force):
    force("tiled.cu", 0, 1, lambda kernel: kernel.tile[0] % 36 == 0)
    rng = np.random.default_rng(0)
    check("aed,ce->dca", [random_array(rng, shape, "f4") for shape in ((36, 5, 36), (8, 5))])
    assert has_run(emulated, "tiled.cu")


@pytest.mark.parametrize("template", TEMPLATES[2:])
def test_general_kernels_with_64_bit_indices_agree(emulated, force, monkeypatch, template):
    monkeypatch.setattr(arguments, "fits_32_bits", lambda largest: False)
    force(template, 0)
    for seed in range(4):
        check(*random_product(np.random.default_rng(seed), "f4"))
    assert has_run(emulated, template)


def test_many_short_sums_give_numpys_answer(emulated, general):
    emulated._device.gpu = H100._replace(multiprocessors=1)  # Which a few thousand outputs fill.
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (67, 3, 71), "f4"), random_array(rng, (71, 2), "f4")
    for _ in range(2):
        check("ijk,kl->lki", [a, b], order="C")
        check("ijk->ki", [a], order="C")
        emulated.finish_compiling()
    assert any("HELD = 4" in text for text in emulated.driver.launched)


@pytest.mark.parametrize("dtype", ["f4", "c16", BFLOAT16], ids=str)
def test_a_large_transposing_copy_gives_numpys_answer(emulated, general, dtype):
    emulated._device.gpu = H100._replace(multiprocessors=1)
    rng = np.random.default_rng(0)
    copies = [("ab->ba", (131, 67)), ("abc->cab", (3, 50, 70)), ("abcd->dbca", (17, 4, 5, 19))]
    for layout, (equation, shape) in product(LAYOUTS[:4], copies):
        a = random_array(rng, shape, dtype, layout)
        want = np.einsum(equation, a)
        out = np.ones(want.shape, dtype)
        for factors, total in (({}, want), ({"alpha": 3, "beta": -1}, 2 * want)):
            einfold.einsum(equation, a, out=out, **factors)
            assert_same(out, total, equation)
        emulated.finish_compiling()
    assert has_run(emulated, "general_transpose.cu")


def check_semiring(equation, operands, semiring):
    got = einfold.compile(equation, *operands, semiring=semiring)(*operands)
    tolerance = 8 * np.finfo(got.dtype).eps * (semiring == "log")
    want = whole_product_reduced(equation, operands, semiring)
    np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=equation)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("semiring", "dtype"),
    [("max-plus", "f8"), ("min-plus", "f2"), ("max-times", "f4"), ("log", "f4"), ("log", "f8")],
)
def test_any_kernel_sums_in_any_semiring(emulated, force, template, semiring, dtype):
    force(template, 4, 3 if dtype == "f4" else 1)
    rng, terms = np.random.default_rng(0), 1099 if dtype == "f4" else 61
    operands = [random_operand(rng, (n, terms), semiring, dtype) for n in (11, 9)]
    left, right = (np.array(operand, dtype) for operand in operands)
    left[0], left[1, -1] = SEMIRINGS[semiring][2], np.nan
    if semiring == "log":
        left[2, :2], right[:, :2] = np.inf, 0
    check_semiring("ij,kj->ik", [left, right], semiring)
    assert has_run(emulated, template)


@pytest.mark.parametrize("semiring", ["min-plus", "log"])
def test_merged_steps_and_the_general_kernel_follow_the_semiring(emulated, general, semiring):
    rng = np.random.default_rng(1)
    for _ in range(8):
        equation, shapes = random_equation(rng, (4, 8), (2, 3, 9, 33), most_terms=30_000)
        check_semiring(equation, [random_operand(rng, s, semiring, "f8") for s in shapes], semiring)
    assert {Merged, General} <= set(map(type, kernels(emulated)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("template", TEMPLATES)
def test_any_kernel_reads_windows_and_writes_between_gaps(emulated, force, template, seed):
    equation, weights = "cyxij,ocij->oyx", (9, 5, 3, 4)
    force(template, seed % 2, 1)
    if template == "direct.cu":
        equation, weights = "cyxij,cij->cyx", (5, 3, 4)
        force(template, seed, 1, lambda kernel: kernel.tile and kernel.tile_terms)
    rng = np.random.default_rng(seed)
    windows = sliding_window_view(random_array(rng, (5, 13, 32), "f4"), (3, 4), (1, 2))
    windows = windows[[np.s_[:], np.s_[:, ::2, ::2], np.s_[..., ::-1, ::-1], np.s_[:, :, 1:]][seed]]
    operands = windows, random_array(rng, weights, "f4")
    want = np.pad(np.einsum(equation, *operands), [(0, 0), (1, 1), (seed, 3)])
    got = np.zeros_like(want)
    for _ in range(3):  # The third call has recurred.
        got[...] = 0
        einfold.einsum(equation, *operands, out=got[:, 1:-1, seed:-3])
        assert_same(got, want)
        emulated.finish_compiling()
    assert has_run(emulated, template)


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
    assert sum(launch_list.graphed > 4 for launch_list in emulated.launch_lists) > 3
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


@pytest.mark.parametrize("template", ["tiled.cu", "general_tiled.cu"])
def test_an_infinity_beside_the_padding_of_a_tile_makes_no_nan(emulated, force, template):
    force(template, 0)
    left, right = np.ones((201, 67), "f4"), np.ones((67, 133), "f4")
    left[-1, -1] = right[-1, -1] = np.inf
    check("ij,jk->ik", [left, right])
    assert has_run(emulated, template)


def test_a_long_sum_in_float32_keeps_its_digits(emulated):
    emulated._device.gpu = H100._replace(multiprocessors=1)  # Which leaves each thread many terms.
    terms = np.full(4_000_001, 0.1, "f4")
    for total in (einfold.einsum("i->", terms), einfold.compile("i->", terms)(terms)):
        assert total == pytest.approx(terms.sum(dtype="f8"), rel=1e-6)


def test_a_sum_of_complex_numbers_multiplies_nothing(emulated):
    terms = np.array([complex(np.inf, 1), 1j])
    assert (
        einfold.einsum("i->", terms) == einfold.compile("i->", terms)(terms) == complex(np.inf, 2)
    )


def test_a_half_precision_input_is_copied_as_it_is_stored(emulated, general, monkeypatch):
    monkeypatch.setattr(route, "_LEAST_REPACKED_BYTES", 0)
    monkeypatch.setattr(route, "_REPACKING_GAIN", np.inf)
    rng = np.random.default_rng(0)
    operands = [random_array(rng, shape, "f2") for shape in ((9, 40, 3), (3, 50), (2, 9, 50))]
    options = {"optimize": [(0, 1), (0, 1)]}
    assert "after copying" in str(einfold.plan("zwu,uv,jzv->zwj", *operands, **options))
    check("zwu,uv,jzv->zwj", operands, **options)


@pytest.mark.parametrize("side", [3, 40])
def test_intermediates_are_rounded_to_half_precision_only_if_that_is_asked_for(
    emulated, general, side
):
    a, b = np.zeros((2, 1100, side), "f2"), np.zeros((side, side), "f2")
    a[..., :2], b[:2, 0], b[0, 1] = 1, (2048, 1), 2048  # Of 2049 and 2048, only the second fits.
    c = np.zeros((side, 2), "f2")
    c[:2] = [[1], [-1]]
    for precision, want in [("auto", 1), ("highest", 1), ("half", 0)]:
        options = {"optimize": [(0, 1), (0, 1)], "precision": precision}
        assert (einfold.einsum("zij,jk,kl", a, b, c, **options) == want).all(), precision
