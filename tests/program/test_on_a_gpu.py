"""What is special to `jit` on a card: replayed graphs, streams, and the memory of results."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold
from benchmarks.functions import CASES
from einfold import einsum, grad, jit, vmap
from tests.executor.cuda.emulator import finish_compiling
from tests.program.test_fusion import kernel_sum, random_function

pytestmark = pytest.mark.gpu


def assert_close(got, want, tolerance=1e-9):
    for mine, theirs in zip(*(x if type(x) is tuple else [x] for x in (got, want)), strict=True):
        assert_allclose(mine.get(), theirs, 0, tolerance * abs(theirs).max(), strict=True)


@pytest.mark.parametrize("case", CASES)
def test_a_function_stays_right_as_it_moves_to_a_graph_and_to_quicker_kernels(case, cupy):
    function, shapes, dtype = case(SimpleNamespace(xp=np, einsum=einsum, grad=grad, vmap=vmap))
    rng, compiled = np.random.default_rng(0), jit(function)
    arrays = [cupy.empty(shape, dtype) for shape in shapes]
    for calls in (1, 2, 70, 70):
        given = [(0.4 * rng.normal(size=shape)).astype(dtype) for shape in shapes]
        for array, values in zip(arrays, given):
            array.set(values)
        for _ in range(calls - 1):
            compiled(*arrays)
        want = einfold.Program.trace(function, *given)(*given, backend="numpy")
        assert_close(compiled(*arrays), want, 1e-4 if dtype == "f4" else 1e-9)
        finish_compiling()


def step(x, w):
    h = np.tanh(x @ w)
    return h, (h * h).sum(), h.max(0), h.T @ x, x - h


def test_results_outlive_later_calls(cupy):
    rng, compiled = np.random.default_rng(0), jit(step)
    x, w, kept = cupy.empty((30, 20)), cupy.asarray(rng.normal(size=(20, 20))), []
    for call in range(40):
        x.set(given := rng.normal(size=x.shape))
        if call % 5:  # Their memory is used again, so that the graph is replayed.
            compiled(x, w)
        else:
            kept.append((compiled(x, w), step(given, w.get())))
    for got, want in kept:
        assert_close(got, want)


def test_a_result_is_the_next_calls_argument(cupy):
    given, compiled = np.random.default_rng(0).normal(size=(2, 20, 20)) / 20, jit(step)
    (x, w), want = map(cupy.asarray, given), given[0]
    for _ in range(30):
        x, want = compiled(x, w)[-1], step(want, given[1])[-1]
    assert_close(x, want)


def test_a_kept_loss_holds_no_gradients(cupy):
    def loss(*weights):
        return sum((w * w).sum() for w in weights)

    compiled, pool = jit(einfold.value_and_grad(loss, range(4))), cupy.get_default_memory_pool()
    weights = [cupy.ones((100, 100)) for _ in range(4)]
    compiled(*weights)
    before = pool.used_bytes()
    losses = [compiled(*weights)[0] for _ in range(10)]
    assert pool.used_bytes() - before < weights[0].nbytes
    assert list(map(float, losses)) == [40_000] * 10


def test_arguments_may_lie_anyhow(cupy):
    given, compiled = np.random.default_rng(0).normal(size=(21, 21)), jit(step)
    there = cupy.asarray(given)
    for view in (lambda x: x[1:, 1:], lambda x: x[:20, :20].T, lambda x: x[:0:-1, :20]):
        for _ in range(3):
            assert_close(compiled(view(there), view(there)), step(view(given), view(given)))


def test_memory_limit_bounds_what_a_call_allocates(cupy):
    def function(x, y, weights):
        return kernel_sum(x, y, weights) * 2

    given, pool = np.random.default_rng(0).normal(size=(3, 1500)), cupy.cuda.MemoryPool()
    arrays, compiled = list(map(cupy.asarray, given)), jit(function, memory_limit="1 MiB")
    with cupy.cuda.using_allocator(pool.malloc):
        assert_close(compiled(*arrays), function(*given))
    assert pool.total_bytes() < 2**20


def test_calls_are_replayed_on_any_stream_and_inside_a_callers_graph(cupy):
    function, rng = random_function(3), np.random.default_rng(0)
    compiled = jit(lambda x, y: [*function(x, y), np.tanh(x[0] @ y[0].T)])
    x, y = (cupy.zeros((40, 70, 70)) for _ in range(2))

    def check(run):
        given = rng.normal(size=(2, *x.shape))
        x.set(given[0]), y.set(given[1])
        for got, want in zip(run(), function(*given)):
            assert_allclose(got.get(), want, 1e-8, 1e-9 * abs(want).max())

    for _ in range(40):
        check(lambda: compiled(x, y))
    with ThreadPoolExecutor(1) as pool:
        check(lambda: pool.submit(compiled, x, y).result())
    with cupy.cuda.Stream() as stream:
        for _ in range(3):
            check(lambda: compiled(x, y))
        smooth = jit(lambda x, y: np.exp(-x * x)[0] @ y[0] + 1)
        smooth(x, y)
        stream.begin_capture()
        result = smooth(x, y)
        graph = stream.end_capture()
        x += 1
        graph.launch()
        assert cupy.allclose(result, cupy.exp(-x * x)[0] @ y[0] + 1)
