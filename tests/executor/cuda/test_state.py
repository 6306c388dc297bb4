"""What the backend keeps between calls: kernels, graphs and workspaces, on the emulator."""

import gc
import logging

import numpy as np
import pytest

import einfold
from einfold.executor.cuda import graphs, loaded, source
from tests.executor.cuda.test_on_a_gpu import chain
from tests.oracle import assert_same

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


def test_release_memory_frees_the_graphs_of_einsum_and_spares_a_contractions(emulated, general):
    equation, matrices = chain(np.random.default_rng(0), 6, 24)
    contraction = einfold.compile(equation, *matrices)
    for _ in range(3):
        contraction(*matrices)
    own = emulated.driver.used_bytes
    for _ in range(3):
        einfold.einsum(equation, *matrices)
    assert emulated.driver.used_bytes > own > 0
    einfold.release_memory()
    assert emulated.driver.used_bytes == own
    assert_same(contraction(*matrices), np.linalg.multi_dot(matrices))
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
        assert emulated.driver.used_bytes == 0


def test_each_compile_is_logged_and_is_repeated_only_if_the_kernels_text_changes(
    emulated, general, monkeypatch, caplog
):
    def compiles():
        einfold.release_memory()
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "einfold"):
            assert einfold.einsum("i,i", [2.0, 3], [4.0, 5]) == 23
        return [record for record in caplog.records if record.event == "compiled"]

    assert len(compiles()) == len(emulated.nvrtc.compiled) > 0
    assert not compiles()
    read = source._read
    monkeypatch.setattr(source, "_read", lambda name: read(name) + "\n" * (name == "numbers.cuh"))
    assert compiles()
