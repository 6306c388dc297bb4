import pytest

from einfold.planner.order.exact import cheapest_tree
from einfold.planner.order.graph import graph_of
from einfold.planner.order.paths import path_from_tree, tree_from_path
from einfold.planner.order.refine import refine
from tests.planner.order.networks import every_path, network_of, recount, tangle


@pytest.mark.parametrize("minimize", ["time", "flops", "size"])
def test_no_tree_is_cheaper_with_constants_slices_and_a_fine(minimize):
    for seed in range(12):
        graph = graph_of(network_of(*tangle(5, seed)), minimize, range(seed % 4))
        labels = sorted(frozenset().union(*graph.terms))
        graph = graph.slicing(labels[: seed % 3])._replace(max_size=6, fine=seed % 2 * 1000)
        least = min(graph.total(tree_from_path(path, 5)) for path in every_path(5))
        assert graph.total(cheapest_tree(graph)) == least
        assert cheapest_tree(graph, bound=least) == ()


@pytest.mark.parametrize("seed", range(8))
def test_a_sliced_graph_counts_what_no_slice_changes_once(seed):
    equation, shapes = tangle(12, seed)
    network = network_of(equation, shapes)
    graph = graph_of(network, "flops")
    sliced = sorted(frozenset().union(*graph.terms))[-2:]
    start = tree_from_path([range(12)], 12)
    tree = refine(graph.slicing(sliced), start, 5, 10**5)
    total, _ = recount(equation, shapes, path_from_tree(tree), [network.names[n] for n in sliced])
    assert total == graph.slicing(sliced).total(tree) <= graph.slicing(sliced).total(start)
