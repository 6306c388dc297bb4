import functools

import numpy as np
import opt_einsum
import opt_einsum.testing
import pytest

import einfold
from einfold.native.deferred import Deferred
from tests.oracle import assert_same, expected, random_array, random_equation
from tests.planner.order.networks import every_path, lattice, recount

CHAIN = "ab,bc,cd,de->ae", (9, 2), (2, 9), (9, 3), (3, 8)


def network(count, seed, most=6):
    equation, shapes = opt_einsum.testing.rand_equation(count, 3, n_out=2, d_max=most, seed=seed)
    return equation, [tuple(map(int, shape)) for shape in shapes]


@pytest.mark.parametrize("seed", range(6))
def test_small_networks_get_the_best_of_all_orders(seed):
    equation, shapes = network(6, seed)
    flops, sizes = zip(*(recount(equation, shapes, path) for path in every_path(6)))
    assert einfold.plan(equation, *shapes, minimize="flops").multiply_adds == min(flops)
    by_size = einfold.plan(equation, *shapes, minimize="size")
    assert recount(equation, shapes, by_size.path)[1] == min(sizes)


@pytest.mark.parametrize("seed", range(3))
def test_large_networks_get_an_order_no_worse_than_greedy(seed):
    equation, shapes = network(40, seed)
    plan = einfold.plan(equation, *shapes, minimize="flops")
    greedy, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="greedy")
    assert plan.multiply_adds == recount(equation, shapes, plan.path)[0]
    assert plan.multiply_adds <= recount(equation, shapes, greedy)[0]


def test_a_lattice_is_swept_by_a_short_search():
    equation, shapes = lattice(14, 14)
    assert einfold.plan(equation, *shapes, minimize="flops").multiply_adds < 196 * 2**16


@pytest.mark.parametrize("optimize", ["auto", "anneal", "greedy", "dp"])
def test_a_network_with_an_empty_label_still_gets_a_sensible_order(optimize):
    equation, shapes = lattice(4, 4)
    arguments = equation.replace("->", ",Ω->"), *shapes, (0,)
    path = einfold.plan(*arguments, optimize=optimize).path
    assert recount(arguments[0], [*shapes, (2,)], path)[1] <= 2**6


def test_time_prefers_scaling_the_small_operand():
    plan = einfold.plan("bgk,bkd,bk->bgd", (64, 8, 4096), (64, 4096, 128), (64, 4096))
    assert plan.path[0] == (0, 2)


def test_thousands_of_operands_that_share_a_label_are_planned():
    count = 2000
    arguments = [x for n in range(count) for x in ((3, 2, 2), ["batch", n, n + 1])]
    plan = einfold.plan(*arguments, ["batch", 0, count], backend="numpy")
    assert plan.multiply_adds == (count - 1) * 3 * 8


def test_costs_beyond_any_machine_are_exact():
    plan = einfold.plan("ab,cd,ac,bd->", *[(10**200, 10**200)] * 4, optimize=False)
    assert plan.multiply_adds == 2 * 10**800 + 10**400
    assert "2.00e800 multiply-adds" in str(plan)


@pytest.mark.parametrize(
    "optimize",
    [
        True,
        False,
        "anneal",
        "greedy",
        "optimal",
        "dp",
        "branch-2",
        "auto-hq",
        opt_einsum.DynamicProgramming(),
    ],
)
def test_every_strategy_gives_the_same_answer(optimize):
    rng = np.random.default_rng(3)
    for _ in range(15):
        equation, shapes = random_equation(rng, operands=(1, 6))
        operands = [random_array(rng, shape) for shape in shapes]
        got = einfold.einsum(equation, *operands, optimize=optimize)
        assert_same(got, expected(equation, *operands), equation)


@pytest.mark.parametrize(
    ("optimize", "path"),
    [
        (False, [(0, 1), (0, 2), (0, 1)]),
        ([(2, 3), (1, 0), (0, 1)], [(2, 3), (0, 1), (0, 1)]),
        (["einsum_path", (1, 2), (0, 1, 2)], [(1, 2), (0, 1), (0, 1)]),
        ([[0], [2, 3], [0, 1], [0, 1]], [(0, 3), (0, 1), (0, 1)]),
    ],
)
def test_a_given_path_is_followed(optimize, path):
    assert einfold.plan(*CHAIN, optimize=optimize).path == path


@pytest.mark.parametrize(
    ("optimize", "error", "message"),
    [
        ([(0, 1), (0, 3)], einfold.PathError, "entry 1 of the path is"),
        ([(1, 1)], einfold.PathError, "distinct positions"),
        ([(-1, 0)], einfold.PathError, "distinct positions"),
        ([(0, 1)], einfold.PathError, "leaves 3 tensors"),
        ([0, 1], einfold.PathError, "list of tuples"),
        ("fastest", einfold.OptionError, "'fastest' is neither"),
        (1.5, einfold.ArgumentError, "not float"),
    ],
)
def test_a_bad_order_is_refused(optimize, error, message):
    with pytest.raises(error, match=message):
        einfold.plan(*CHAIN, optimize=optimize)


@pytest.mark.parametrize("optimize", ["auto", "anneal"])
def test_a_time_limit_does_not_wait_for_a_new_machine_to_build_the_search(monkeypatch, optimize):
    waits = []
    monkeypatch.setattr(Deferred, "wait_at_most", lambda _, seconds: waits.append(seconds))
    matrices = np.random.default_rng(0).integers(-2, 3, (300, 2, 2))
    network = [x for at, matrix in enumerate(matrices) for x in (matrix, [at, at + 1])]
    got = einfold.einsum(*network, [0, 300], optimize=optimize, time_limit=0.2)
    assert waits and max(waits) < 0.2
    assert np.array_equal(got, functools.reduce(np.matmul, matrices))
