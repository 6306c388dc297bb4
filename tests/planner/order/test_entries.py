"""The searches that are written in the compiled subset."""

import math
import os
import subprocess
import sys
from random import Random

import opt_einsum
import pytest

from einfold.planner.order import entries
from einfold.planner.order.baseline import baseline_tree
from einfold.planner.order.foreign import ask_opt_einsum
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import graph_of
from einfold.planner.order.log_graph import log_graph_of, log_graph_of_network
from einfold.planner.order.paths import path_from_tree, tree_from_path
from einfold.planner.order.rounds import STARTS
from einfold.planner.order.search import choose_order
from tests.planner.order.networks import lattice, network_of, recount, spell, tangle

OBJECTIVES = "time", "flops", "size"


@pytest.fixture
def both_ways(monkeypatch):
    """Each search runs interpreted and compiled, and must give the same. This lists them."""
    called = set()

    def run(search, expected, *arguments):
        search.wait()
        result = search.machine_code(expected, *arguments)
        assert result == search.__wrapped__(expected, *arguments)
        called.add(search.__wrapped__.__name__)
        return result

    monkeypatch.setattr(entries, "_run", run)
    return called


@pytest.mark.parametrize("seed", range(12))
def test_machine_code_finds_the_trees_that_the_interpreter_finds(both_ways, seed):
    most = [3, 9, 300, 10**90][seed % 4]
    case = lattice(4, 5, most) if seed < 3 else tangle(8 + 2 * seed, seed, most)
    network, random = network_of(*case), Random(seed)
    graph = graph_of(network, OBJECTIVES[seed % 3], range(seed % 5))
    in_bits = log_graph_of(graph)
    starts = [entries.starting_tree(in_bits, kind, random) for kind in STARTS]
    tree = entries.first_round(in_bits, [math.inf, 0][seed % 2], random).tree
    entries.later_round(in_bits, tree, seed % 2, 3e-4, random)
    entries.absorb(in_bits, entries.log_multiply_adds(in_bits, tree), 6)
    entries.cut_into_pieces(in_bits, tree, 5)
    sliced = graph.slicing(sorted(frozenset().union(*graph.terms))[:2])
    entries.refine(sliced._replace(max_size=20, fine=1000), starts[seed % 4], 5, 1e-4)
    entries.cheapest_tree(log_graph_of(graph_of(network_of(*tangle(6, seed, most)), "size")))
    assert len(both_ways) == 8


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("minimize", OBJECTIVES)
def test_a_round_reports_its_trees_true_costs_and_loses_nothing(seed, minimize):
    case = tangle(40, seed, [4, 30, 10**40][seed % 3])
    network, goal = network_of(*case), Goal(minimize, frozenset(range(seed // 4 * 9)))
    graph, random = log_graph_of_network(network, goal), Random(seed)
    first = entries.first_round(graph, math.inf, random)
    found = entries.later_round(graph, first.tree, 0, 2e-4, random)
    exact = graph_of(network, "time", goal.constants)
    assert found.time == pytest.approx(math.log2(exact.total(found.tree)), abs=0.01)
    widest = max(map(exact.size, exact.labels_along(found.tree)[40:-1]))
    assert found.widest == pytest.approx(math.log2(widest))
    assert (found.widest <= first.widest) if minimize == "size" else (found.cost <= first.cost)


def test_opt_einsums_greedy_tree_is_among_the_candidates():
    def steps(tree):
        return [sorted(pair) for pair in tree]

    rings = spell([("batch", n, (n + 1) % 9) for n in range(9)] * 2)
    cases = [
        rings,
        lattice(5, 6),
        *(tangle(3 + seed % 40, seed, 2 + seed % 7) for seed in range(150)),
    ]
    for case in cases:
        network = network_of(*case)
        ours = baseline_tree(log_graph_of_network(network, Goal()))
        assert steps(ours) == steps(ask_opt_einsum(network, "greedy")), case


@pytest.mark.parametrize("kind", STARTS)
@pytest.mark.parametrize("terms", [[[]] * 5, [[0]] * 20, [[n // 2] for n in range(9)], [[0], [1]]])
def test_a_starting_tree_takes_in_every_tensor_of_a_degenerate_network(kind, terms):
    graph = log_graph_of_network(network_of(*spell(terms)), Goal())
    tree = entries.starting_tree(graph, kind, Random(0))
    assert len(tree_from_path(path_from_tree(tree), len(terms))) == len(terms) - 1


def test_a_long_chain_costs_about_what_its_best_bracketing_does():
    random = Random(0)
    sizes = [random.randint(5, 200) for _ in range(41)]
    equation, shapes = spell([(n, n + 1) for n in range(40)], (0, 40), sizes.__getitem__)
    best, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="dp")
    tree = choose_order(network_of(equation, shapes), "auto", Goal("flops")).tree
    ours = recount(equation, shapes, path_from_tree(tree))[0]
    assert ours <= 1.02 * recount(equation, shapes, best)[0]


def test_a_short_search_does_not_wait_for_its_machine_code(tmp_path):
    code = """
import sys
from einfold.planner.order.goal import Goal
from einfold.planner.order.search import choose_order
from tests.planner.order.networks import lattice, network_of
print(choose_order(network_of(*lattice(5, 5, 3)), "auto", Goal()).tree)
assert "llvmlite.binding" not in sys.modules
"""
    (tmp_path / "file").touch()  # No cache can be made under it, so no build is started either.
    environment = {**os.environ, "EINFOLD_CACHE_DIR": str(tmp_path / "file")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == str(choose_order(network_of(*lattice(5, 5, 3)), "auto", Goal()).tree)
