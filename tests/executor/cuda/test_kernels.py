"""The generated kernels, run on a CPU. Each takes a fifth of a second to compile, so few are."""

import random
import shutil

import numpy as np
import pytest

import einfold
from einfold.api import blueprint
from einfold.planner.cuda import gemm, lower, route
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.tiled import Tiled
from tests.executor.cuda.emulator import EmulatedBackend
from tests.oracle import BFLOAT16, LAYOUTS, assert_same, expected, random_array, random_equation

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture
def emulated(monkeypatch):
    backend = EmulatedBackend(monkeypatch)
    monkeypatch.setattr(blueprint, "choose_backend", lambda *arguments: backend)
    return backend


def check(equation, operands, **options):
    got = einfold.compile(equation, *operands, **options)(*operands)
    assert_same(got, expected(equation, *operands), equation)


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


@pytest.mark.parametrize("family", [Direct, Tiled, Gemm], ids=lambda family: family.__name__)
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", BFLOAT16, "i1", "?"], ids=str)
def test_any_kernel_that_could_be_chosen_gives_numpys_answer(emulated, monkeypatch, family, dtype):
    seed = np.dtype(dtype).num
    if family is Gemm and np.dtype(dtype).kind in "ib":
        family, seed = Tiled, seed + 100

    def any_route(task, gpu):
        options = [n for n in route.options(task, gpu, np.inf) if isinstance(n.kernel, family)]
        return route.route_of(task, random.Random(seed).choice(options), gpu)

    monkeypatch.setattr(gemm, "_LEAST_TERMS", 0)
    monkeypatch.setattr(route, "_LEAST_TILED_TERMS", 0)
    monkeypatch.setattr(lower, "best_route", any_route)
    rng = np.random.default_rng(seed)
    for order in "KC":
        check(*random_product(rng, dtype), order=order)
    assert any(isinstance(kernel, family) for kernel in kernels(emulated))


@pytest.mark.parametrize("dtype", ["f8", "c8", "f2", "u2"])
def test_tiny_steps_share_a_launch(emulated, dtype):
    rng = np.random.default_rng(np.dtype(dtype).num)
    for _ in range(15):
        equation, shapes = random_equation(rng, (3, 9), (1, 2, 3), most_terms=60)
        check(equation, [random_array(rng, s, dtype, rng.choice(LAYOUTS[:6])) for s in shapes])
    assert [type(kernel) for kernel in kernels(emulated)] == [Merged] * 15


def test_the_general_kernel_runs_any_network_in_any_order_that_its_graph_allows(emulated):
    emulated.general = True
    rng = np.random.default_rng(0)
    for _ in range(25):
        equation, shapes = random_equation(rng, (6, 12), (2, 3, 9, 16, 33), most_terms=30_000)
        check(equation, [random_array(rng, s, "f8", rng.choice(LAYOUTS[:6])) for s in shapes])
    assert sum(program.graphed > 4 for program in emulated.programs) > 3


@pytest.mark.parametrize("general", [False, True])
def test_out_may_run_backwards(emulated, general):
    emulated.general = general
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
    emulated.gpu = emulated.gpu._replace(multiprocessors=1)  # Which leaves each thread many terms.
    terms = np.full(4_000_001, 0.1, "f4")
    assert einfold.compile("i->", terms)(terms) == pytest.approx(terms.sum(dtype="f8"), rel=1e-6)
