"""Streams, threads and the callers' own graphs."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einfold
from tests.executor.cuda.emulator import finish_compiling
from tests.executor.cuda.networks import chain
from tests.oracle import assert_same, random_array

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("length", [2, 4, 16])
def test_calls_follow_the_current_stream(cupy, length):
    equation, matrices = chain(np.random.default_rng(0), length)
    held = list(map(cupy.asarray, matrices))
    contraction = einfold.compile(equation, *held)
    slow = cupy.ones((4096, 4096), "f4")
    for factor in (2, 3, 4):
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True):
            slow @ slow  # On any other stream the contraction would overtake the next line.
            first = held[0] * factor
            got = contraction(first, *held[1:]).get()
        assert_same(got, factor * np.linalg.multi_dot(matrices))


@pytest.mark.parametrize(("length", "side"), [(2, 48), (4, 48), (16, 48), (6, 1024)])
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_may_share_a_contraction(cupy, length, side, own_streams):
    calls = [chain(np.random.default_rng(seed), length, side, "f4") for seed in range(6)]
    held = [list(map(cupy.asarray, matrices)) for _, matrices in calls]
    contraction = einfold.compile(calls[0][0], *held[0])
    cupy.cuda.runtime.deviceSynchronize()

    def work(operands):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else cupy.cuda.Stream.null:
            return [result.get() for result in [contraction(*operands) for _ in range(20)]]

    with ThreadPoolExecutor(len(calls)) as pool:
        for (_, matrices), results in zip(calls, pool.map(work, held)):
            want = np.linalg.multi_dot(matrices)
            assert all(np.array_equal(result, want) for result in results)


@pytest.mark.parametrize(("length", "side"), [(2, 48), (6, 3), (3, 1024), (16, 48)])
@pytest.mark.parametrize("way", ["einsum", "einsum's first call", "compile"])
def test_the_callers_own_graph_keeps_what_it_needs_until_it_is_destroyed(cupy, length, side, way):
    equation, matrices = chain(np.random.default_rng(0), length, side)
    pool = cupy.get_default_memory_pool()
    with cupy.cuda.Stream() as stream:
        held = list(map(cupy.asarray, matrices))
        einfold.release_memory()
        gc.collect()
        before = pool.used_bytes()
        call, operands = einfold.einsum, [equation, *held]
        if way == "compile":
            operands = held[:-1]
            call = einfold.compile(equation, *operands, constants={length - 1: held[-1]})
        if way == "einsum":
            call(*operands)
        stream.begin_capture()
        result = call(*operands)
        graph = stream.end_capture()
        del call
        gc.collect()
        einfold.release_memory()
        others = [cupy.full(2**power, np.nan) for power in range(4, 23) for _ in range(3)]
        held[0] *= 3
        graph.launch(stream)
        assert_same(result.get(), 3 * np.linalg.multi_dot(matrices))
        assert all(cupy.isnan(other).all() for other in others)
        del graph, result, others
        for _ in range(1000):  # The driver reports a graph's end in its own time.
            time.sleep(0.01 * (pool.used_bytes() > before))
            einfold.release_memory()
        assert pool.used_bytes() <= before


def test_dropping_a_contraction_does_not_break_a_capture(cupy):
    equation, matrices = chain(np.random.default_rng(0), 6, 3)
    with cupy.cuda.Stream() as stream:
        *held, last = map(cupy.asarray, matrices)
        dropped = einfold.compile(equation, *held, constants={5: last})
        dropped(*held)
        doubled = last * 2
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        del dropped
        gc.collect()
        einfold.release_memory()
        cupy.multiply(last, 2, out=last)
        stream.end_capture().launch(stream)
        assert_same(last.get(), doubled.get())


def test_constants_may_be_made_on_one_stream_and_read_on_another(cupy):
    slow, eye = cupy.ones((8192, 8192), "f4"), cupy.eye(512)
    making, using = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for factor in (2, 3, 4):  # The first round loads the kernels, which may wait for the GPU.
        cupy.cuda.runtime.deviceSynchronize()
        with making:
            slow @ slow
            contraction = einfold.compile("ij,jk,kl", eye, constants={1: eye * factor, 2: eye})
        with using:
            first = contraction(eye).get()
            slow @ slow
            second = contraction(eye)
        with making:
            del contraction
            gc.collect()
            others = [cupy.zeros_like(eye) for _ in range(8)]
        cupy.cuda.runtime.deviceSynchronize()
        assert_same(first, factor * np.eye(512))
        assert_same(second.get(), first)
        assert not any(other.any() for other in others)


def test_a_new_shape_does_not_wait_for_the_work_before_it(cupy):
    rng = np.random.default_rng(0)
    calls = [chain(rng, length, side) for length, side in ((2, 301), (7, 3), (5, 93))]
    held = [list(map(cupy.asarray, matrices)) for _, matrices in calls]
    einfold.einsum("ij,jk", held[0][0][1:], held[0][1])
    finish_compiling()
    gate, passed = threading.Event(), []
    with cupy.cuda.Stream() as stream:
        cupy.empty(2**26, "u1")  # Growing the pool is not what this is about.
        stream.launch_host_func(lambda _: passed.append(gate.wait(20)), None)
        results = [einfold.einsum(call[0], *operands) for call, operands in zip(calls, held)]
        gate.set()
        for result, (_, matrices) in zip(results, calls):
            assert_same(result.get(), np.linalg.multi_dot(matrices))
    assert passed == [True]


@pytest.mark.parametrize("shape", [(4, 30, 31), (2, 700, 1031)], ids=["whole", "edges apart"])
def test_a_padded_filter_waits_for_nothing_and_reads_each_calls_operands(cupy, shape):
    rng, equation = np.random.default_rng(0), "c[y+i-1][x+j-2],cij->cyx"
    options = {"sizes": dict(zip("yx", shape[1:]))}
    calls = [[random_array(rng, s, "f4") for s in (shape, (shape[0], 3, 5))] for _ in range(3)]
    calls[1][1][0, 0, 0] = np.inf
    wanted = [einfold.einsum(equation, *each, backend="numpy", **options) for each in calls]
    with cupy.cuda.Stream() as stream:
        held = [list(map(cupy.asarray, operands)) for operands in calls]
        contraction = einfold.compile(equation, *held[0], **options)
        results = [contraction(*operands) for operands in held]
        stream.begin_capture()  # Which any wait would break.
        results.append(contraction(*held[1]))
        stream.end_capture().launch(stream)
        for result, want in zip(results, [*wanted, wanted[1]]):
            np.testing.assert_array_equal(result.get(), want)
