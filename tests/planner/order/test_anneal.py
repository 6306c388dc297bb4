import itertools
import math
import subprocess
import sys
import threading

import numpy as np
import pytest

import einfold
from einfold.planner.order import anneal, auto
from einfold.planner.order.arena import Arena, Cooling
from einfold.planner.order.goal import Goal, Order
from einfold.planner.order.graph import graph_of
from einfold.planner.order.paths import tree_from_path
from einfold.planner.order.search import choose_order
from tests.oracle import assert_same
from tests.planner.order.networks import (
    exact_order,
    lattice,
    network_of,
    recount_order,
    spell,
    tangle,
)


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    """Searches are counted in moves, so these are repeatable."""
    monkeypatch.setattr(auto, "_ANNEAL_SECONDS", 0.08)
    monkeypatch.setattr(auto, "_MOST_AUTO_SECONDS", 0.08)


def annealed(case, workers=2, **goal):
    return choose_order(network_of(*case), "anneal", Goal(**{"minimize": "flops", **goal}), workers)


@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_reports_the_true_cost_of_the_tree_that_it_returns(seed):
    case, max_size = tangle(40, seed, most=20), [None, 400][seed % 2]
    graph = graph_of(network_of(*case), "flops")
    arena = Arena(graph, Goal(max_size=max_size), 100, np.zeros(1, np.uint8))
    start = arena.enter(Order(tree_from_path([range(40)], 40)))
    entrant = arena.anneal(start, Cooling(2, 15), 1e-3, seed)
    total, _ = recount_order(*case, arena.order(entrant))
    assert entrant.score == (0, pytest.approx(math.log2(total), abs=0.003))
    assert entrant.score < arena.score(start).score

    timed = graph._replace(minimize="time", constants=frozenset(() if max_size else range(20)))
    arena = Arena(timed, Goal(max_size=max_size), 100, np.zeros(1, np.uint8))
    entrant = arena.anneal(start, Cooling(2, 15), 1e-3, seed)
    tree, sliced = arena.order(entrant)
    assert entrant.score[1] == pytest.approx(math.log2(timed.slicing(sliced).total(tree)), abs=0.01)


@pytest.mark.parametrize("minimize", ["time", "flops"])
@pytest.mark.parametrize("seed", range(6))
def test_a_dozen_tensors_get_the_best_order(seed, minimize):
    case, constants = tangle(12, seed, most=9), frozenset(range(seed % 2 * 6))
    graph = graph_of(network_of(*case), minimize, constants)
    order = annealed(case, minimize=minimize, constants=constants)
    assert graph.total(order.tree) <= 1.01 * graph.total(exact_order(graph))


def test_a_lattice_costs_no_more_than_row_by_row_and_is_no_wider():
    case = lattice(12, 12)
    assert recount_order(*case, annealed(case))[0] < 144 * 2**15
    assert recount_order(*case, annealed(case, minimize="size"))[1] <= 2**13


def test_a_model_whose_labels_are_widely_shared_is_eliminated_from_its_smaller_side():
    case = spell(list(itertools.product(range(12), range(12, 32))))
    assert recount_order(*case, annealed(case))[0] < 20 * 2**15


def test_costs_beyond_a_float_are_still_ordered():
    case = lattice(6, 6, size=10**60)
    assert 2**1024 < recount_order(*case, annealed(case))[0] < 36 * 10 ** (60 * 9)


@pytest.mark.parametrize(
    "terms",
    [[[]] * 30, [[0]] * 30, [[n] for n in range(30)], [[n // 2] for n in range(30)]],
    ids=["scalars", "one label", "no shared label", "separate pairs"],
)
@pytest.mark.parametrize("max_size", [None, 1])
def test_degenerate_networks_are_ordered(terms, max_size):
    case = spell(terms)
    assert recount_order(*case, annealed(case, max_size=max_size))[0] <= 2 * 29


def test_order_and_slices_together_beat_slicing_afterwards():
    case = lattice(12, 12)
    network, goal = network_of(*case), Goal("flops", max_size=2**7)
    path = tuple(einfold.plan(case[0], *case[1], optimize="anneal", minimize="flops").path)
    total, largest = recount_order(*case, annealed(case, max_size=2**7))
    assert largest <= 2**7
    assert total < recount_order(*case, choose_order(network, path, goal))[0]


@pytest.mark.parametrize("strategy", ["auto", "anneal"])
def test_the_order_depends_on_the_seed_and_not_on_the_cores(strategy):
    network = network_of(*lattice(8, 8, size=30))
    one, three = (choose_order(network, strategy, Goal(), workers) for workers in (1, 3))
    assert one == three != choose_order(network, strategy, Goal(seed=1))


def test_a_tree_too_large_for_one_arena_is_improved_in_pieces(monkeypatch):
    case = tangle(150, seed=3)
    monkeypatch.setattr(anneal, "_MOST_TENSORS", 10)
    monkeypatch.setattr(anneal, "_PIECE_TENSORS", 30)
    improved, _ = recount_order(*case, annealed(case))
    monkeypatch.setattr(anneal, "_LEAST_PIECE_SHARE", 1)
    assert improved < recount_order(*case, annealed(case))[0]


@pytest.mark.parametrize("time_limit", [None, 1e-6, 0.1])
def test_a_search_gives_the_right_answer_and_reports_its_progress(time_limit):
    equation, shapes = lattice(5, 5)
    rng, seen = np.random.default_rng(0), []
    arrays = [rng.integers(-3, 4, shape) for shape in shapes]
    options = {"time_limit": time_limit, "progress": lambda done, total: seen.append(done / total)}
    got = einfold.einsum(equation, *arrays, optimize="anneal", **options)
    assert_same(got, einfold.einsum(equation, *arrays, optimize="greedy", backend="numpy"))
    assert seen == sorted(seen)
    assert seen[-1] == 1
    assert time_limit or len(set(seen)) > 3


def test_an_error_in_the_callback_ends_the_search_and_its_threads():
    def interrupt(done, total):
        if next(calls) == 3:
            raise KeyboardInterrupt

    (equation, shapes), calls = lattice(20, 20), itertools.count()
    with pytest.raises(KeyboardInterrupt):
        einfold.plan(equation, *shapes, optimize="anneal", time_limit=3600, progress=interrupt)
    assert not [each for each in threading.enumerate() if each.name.startswith("einfold-order")]


def test_auto_loads_numba_only_for_a_long_contraction():
    code = """
import sys, einfold
from tests.planner.order.networks import lattice
for size in (3, 30):
    equation, shapes = lattice(5, 5, size)
    einfold.plan(equation, *shapes)
    print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False", b"True"]
