import itertools

import pytest

from einfold.planner.order.goal import Goal
from einfold.planner.order.search import choose_order
from tests.planner.order.networks import lattice, network_of, recount_order, spell, tangle


@pytest.mark.parametrize("strategy", ["auto", "greedy", False])
def test_intermediates_fit_and_no_sliced_label_is_needless(strategy):
    for seed in range(15):
        case, max_size = tangle(3 + seed, seed), 1 + seed % 5 * 4
        network = network_of(*case)
        order = choose_order(network, strategy, Goal(max_size=max_size))
        assert recount_order(*case, order)[1] <= max_size
        for label in order.sliced:
            fewer = order._replace(sliced={*order.sliced} - {label})
            # Partial sums of the result count too, so its labels may be sliced for their sake.
            assert recount_order(*case, fewer)[1] > max_size or label in network.kept


@pytest.mark.parametrize(("count", "size"), [(4, 200), (5, 60)])
@pytest.mark.parametrize("minimize", ["time", "flops"])
def test_slicing_a_clique_repeats_little(count, size, minimize):
    case = spell(list(itertools.combinations(range(count), 2)), size=lambda label: size)
    network = network_of(*case)
    whole, _ = recount_order(*case, choose_order(network, "auto", Goal(minimize)))
    order = choose_order(network, "auto", Goal(minimize, max_size=size**2))
    total, largest = recount_order(*case, order)
    assert order.sliced
    assert largest <= size**2
    assert total < 1.1 * whole


def test_another_order_is_taken_if_it_fits_and_costs_less_than_slices():
    case = "ab,bc,cd,de,ea->", [(9, 2), (2, 9), (9, 2), (2, 9), (9, 9)]
    order = choose_order(network_of(*case), "auto", Goal("flops", max_size=18))
    assert recount_order(*case, order)[1] <= 18
    assert not order.sliced


def test_a_given_tree_is_kept_and_whole_labels_are_spared():
    network = network_of(*lattice(4, 4))
    whole = choose_order(network, "greedy", Goal(max_size=4))
    order = choose_order(network, "greedy", Goal(max_size=4, whole=frozenset(whole.sliced[:2])))
    assert order.tree == choose_order(network, "greedy", Goal()).tree
    assert order.sliced
    assert not {*order.sliced} & {*whole.sliced[:2]}
