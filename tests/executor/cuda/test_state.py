"""What the backend keeps between calls: kernels, graphs and workspaces, on the emulator."""

import gc
import logging
import pickle
import threading

import numpy as np
import pytest

import einfold
from einfold.executor.cuda import graphs, launches, loaded, runner, source
from einfold.executor.cuda.backend import CudaBackend
from tests.executor.cuda.emulator import DeviceArray
from tests.executor.cuda.networks import chain
from tests.oracle import assert_same, random_array

# One kernel, one merged launch, and a graph.
CHAINS = [(2, 24), (6, 2), (6, 24)]


@pytest.mark.parametrize(("length", "side"), CHAINS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_captured_call_outlives_its_plan_and_no_longer_than_its_graph(
    emulated, general, length, side, is_compiled
):
    equation, matrices = chain(np.random.default_rng(0), length, side)
    if is_compiled:
        call = einfold.compile(equation, *matrices[:-1], constants={length - 1: matrices[-1]})
        operands = matrices[:-1]
    else:
        call, operands = einfold.einsum, [equation, *matrices]
    call(*operands)
    with emulated.capturing() as graph:
        results = [call(*operands), call(*operands)]
    del call
    gc.collect()
    einfold.release_memory()
    matrices[0] *= 3
    graph.launch()
    for at in range(2):
        assert_same(results[at], np.linalg.multi_dot(matrices))
    graph.destroy()
    del results
    einfold.release_memory()
    assert emulated.driver.used_bytes == 0


def test_release_memory_frees_every_graph_and_a_contraction_records_its_own_again(
    emulated, general
):
    equation, matrices = chain(np.random.default_rng(0), 6, 24)
    contraction = einfold.compile(equation, *matrices)
    for _ in range(3):
        contraction(*matrices)
    own = emulated.driver.used_bytes
    for _ in range(3):
        einfold.einsum(equation, *matrices)
    assert emulated.driver.used_bytes > own > 0
    einfold.release_memory()
    assert emulated.driver.used_bytes == 0
    for _ in range(3):
        assert_same(contraction(*matrices), np.linalg.multi_dot(matrices))
    assert emulated.driver.used_bytes == own
    del contraction
    gc.collect()
    assert emulated.driver.used_bytes == 0


def test_graphs_on_many_streams_keep_a_bounded_amount_of_memory(emulated, general, monkeypatch):
    monkeypatch.setattr(graphs, "_CACHE_BYTES", 2**20)
    equation, matrices = chain(np.random.default_rng(0), 6, 24)
    contraction, used = einfold.compile(equation, *matrices), []
    for emulated.stream in range(1000, 1008):
        contraction(*matrices)
        used.append(emulated.driver.used_bytes)
    assert used[-1] == used[4] > used[1]


def test_a_large_workspace_is_not_kept_between_calls(emulated, general, monkeypatch):
    monkeypatch.setattr(loaded, "MOST_HELD_BYTES", 1000)
    equation, matrices = chain(np.random.default_rng(0), 6, 24)
    contraction = einfold.compile(equation, *matrices)
    assert contraction.plan.peak_bytes > 1000
    for _ in range(4):
        assert_same(contraction(*matrices), np.linalg.multi_dot(matrices))
        assert emulated.driver.used_bytes < 1000


def test_each_compile_is_logged_and_is_repeated_only_if_the_kernels_text_changes(
    emulated, general, monkeypatch, caplog
):
    def compiles():
        emulated.restart()
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "einfold"):
            assert einfold.einsum("i,i", [2.0, 3], [4.0, 5]) == 23
            emulated.finish_compiling()
        return [record for record in caplog.records if record.event == "compiled"]

    assert len(compiles()) == len(emulated.nvrtc.compiled) > 0
    assert not compiles()
    read = source.read_kernel
    monkeypatch.setattr(
        source, "read_kernel", lambda name: read(name) + "\n" * (name == "numbers.cuh")
    )
    assert compiles()


def test_no_new_shape_waits_for_the_compiler_after_the_first(emulated):
    rng = np.random.default_rng(0)
    emulated.nvrtc.in_background.clear()
    einfold.einsum("i,i", [2.0, 3], [4.0, 5])
    for is_family_built in (False, True):
        for side in (33, 47, 64):
            a, b = (random_array(rng, (side + is_family_built, 70)) for _ in range(2))
            assert_same(einfold.einsum("ik,jk->ij", a, b), a @ b.T)
            assert_same(einfold.einsum("ik,ik->k", a, b), (a * b).sum(0))
        assert emulated.nvrtc.compiled.count(threading.main_thread()) == 1
        emulated.finish_compiling()


def test_a_call_takes_a_better_general_kernel_once_that_is_compiled(emulated):
    a = random_array(np.random.default_rng(0), (256, 128))
    emulated.nvrtc.in_background.clear()
    used = []
    for _ in range(2):
        assert_same(einfold.einsum("ik,jk->ij", a, a), a @ a.T)
        used.append(emulated.driver.launched[-1])
        emulated.finish_compiling()
    assert used[0] != used[1]


@pytest.mark.parametrize(("length", "offset"), [(2, 0), (2, 1), (3, 0)])
def test_only_a_call_that_recurs_is_specialised_and_no_call_waits_for_that(
    emulated, monkeypatch, length, offset
):
    monkeypatch.setattr(runner, "_RECURRING_MICROSECONDS", 60)
    equation, matrices = chain(np.random.default_rng(0), length, 24)
    matrices[0] = np.append(np.zeros(offset), matrices[0])[offset:].reshape(24, 24)

    def call(times):
        """Returns the last kernel that ran."""
        for _ in range(times):
            assert_same(einfold.einsum(equation, *matrices), np.linalg.multi_dot(matrices))
        return emulated.driver.launched[-1]

    general = call(2)
    emulated.finish_compiling()
    compiled = len(emulated.nvrtc.compiled)
    emulated.nvrtc.in_background.clear()
    assert call(10) == general
    assert len(emulated.nvrtc.compiled) == compiled
    emulated.finish_compiling()
    assert call(3) != general


def test_the_general_kernels_go_on_if_specialising_fails(emulated, monkeypatch, caplog):
    monkeypatch.setattr(runner, "_RECURRING_MICROSECONDS", 0)
    monkeypatch.setattr(launches, "step_source", lambda *arguments: 1 / 0)
    with caplog.at_level(logging.DEBUG, "einfold"):
        for _ in range(4):
            assert einfold.einsum("i,i", np.ones(5), np.ones(5)) == 5
            emulated.finish_compiling()
    assert [record.event for record in caplog.records].count("not specialised") == 1


@pytest.mark.parametrize("order", "CF")
def test_split_axes_and_a_pickle_run_on_it(emulated, general, order):
    p, v = np.arange(24.0).reshape(2, 3, 4), np.arange(40.0).reshape(4, 10)
    want = np.einsum("hst,thd->shd", p, v.reshape(4, 2, 5)).reshape(3, 10)
    compiled = einfold.compile("hst,t(hd)->s(hd)", p, constants={1: v}, order=order)
    assert compiled.plan.to_dict()["backend"] == "cuda"
    for call in (compiled, compiled, pickle.loads(pickle.dumps(compiled))):
        assert_same(call(p), want)
        assert call(p).flags[order]


def test_graphs_can_take_turns_in_one_workspace(emulated, general):
    chain, ones = "ab,bc,cd,de,ef,fg,gh->ah", np.ones((70, 70))
    operand, results = DeviceArray.of(ones), [np.empty((70, 70)) for _ in range(2)]
    schedule = einfold.compile(chain, *[ones] * 7)._compiled._first_executable._body.schedule
    runners = [CudaBackend.load(emulated, schedule) for _ in results]
    with emulated.sharing(nbytes := schedule.peak_bytes + 512) as stream:
        before = emulated.driver.used_bytes
        for each, result in list(zip(runners, results)) * 3:
            each.run_on(stream, [operand] * 7, DeviceArray.of(result))
    assert emulated.driver.graph_launches and emulated.driver.used_bytes - before < nbytes / 10
    assert (np.array(results) == 70.0**6).all()
