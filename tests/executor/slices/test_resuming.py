import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einfold
from einfold.planner.passes.slices import sharing
from einfold.progress import State
from tests.executor.slices.test_chunks import CLIQUE
from tests.oracle import assert_same, random_array


class Killed(Exception):
    pass


class Saver:
    """It keeps the latest state as a file would, and dies after some reports."""

    def __init__(self, state=None, lives=None):
        self.state, self.lives, self.reports = state, lives, []

    def __call__(self, done, total):
        self.reports.append(done)
        if len(self.reports) == self.lives:
            raise Killed

    def restore(self):
        return self.state

    def is_due(self):
        return True

    def save(self, state):
        position = json.loads(json.dumps(state.position, allow_nan=False))
        self.state = State(position, [array.copy() for array in state.arrays])


def state_after(reports, contract, *arguments, **options):
    saver = Saver(lives=reports)
    with pytest.raises(Killed):
        contract(*arguments, progress=saver, **options)
    return saver.state


def sliced_clique(output):
    operands = [np.random.default_rng(n).random((7, 7)) for n in range(6)]
    slices = {"sliced_labels": ["a", "b"], "slice_widths": [2, 1]}
    return (CLIQUE + output, *operands), einfold.plan(CLIQUE + output, *operands).to_dict() | slices


@pytest.mark.parametrize("output", ["", "a", "ba", "c"])
@pytest.mark.parametrize("contract", [einfold.einsum, einfold.scaled_einsum])
def test_a_run_goes_on_from_its_state_to_the_same_bits(backend, contract, output):
    arguments, saved = sliced_clique(output)
    options = {"optimize": saved, "backend": backend}
    for reports in (8, 11):
        state = state_after(reports, contract, *arguments, **options)
        got = contract(*arguments, progress=(saver := Saver(state)), **options)
        np.testing.assert_equal(got, contract(*arguments, **options))
        assert saver.reports[0] == state.position["slices"] > 0 and saver.reports[-1] == 49


@pytest.mark.parametrize("output", ["", "a"])
def test_a_cluster_takes_up_the_state_of_any_other_run(cluster, output):
    arguments, saved = sliced_clique(output)
    with ThreadPoolExecutor(20) as threads:
        for first, second in [(cluster, threads), (threads, cluster), (None, cluster)]:
            state = state_after(5, einfold.einsum, *arguments, optimize=saved, executor=first)
            saver = Saver(state)
            got = einfold.einsum(*arguments, optimize=saved, executor=second, progress=saver)
            np.testing.assert_allclose(got, np.einsum(*arguments))
            assert saver.reports[0] == state.position["slices"] > 0


def test_a_state_of_other_loops_or_another_version_is_ignored():
    arguments, saved = sliced_clique("")
    state = state_after(9, einfold.einsum, *arguments, optimize=saved)
    newer = state._replace(position=state.position | {"version": 2})
    for start, plan in [(state, saved | {"slice_widths": [1, 2]}), (newer, saved)]:
        got = einfold.einsum(*arguments, optimize=plan, progress=(saver := Saver(start)))
        assert got == pytest.approx(np.einsum(*arguments)) and saver.reports[0] == 2


def test_a_long_run_that_needs_no_slices_is_cut_so_that_it_can_be_saved(monkeypatch):
    monkeypatch.setattr(sharing, "longest_chunk", lambda *_: 10**8)
    a = random_array(np.random.default_rng(0), (800, 800))
    state = state_after(3, einfold.einsum, "ij,jk->ik", a, a)
    assert_same(einfold.einsum("ij,jk->ik", a, a, progress=Saver(state)), a @ a)
