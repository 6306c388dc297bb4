"""The tests of this folder that need a cluster, which takes seconds to start."""

import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import einfold
from tests.api.test_pickle import RING, draw
from tests.api.test_scaling import check, small_pieces
from tests.clusters import cluster
from tests.oracle import assert_same, random_array

__all__ = ["cluster", "small_pieces"]


@pytest.mark.parametrize("remote", ["cpu", "numpy"])
def test_a_cluster_scales_and_conjugates(cluster, small_pieces, remote):
    rng = np.random.default_rng(5)
    for options in [{}, {"max_size": 8}]:
        operands = [random_array(rng, s, "c16") for s in [(6, 4), (4, 5), (5, 3), (3, 7)]]
        options |= {"executor": cluster, "backend": remote}
        check(rng, "ij,jk,kl,lm", operands, lambda a, b, c, d: a @ b @ c @ d, "c16", **options)


def test_spawned_processes_and_dasks_workers_give_the_same_bits(cluster):
    first, *others = draw(RING[1])
    constants = dict(enumerate(others, 1))
    contraction = einfold.compile(RING[0], first, constants=constants, max_size=200)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for runner in (pool, cluster):
            assert_same(runner.submit(contraction, first).result(), contraction(first))
    plan = cluster.submit(operator.attrgetter("plan"), contraction).result()
    assert (plan.path, plan.slice_count) == (contraction.plan.path, contraction.plan.slice_count)
    with pytest.raises(einfold.ArgumentError, match="a cluster as executor cannot be pickled"):
        pickle.dumps(einfold.compile("i,i", (2,), (2,), executor=cluster))
