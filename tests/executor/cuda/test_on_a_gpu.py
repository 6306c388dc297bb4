import gc
import logging
import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import einfold
from einfold.executor.cuda import first_calls
from tests.executor.cuda.emulator import finish_compiling
from tests.executor.test_semirings import SEMIRINGS, whole_product_reduced
from tests.oracle import BFLOAT16, DTYPES, assert_same, expected, random_array, random_equation

pytestmark = pytest.mark.gpu
OUTER_FIRST = [(0, 1), (0, 2), (0, 1)]


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture(autouse=True, params=["as new shapes", "as recurring ones"])
def treat_calls(request, monkeypatch):
    einfold.release_memory()  # An earlier test's executable would take the call.
    if request.param == "as recurring ones":
        monkeypatch.setattr(first_calls, "_BUILDING_MICROSECONDS", 0)


@pytest.fixture
def pool(cupy, monkeypatch):
    """An empty default pool, which no other test's arrays share."""
    pool = cupy.cuda.MemoryPool()
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool
    einfold.release_memory()


def chain(rng, length, side=48, dtype="f8"):
    """A product of signed permutations, exact in any order, and long enough to become a graph."""
    terms = [chr(0x100 + at) + chr(0x101 + at) for at in range(length)]
    eye = np.eye(side, dtype=dtype)
    matrices = [rng.permutation(eye) * rng.choice([-1, 1], side).astype(dtype) for _ in terms]
    return f"{','.join(terms)}->{terms[0][0]}{terms[-1][1]}", matrices


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cupy_operands_give_a_cupy_result(cupy, dtype):
    rng = np.random.default_rng(200 + dtype.num)
    for _ in range(12):
        equation, shapes = random_equation(rng)
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        held = list(map(cupy.asarray, operands))
        for _ in range(2):  # The second call takes the short path.
            result = einfold.einsum(equation, *held)
            assert isinstance(result, cupy.ndarray)
            assert_same(result.get(), expected(equation, *operands), equation)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1, ::-1],
        lambda a: a[::2, 1::3],
        lambda a: a.T,
        lambda a: a[1:, 1:],
        lambda a: a.ravel()[1 : 1 + 256 * 512].reshape(256, 512),
    ],
    ids=["reversed", "stepped", "transposed", "cropped", "off a vector's boundary"],
)
def test_views_on_the_gpu_are_read_in_place(cupy, view):
    whole = random_array(np.random.default_rng(0), (640, 520), "f4")
    a, held = view(whole), view(cupy.asarray(whole))
    for equation in ("ij,kj->ik", "ij,ij->j", "ij,ij->ji", "ij,ik->jk"):
        for _ in range(2):
            assert_same(einfold.einsum(equation, held, held).get(), np.einsum(equation, a, a))


def test_one_contraction_takes_aligned_and_unaligned_operands_by_turns(cupy):
    flat = random_array(np.random.default_rng(0), (256 * 256 + 4,), "f4")
    held = cupy.asarray(flat)
    square = einfold.compile("ij,jk->ik", (256, 256), (256, 256), dtypes="f4", backend="cuda")
    for start in (0, 1, 4, 3, 0):
        a, b = (array[start : start + 256 * 256].reshape(256, 256) for array in (flat, held))
        assert_same(square(b, b).get(), a @ a)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", BFLOAT16], ids=str)
@pytest.mark.parametrize("equation", ["ik,kj->ij", "ki,jk->ji", "bik,bjk->bij", "iak,kja->ij"])
def test_large_products_agree_with_numpy(cupy, dtype, equation):
    rng = np.random.default_rng(0)
    sizes = {"i": 1024, "j": 768, "k": 512, "a": 2, "b": 3}
    terms = equation.split("->")[0].split(",")
    operands = [random_array(rng, [sizes[label] for label in term], dtype) for term in terms]
    wide = [operand.astype(np.result_type(dtype, "f4")) for operand in operands]
    want = np.einsum(equation, *wide, optimize=True).astype(dtype)
    for order in ("any", "C"):
        got = einfold.einsum(equation, *map(cupy.asarray, operands), order=order)
        assert_same(got.get(), want)


@pytest.mark.parametrize("columns", [1024, 24])
def test_tf32_is_used_only_when_asked_for(cupy, columns):
    a = cupy.asarray(np.random.default_rng(0).standard_normal((1024, 1024)), "f4")
    b = a[:, :columns]
    want = a.get().astype("f8") @ b.get().astype("f8")

    def error(**options):
        got = einfold.compile("ij,jk->ik", a, b, **options)(a, b).get()
        return np.linalg.norm(got - want) / np.linalg.norm(want)

    assert error() < 2e-6 < error(precision="tf32") < 2e-3


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i->", [(50_000_000,)]),
        ("i,i->", [(30_000_001,)] * 2),
        ("ij->j", [(20_000_000, 3)]),
        ("ik,jk->ij", [(8, 20_000_000)] * 2),
        ("ki,kj->ij", [(10_000_000, 32)] * 2),
    ],
)
def test_long_sums_in_float32_keep_their_digits(cupy, equation, shapes):
    rng = cupy.random.default_rng(0)
    operands = [rng.random(shape, dtype="f4") for shape in shapes]
    want = einfold.einsum(equation, *operands, dtype="f8").get()
    assert np.allclose(
        want, operands[0].size / want.size ** (1 / len(shapes)) / 2 ** len(shapes), rtol=0.01
    )
    for call in (partial(einfold.einsum, equation), einfold.compile(equation, *operands)):
        np.testing.assert_allclose(call(*operands).get(), want, rtol=5e-7)
        finish_compiling()


def test_a_tensor_may_have_more_than_2_to_the_31_elements(cupy):
    rows, columns = 70_000, 32_000
    a = cupy.ones((rows, columns), "f4")
    a[-1, -1] = 5
    ones = cupy.ones((columns, 16), "f4")
    sums = np.full(rows, columns, "f4")
    sums[-1] += 4
    assert_same(einfold.einsum("ij->i", a).get(), sums)
    assert_same(einfold.einsum("ij,jk->ki", a, ones).get(), np.tile(sums, (16, 1)))
    assert math.isclose(einfold.einsum("ij,ij->", a, a).item(), rows * columns, rel_tol=1e-6)
    del a
    i, j = cupy.arange(rows, dtype="i1"), cupy.arange(columns, dtype="i1")
    outer = einfold.einsum("i,j->ij", i, j)
    assert_same(outer[-3:].get(), np.outer(i[-3:].get(), j.get()))


@pytest.mark.parametrize(("length", "side"), [(3, 48), (24, 48), (24, 3), (600, 2), (7, 1024)])
def test_each_call_reads_its_operands_and_returns_a_fresh_result(cupy, length, side):
    rng = np.random.default_rng(length)
    calls = [chain(rng, length, side) for _ in range(4)]
    held = [list(map(cupy.asarray, matrices)) for _, matrices in calls]
    results = [einfold.einsum(calls[0][0], *operands) for operands in held]
    held[3][0] *= 2
    doubled = einfold.einsum(calls[0][0], *held[3])
    for (_, matrices), result in zip(calls, results):
        want = matrices[0]
        for matrix in matrices[1:]:
            want = want @ matrix
        assert_same(result.get(), want)
    assert_same(doubled.get(), 2 * want)


@pytest.mark.parametrize("length", [2, 4, 16])
def test_a_contraction_that_has_run_still_checks_every_operand(cupy, length):
    equation, matrices = chain(np.random.default_rng(0), length, 4)
    first, *rest = map(cupy.asarray, matrices)
    contraction = einfold.compile(equation, first, *rest)
    for operand in (first, first, first.T, first):
        want = np.linalg.multi_dot([operand.get(), *matrices[1:]])
        assert_same(contraction(operand, *rest).get(), want)
    with pytest.raises(einfold.DTypeError):
        contraction(first.astype("i8"), *rest)
    with pytest.raises(einfold.DeviceError):
        contraction(first.get(), *rest)
    first.shape = (2, 8)
    with pytest.raises(einfold.ShapeError):
        contraction(first, *rest)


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


def test_host_scalars_constants_and_out_mix_with_cupy_operands(cupy):
    rng = np.random.default_rng(0)
    a, b, c = (random_array(rng, (40, 40)) for _ in range(3))
    held = cupy.asarray(a)
    for scalar in (2.0, np.float64(3), np.array(4.0)):
        assert_same(einfold.einsum("ij,->ji", held, scalar).get(), a.T * scalar)
    fixed = einfold.compile(
        "ij,jk,kl->il", held, constants={1: cupy.asarray(b), 2: cupy.asarray(c)}
    )
    for _ in range(2):
        assert_same(fixed(held).get(), a @ b @ c)
    out = cupy.zeros((40, 80))[:, ::-2]
    assert einfold.einsum("ij,jk->ik", held, held, out=out) is out
    assert_same(out.get(), a @ a)
    einfold.einsum("ij,jk->ik", held, held, out=held)
    assert_same(held.get(), a @ a)


@pytest.mark.parametrize("length", [2, 4, 16])
def test_repeated_calls_with_out_notice_when_it_overlaps_an_operand(cupy, length):
    equation, matrices = chain(np.random.default_rng(0), length, 256)
    first, *rest = map(cupy.asarray, matrices)
    contraction, want = einfold.compile(equation, first, *rest), np.linalg.multi_dot(matrices)
    for start in (0, 512, 0, 1, 256, 511, 512):
        memory = cupy.zeros((768, 256))
        memory[256:512] = first
        out = memory[start : start + 256]
        assert contraction(memory[256:512], *rest, out=out) is out
        assert_same(out.get(), want)


def test_a_network_gives_its_answer_before_and_after_it_is_specialised(cupy, caplog):
    rng = np.random.default_rng(0)
    equation, _ = chain(rng, 9)
    matrices = [random_array(rng, (70 + at, 71 + at)) for at in range(9)]
    held, want = list(map(cupy.asarray, matrices)), np.linalg.multi_dot(matrices)
    with caplog.at_level(logging.DEBUG, "einfold"):
        for calls in (300, 4):
            for result in [einfold.einsum(equation, *held) for _ in range(calls)]:
                assert_same(result.get(), want)
            finish_compiling()
    assert "specialised" in [record.event for record in caplog.records]


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", "i1"])
def test_products_in_any_layout_agree_on_general_and_specialised_kernels(cupy, dtype):
    einfold.einsum("i,i", *cupy.ones((2, 2), dtype))
    finish_compiling()
    rng = np.random.default_rng(np.dtype(dtype).num)
    for trial in range(40):
        roles = dict(zip("abcdef", [*"mnk", *rng.choice(list("bmnk"), 3)]))
        sizes = [*rng.choice([5, 24, 67, 200], 3), *rng.choice([1, 2, 7], 3)]
        terms = [
            "".join(rng.permutation([label for label in roles if roles[label] in groups]))
            for groups in ("bmk", "bnk", "bmn")
        ]
        shapes = ([sizes["abcdef".index(label)] for label in term] for term in terms[:2])
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        equation, held = "{},{}->{}".format(*terms), list(map(cupy.asarray, operands))
        wide = [operand.astype(np.result_type(dtype, "f8")) for operand in operands]
        want = np.einsum(equation, *wide, optimize=True)
        want = (want.astype("i8") if dtype == "i1" else want).astype(dtype)
        assert_same(einfold.einsum(equation, *held, order="C").get(), want, equation)
        if trial < 5:
            assert_same(einfold.compile(equation, *held, order="C")(*held).get(), want, equation)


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


def test_a_process_may_fork_and_exit_while_it_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    script = """if True:
        import os, sys, threading, einfold
        assert einfold.einsum("i,i", [2j, 3], [4j, 5], backend="cuda") == 7
        assert threading.active_count() > 1
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        einfold.release_memory()
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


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


def test_a_second_process_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    call = "import einfold; assert einfold.einsum('i,i', [2., 3], [4., 5], backend='cuda') == 23"
    for start in ("", "import einfold.executor.cuda.compiler as c; del c.compile_source; "):
        subprocess.run([sys.executable, "-c", start + call], check=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_large_products_and_long_sums_follow_the_semiring(cupy, semiring, dtype):
    rng = np.random.default_rng(0)
    for rows, columns, terms in ((200, 150, 131), (17, 12, 20_011), (2, 1, 1_000_003)):
        a, b = (abs(9 * rng.standard_normal((n, terms))).astype(dtype) for n in (rows, columns))
        a[1, terms // 2] = np.nan
        got = einfold.einsum("ij,kj->ik", cupy.asarray(a), cupy.asarray(b), semiring=semiring)
        want = whole_product_reduced("ij,kj->ik", [a, b], semiring)
        np.testing.assert_allclose(got.get(), want, 4 * np.finfo(dtype).eps)


def test_operands_on_the_host_and_the_gpu_are_refused(cupy):
    with pytest.raises(
        einfold.DeviceError, match="operand 0 is on GPU 0 and operand 1 is on the host"
    ):
        einfold.einsum("i,i->", cupy.ones(3), np.ones(3))


def test_running_out_of_memory_leaves_the_process_usable(cupy, pool):
    vector = cupy.ones(20_000, "f4")
    with pytest.raises(einfold.OutOfMemoryError, match="the device has"):
        einfold.einsum("i,j,k->ijk", vector, vector, vector)
    einfold.einsum("i,j->ij", vector, vector)
    planned_with_room = einfold.compile("i,j,i,j->", *[vector] * 4, optimize=OUTER_FIRST)
    pool.set_limit(2**26)
    pool.free_all_blocks()
    for _ in range(2):
        with pytest.raises(einfold.OutOfMemoryError, match="out of memory"):
            einfold.einsum("i,j->ij", vector, vector)
    with pytest.raises(einfold.OutOfMemoryError, match="out of memory"):
        planned_with_room(*[vector] * 4)
    sliced_to_fit = einfold.einsum("i,j,i,j->", *[vector] * 4, optimize=OUTER_FIRST)
    assert sliced_to_fit.item() == pytest.approx(20_000**2)
    assert einfold.einsum("i,i->", vector, vector).item() == 20_000


def test_dropping_a_contraction_frees_its_workspace(cupy):
    equation, matrices = chain(np.random.default_rng(0), 12, 128)
    held = list(map(cupy.asarray, matrices))
    gc.collect()
    pool = cupy.get_default_memory_pool()
    before = pool.used_bytes()
    contraction = einfold.compile(equation, *held)
    for _ in range(3):
        contraction(*held)
    assert pool.used_bytes() > before
    del contraction
    gc.collect()
    assert pool.used_bytes() == before


@pytest.mark.parametrize("side", [256, 2048])
def test_old_graphs_keep_little_memory_and_none_once_it_is_released(cupy, side):
    pool, equation = cupy.get_default_memory_pool(), chain(np.random.default_rng(0), 8, 1)[0]
    eye = cupy.eye(side)
    einfold.release_memory()
    gc.collect()
    before = pool.used_bytes()
    for _ in range(40_000 // side):
        with cupy.cuda.Stream():
            for _ in range(4):
                assert cupy.array_equal(einfold.einsum(equation, *[eye] * 8), eye)
    assert pool.used_bytes() - before <= 2**28
    einfold.release_memory()
    assert pool.used_bytes() <= before


def test_a_sliced_call_that_fills_the_pool_can_be_repeated(cupy, pool):
    vector = cupy.ones(30_000, "f4")
    pool.set_limit(2**30)
    kept = []
    for _ in range(3):
        result = einfold.einsum("i,j,i,j->", *[vector] * 4, optimize=OUTER_FIRST)
        assert result.item() == pytest.approx(30_000**2)
        assert pool.free_bytes() < 2**28
        kept.append(cupy.empty(2**24, "u1"))


def test_blocks_that_pytorch_has_cached_count_as_free(cupy):
    torch = pytest.importorskip("torch")
    from einfold.executor.backends import open_gpu

    torch.empty(2**31, dtype=torch.uint8, device="cuda")
    unused = cupy.get_default_memory_pool().free_bytes() + cupy.cuda.runtime.memGetInfo()[0]
    assert open_gpu(0).free_bytes() > unused + 2**30


@pytest.mark.parametrize(("dtype", "alpha"), [("c8", 2j), ("f2", 2), (BFLOAT16, 2), ("i4", -1)])
@pytest.mark.parametrize("options", [{}, {"max_size": 2**12}, {"order": "any"}])
def test_arrays_on_the_gpu_are_scaled_accumulated_and_conjugated(cupy, dtype, alpha, options):
    rng = np.random.default_rng(0)
    a, b, old = (random_array(rng, (400, 400), dtype) for _ in range(3))
    wide = "c8" if dtype == "c8" else "f4"
    want = alpha * a.astype(wide).conj() * b.astype(wide).T
    call, out = ("ij,ji->ij", cupy.asarray(a), cupy.asarray(b)), cupy.asarray(old)
    options = {**options, "alpha": alpha, "conjugate": [0]}
    assert_same(einfold.einsum(*call, **options).get(), want.astype(dtype))
    assert einfold.einsum(*call, out=out, beta=3, **options) is out
    assert_same(out.get(), (want + 3 * old.astype(wide)).astype(dtype))
