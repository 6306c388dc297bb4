import pytest

import einfold
from einfold.executor.cpu import backend
from einfold.planner.cpu.machine import AVX512


@pytest.fixture(autouse=True)
def same_machine_everywhere(monkeypatch):
    monkeypatch.setattr(backend, "instruction_set", lambda: AVX512)
    monkeypatch.setattr(backend, "cache_bytes", lambda: 2**20)
    monkeypatch.setattr(backend, "worker_count", lambda: 4)


def test_a_permuted_operand_is_never_copied_whole():
    plan = einfold.plan("fbea,cedf->dcba", (60,) * 4, (60,) * 4)
    assert plan.peak_bytes < 60**4 * 8 / 10


def test_a_long_batch_is_cut_into_pieces_that_stay_in_cache():
    batch = 10**6
    plan = einfold.plan("bi,ij,bj->b", (batch, 32), (32, 32), (batch, 32))
    assert plan.peak_bytes < batch * 32 * 8 / 20


def test_the_space_of_dead_intermediates_is_used_again():
    count, side = 20, 2000
    arguments = [x for n in range(count) for x in ((side, side), [n, n + 1])]
    plan = einfold.plan(*arguments, optimize=False)
    assert plan.peak_bytes < 3 * side * side * 8
