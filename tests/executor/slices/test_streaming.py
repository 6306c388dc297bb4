import re
from string import ascii_letters

import numpy as np
import opt_einsum
import pytest

import einfold
from benchmarks.slicing import lattice
from einfold.executor.backends import get_backend
from einfold.executor.slices.streaming import Streaming
from tests.oracle import BFLOAT16, assert_same, expected, random_array

pytestmark = pytest.mark.gpu
LIMIT = 2**19


@pytest.fixture
def pool():
    """Empty at first, so that its size at the end is the most that was used."""
    import cupy

    fresh = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(fresh.malloc):
        yield fresh


@pytest.mark.parametrize(
    ("equation", "shapes", "dtype", "layout"),
    [
        ("ij,jk->ik", [(401, 400), (400, 402)], "f8", "F"),
        ("ij,j->i", [(1000, 700), (700,)], "f4", "reversed"),
        ("ij,ij->", [(700, 700)] * 2, "c8", "byte-swapped"),
        ("ij,ij->j", [(90, 9000)] * 2, "f2", "stepped"),
        ("ij,ij->j", [(90, 9000)] * 2, BFLOAT16, "C"),
    ],
)
def test_host_operands_past_the_limit_are_streamed(pool, equation, shapes, dtype, layout):
    rng = np.random.default_rng(0)
    operands = [random_array(rng, shape, dtype, layout) for shape in shapes]
    got = einfold.einsum(equation, *operands, backend="cuda", memory_limit=LIMIT)
    assert isinstance(got, np.ndarray | np.generic)
    assert_same(got, expected(equation, *operands))
    assert 0 < pool.total_bytes() <= 1.1 * LIMIT


def test_host_operands_larger_than_the_gpu_are_streamed_unasked(pool, monkeypatch):
    monkeypatch.setattr(get_backend("cuda", 0), "capacity", 4 * LIMIT)
    a, b = (random_array(np.random.default_rng(n), (600, 600)) for n in range(2))
    out = np.empty((600, 600))
    assert einfold.einsum("ij,jk->ik", a, b, backend="cuda", out=out) is out
    assert_same(out, a @ b)
    assert pool.total_bytes() <= 4 * LIMIT


def test_operands_on_the_gpu_are_sliced_in_place():
    import cupy

    operands = [random_array(np.random.default_rng(n), (47, 47)) for n in range(6)]
    placed = [cupy.asarray(operand[::-1].copy())[::-1] for operand in operands]
    for output in ("", "da"):
        equation = f"ab,ac,ad,bc,bd,cd->{output}"
        contraction = einfold.compile(equation, *placed, max_size=5000)
        assert contraction.plan.slice_count > 1
        assert_same(contraction(*placed).get(), expected(equation, *operands))


def test_many_large_chunks_overlap_and_stay_right():
    """Each chunk is several pinned blocks, and the rings go round many times."""
    import cupy

    a, b = (np.random.default_rng(n).random((5000, 5000)) for n in range(2))
    want = (cupy.asarray(a) @ cupy.asarray(b)).get()
    for limit in ("40MiB", "300MiB"):
        contraction = einfold.compile("ij,jk->ik", a, b, backend="cuda", memory_limit=limit)
        for _ in range(2):
            np.testing.assert_allclose(contraction(a, b), want, rtol=1e-12)


@pytest.mark.parametrize("columns", [slice(None), slice(3, 600), slice(0, None, 2)])
def test_pinned_operands_and_results_are_copied_by_the_gpu(columns, monkeypatch):
    import cupyx

    a, b, out = (cupyx.empty_pinned((700, 700)) for _ in range(3))
    a[...], b[...] = (random_array(np.random.default_rng(n), a.shape) for n in range(2))
    b, out = b[:, columns], out[:, columns]
    if not columns.step:
        monkeypatch.delattr(Streaming, "_upload_in_pieces")
    einfold.einsum("ij,ij->ij", a[:, columns], b, out=out, backend="cuda", memory_limit=4 * LIMIT)
    assert_same(out, a[:, columns] * b)
    monkeypatch.undo()
    einfold.einsum("ij,jk->ik", a, b, out=out, backend="cuda", memory_limit=4 * LIMIT)
    assert_same(out, a @ b)


def test_a_dataset_on_disk_is_streamed_into_another(tmp_path):
    h5py = pytest.importorskip("h5py")
    a, b = (random_array(np.random.default_rng(n), (600, 600)) for n in range(2))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        stored = file.create_dataset("a", data=a, chunks=(50, 600))
        out = file.create_dataset("out", a.shape, float)

        def contract(name, _):  # h5py holds its lock meanwhile, so no other thread can read.
            einfold.einsum("ij,jk->ik", stored, b, out=out, backend="cuda", memory_limit=4 * LIMIT)

        file.visititems(contract)
        assert_same(out[...], a @ b)


def test_nested_loops_replay_their_graphs_on_new_operands():
    import cupy

    equation, shapes = lattice(5, 6)
    names = {}
    letters = re.sub(
        r"\[\w+]", lambda m: names.setdefault(m[0], ascii_letters[len(names)]), equation
    )
    whole = einfold.plan(equation, *shapes, backend="cuda")
    sliced = einfold.compile(equation, *shapes, backend="cuda", memory_limit=whole.peak_bytes // 5)
    assert sliced.plan.slice_count > 1
    for seed in range(4):
        operands = list(map(np.random.default_rng(seed).random, shapes))
        got = sliced(*map(cupy.asarray, operands)).item()
        assert got == pytest.approx(opt_einsum.contract(letters, *operands), rel=1e-12)
