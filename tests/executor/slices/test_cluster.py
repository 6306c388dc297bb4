import os
import pickle
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import einfold
from tests import loops
from tests.executor.slices.test_chunks import CLIQUE, random_operands, with_random_slices
from tests.oracle import DTYPES, assert_same, expected, random_array, random_equation


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_idle(cluster):
    return not any(cluster.run(lambda dask_worker: len(dask_worker.state.tasks)).values())


def test_any_slices_give_numpys_answer_on_a_cluster(cluster):
    rng = np.random.default_rng(0)
    for _ in range(12):
        equation, shapes = random_equation(rng, (2, 4), most_terms=60)
        operands = random_operands(rng, shapes, [DTYPES[rng.integers(len(DTYPES))]])
        saved = with_random_slices(rng, einfold.plan(equation, *operands))
        got = einfold.einsum(equation, *operands, optimize=saved, executor=cluster, backend="numpy")
        assert_same(got, expected(equation, *operands), f"{equation} {shapes} {saved}")


def test_windows_semirings_and_constants_run_on_a_cluster(cluster):
    rng = np.random.default_rng(1)
    for _ in range(4):
        case = loops.random_case(rng, most_terms=60)
        first, *rest = operands = [random_array(rng, shape) for shape in case.shapes]
        options = case.options | {"semiring": "max-plus", "backend": "numpy"}
        saved = with_random_slices(rng, einfold.plan(case.equation, *operands, **options))
        contraction = einfold.compile(
            case.equation, *rest, constants={0: first}, optimize=saved, executor=cluster, **options
        )
        assert_same(contraction(*rest), loops.by_loops(case, operands, "max-plus"), str(case))


def test_every_worker_takes_slices_and_nothing_is_left_behind(cluster):
    def executed():
        return cluster.run(lambda dask_worker: dask_worker.state.executed_count)

    rng, calls, before = np.random.default_rng(2), [], executed()
    operands = [random_array(rng, (30, 30)) for _ in range(6)]
    total = einfold.einsum(
        CLIQUE, *operands, max_size=900, executor=cluster, progress=lambda *c: calls.append(c)
    )
    assert total == np.einsum(CLIQUE, *operands)
    assert all(count > before[worker] for worker, count in executed().items())
    assert len(calls) > 10 and calls == sorted(set(calls)) and calls[-1] == (30, 30)
    wait_until(lambda: is_idle(cluster))


def test_a_large_contraction_is_shared_out_without_a_limit(cluster):
    a, b = (random_array(np.random.default_rng(n), (1001, 1001), "f4") for n in range(2))
    contraction = einfold.compile("ij,jk->ik", a, b, executor=cluster)
    assert contraction.plan.sliced_labels == ["i"]
    assert_same(contraction(a, b), a @ b)


def test_an_operand_is_sent_once_however_often_it_is_used(cluster, monkeypatch):
    sent, scatter = [], cluster.scatter
    monkeypatch.setattr(cluster, "scatter", lambda data: sent.append(data) or scatter(data))
    a = random_array(np.random.default_rng(4), (90, 90))
    total = einfold.einsum("ij,jk,ki->", a, a.T, a, max_size=900, executor=cluster)
    assert total == np.trace(a @ a.T @ a)
    assert a.nbytes < len(pickle.dumps(sent)) < 1.2 * a.nbytes


def test_an_interrupted_call_stops_its_tasks(cluster):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.7)
    try:
        with pytest.raises(KeyboardInterrupt):  # Each task has billions of slices.
            einfold.einsum(CLIQUE, *[np.ones((700, 700))] * 6, max_size=1, executor=cluster)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    wait_until(lambda: is_idle(cluster))


@pytest.mark.parametrize("victims", [1, 2])
def test_killed_workers_cost_time_but_not_the_answer(cluster, victims):
    cluster.wait_for_workers(2)
    rng, doomed = np.random.default_rng(3), list(cluster.run(os.getpid).values())[:victims]
    operands = [random_array(rng, (40, 40)) for _ in range(6)]

    def kill(done, total):
        while doomed:
            os.kill(doomed.pop(), signal.SIGKILL)

    total = einfold.einsum(CLIQUE, *operands, max_size=40, executor=cluster, progress=kill)
    assert not doomed and total == np.einsum(CLIQUE, *operands)


def test_an_error_on_a_worker_reaches_the_caller(cluster):
    with pytest.raises(TypeError, match="NoneType"):
        einfold.einsum("i,i", [None, None], [1, 2], executor=cluster)


def test_the_least_limit_that_is_named_does_for_the_workers_too(cluster):
    arguments, options = (CLIQUE, *[np.ones((3, 3))] * 6), {"backend": "numpy", "executor": cluster}
    with pytest.raises(einfold.OutOfMemoryError) as refusal:
        einfold.einsum(*arguments, memory_limit=1, **options)
    least = int(str(refusal.value).split()[-2])
    assert einfold.einsum(*arguments, memory_limit=least, **options) == 3**4


def test_a_worker_that_runs_out_of_memory_raises_einfolds_error(cluster):
    def fail():
        raise einfold.OutOfMemoryError("no room")

    with pytest.raises(einfold.OutOfMemoryError, match="no room"):
        cluster.submit(fail).result()


def test_any_slices_give_numpys_answer_on_a_pool_of_threads():
    rng = np.random.default_rng(5)
    with ThreadPoolExecutor(3) as pool:
        for _ in range(20):
            case = loops.random_case(rng, most_terms=100)
            operands = [random_array(rng, shape) for shape in case.shapes]
            saved = with_random_slices(rng, einfold.plan(case.equation, *operands, **case.options))
            got = einfold.einsum(
                case.equation, *operands, optimize=saved, executor=pool, **case.options
            )
            assert_same(got, loops.by_loops(case, operands), f"{case} {saved}")
    with pytest.raises(einfold.DeviceError, match="takes no tasks"):
        einfold.einsum("i,i", [1], [1], executor=pool)


def test_a_pool_of_processes_and_a_cluster_add_up_scaled_slices(cluster):
    operands = [random_array(np.random.default_rng(n), (9, 9)) for n in range(6)]
    huge = [np.ldexp(x, 500) for x in operands]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for executor in (pool, cluster):
            mantissa, exponent = einfold.scaled_einsum(
                CLIQUE, *huge, max_size=81, executor=executor, backend="numpy"
            )
            assert np.ldexp(mantissa, exponent - 3000) == np.einsum(CLIQUE, *operands)


def test_an_executor_must_take_tasks():
    with pytest.raises(einfold.ArgumentError, match="Client"):
        einfold.einsum("i,i", [1], [1], executor="tcp://127.0.0.1:8786")
