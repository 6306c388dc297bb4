import pytest

import einfold
from einfold.executor.cpu import backend
from einfold.planner.cpu.machine import AVX512


@pytest.fixture(autouse=True)
def same_machine_everywhere(monkeypatch):
    monkeypatch.setattr(backend, "instruction_set", lambda: AVX512)
    monkeypatch.setattr(backend, "cache_bytes", lambda: 2**20)
    monkeypatch.setattr(backend, "worker_count", lambda: 4)


@pytest.mark.parametrize(
    ("equation", "shapes", "kernel"),
    [
        ("ij,jk->ik", [(500, 500), (500, 500)], "outer"),
        ("ij,j->i", [(500, 500), (500,)], "dot"),
        ("ji,j->i", [(500, 500), (500,)], "outer 1x4"),
        ("i,i->i", [(10**6,), (10**6,)], "stream"),
        ("ijb,jkb->ikb", [(3, 3, 10**4), (3, 3, 10**4)], "lanes"),
        ("ij,j->i", [(3, 3), (3,)], "scalar"),
    ],
)
def test_each_kind_of_step_gets_its_kernel(equation, shapes, kernel):
    assert einfold.plan(equation, *shapes).steps[0]["kernel"].startswith(kernel)


def test_a_permuted_operand_is_never_copied_whole():
    plan = einfold.plan("fbea,cedf->dcba", (60,) * 4, (60,) * 4)
    assert plan.peak_bytes < 60**4 * 8 / 10


def test_a_long_sum_is_split_among_the_workers():
    assert "sum split" in einfold.plan("i,i->", (10**7,), (10**7,)).steps[0]["kernel"]


def test_a_long_batch_is_cut_into_pieces_that_stay_in_cache():
    batch = 10**6
    plan = einfold.plan("bi,ij,bj->b", (batch, 32), (32, 32), (batch, 32))
    assert all("fused" in step["kernel"] for step in plan.steps)
    assert plan.peak_bytes < batch * 32 * 8 / 20


def test_the_space_of_dead_intermediates_is_used_again():
    count, side = 20, 2000
    arguments = [x for n in range(count) for x in ((side, side), [n, n + 1])]
    plan = einfold.plan(*arguments, optimize=False)
    assert plan.peak_bytes < 3 * side * side * 8
