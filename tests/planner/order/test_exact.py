import pytest

from einfold.native.compiler.build import compile_functions
from einfold.native.library import LinkedCode
from einfold.planner.order.entries import refine
from einfold.planner.order.exact import best_tree
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import graph_of
from einfold.planner.order.paths import path_from_tree, tree_from_path
from einfold.planner.order.search import choose_order
from tests.planner.order.networks import every_path, exact_order, network_of, recount, spell, tangle


@pytest.mark.parametrize("minimize", ["time", "flops"])
@pytest.mark.parametrize("most", [5, 10**6, 10**200])
def test_no_tree_is_cheaper_with_constants_slices_and_a_fine(minimize, most):
    for seed in range(12):
        graph = graph_of(network_of(*tangle(5, seed, most)), minimize, range(seed % 4))
        labels = sorted(frozenset().union(*graph.terms))
        graph = graph.slicing(labels[: seed % 3])._replace(max_size=6, fine=seed % 2 * 1000)
        least = min(graph.total(tree_from_path(path, 5)) for path in every_path(5))
        rounding = len(graph.constants) + least // 10**8
        assert graph.total(exact_order(graph)) <= least + rounding


@pytest.mark.parametrize("most", [5, 10**200])
def test_the_narrowest_tree_with_the_least_work_minimizes_size(most):
    for seed in range(12):
        graph = graph_of(network_of(*tangle(5, seed, most)), "size")

        def rank(tree, graph=graph):
            widest = max(map(graph.size, graph.labels_along(tree)[5:-1]))
            return widest, graph._replace(minimize="flops").total(tree)

        widest, work = min(rank(tree_from_path(path, 5)) for path in every_path(5))
        assert rank(exact_order(graph)) <= (widest, work + work // 10**8)


def test_compiled_code_finds_the_tree_of_auto():
    machine_code = LinkedCode(compile_functions([best_tree])).built_in("best_tree")
    chain = spell([(n, n + 1) for n in range(10)], (0, 10), lambda label: 200)
    for case in [chain, *(tangle(3 + seed % 8, seed, 300) for seed in range(40))]:
        network = network_of(*case)
        arguments = [operand.labels for operand in network.operands], network.kept, network.sizes
        assert machine_code(*arguments) == choose_order(network, "auto", Goal()).tree


@pytest.mark.parametrize("seed", range(8))
def test_a_sliced_graph_counts_what_no_slice_changes_once(seed):
    equation, shapes = tangle(12, seed)
    network = network_of(equation, shapes)
    graph = graph_of(network, "flops")
    sliced = sorted(frozenset().union(*graph.terms))[-2:]
    start = tree_from_path([range(12)], 12)
    tree = refine(graph.slicing(sliced), start, 5, 1e-3)
    total, _ = recount(equation, shapes, path_from_tree(tree), [network.names[n] for n in sliced])
    assert total == graph.slicing(sliced).total(tree) <= graph.slicing(sliced).total(start)
