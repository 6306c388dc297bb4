"""Operands and results that stay on disk."""

import h5py
import numpy as np
import pytest

import einfold
from einfold.adapters import arrays
from tests import loops
from tests.executor.slices.test_chunks import with_random_slices
from tests.memory import allocations
from tests.oracle import assert_same, expected, random_array, random_equation


class Counted:
    """An array in blocks, which counts how often each block is read."""

    def __init__(self, array, chunks):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.reads = np.zeros([-(-n // c) for n, c in zip(array.shape, chunks)], int)

    def __getitem__(self, index):
        blocks = (slice(s.start // c, (s.stop - 1) // c + 1) for s, c in zip(index, self.chunks))
        self.reads[tuple(blocks)] += 1
        return self.array[index].copy()


@pytest.fixture
def store(tmp_path, monkeypatch):
    """It puts an array in an HDF5 file, in random blocks. Even tiny ones then stay there."""
    monkeypatch.setattr(arrays, "_MOST_BYTES_READ_WHOLE", 0)
    rng = np.random.default_rng(0)
    with h5py.File(tmp_path / "data.h5", "w") as file:

        def put(array):
            chunks = tuple(int(rng.integers(1, n + 1)) for n in np.shape(array) if n)
            is_blocked = np.ndim(array) and np.size(array) and rng.random() < 0.7
            return file.create_dataset(None, data=array, chunks=chunks if is_blocked else None)

        yield put


def test_any_equation_reads_and_writes_datasets(backend, store):
    rng = np.random.default_rng(1)
    for _ in range(10 if backend == "cuda" else 40):
        equation, shapes = random_equation(rng, most_terms=300)
        operands = [random_array(rng, shape, rng.choice(["f8", ">f4", "i2"])) for shape in shapes]
        saved = with_random_slices(rng, einfold.plan(equation, *operands))
        want, beta = expected(equation, *operands), rng.choice([0, 2])
        out = store(before := random_array(rng, np.shape(want)))
        given = map(store, operands)
        got = einfold.einsum(equation, *given, out=out, beta=beta, optimize=saved, backend=backend)
        assert got is out
        assert_same(out[()], want + beta * before, equation)


def test_windows_split_axes_diagonals_and_scaling_take_datasets(store):
    rng = np.random.default_rng(2)
    for _ in range(15):
        case = loops.random_case(rng, most_terms=100)
        operands = [random_array(rng, shape) for shape in case.shapes]
        saved = with_random_slices(rng, einfold.plan(case.equation, *operands, **case.options))
        got = einfold.einsum(case.equation, *map(store, operands), optimize=saved, **case.options)
        assert_same(got, loops.by_loops(case, operands), str(case))
    a, out = random_array(rng, (12, 10)), store(np.ones((30, 4)))
    einfold.einsum("(ab)c->(cb)a", store(a), sizes={"a": 4}, out=out, memory_limit=400)
    assert_same(out[()], a.reshape(4, 3, 10).T.reshape(30, 4))
    einfold.einsum("ij->jj", store(a), out=(out := store(np.ones((10, 10)))), beta=3)
    assert_same(out[()], 3 + np.diag(a.sum(0)))
    assert np.ldexp(*einfold.scaled_einsum("ij,ij->", store(a), a)) == (a * a).sum()
    with pytest.raises(einfold.OptionError, match="no negative"):
        einfold.einsum("ij->i", store(a), semiring="max-times")


@pytest.mark.parametrize("library", ["hdf5", "zarr"])
def test_large_arrays_pass_through_a_small_limit(tmp_path, library):
    zarr = pytest.importorskip("zarr")
    data, weights = random_array(np.random.default_rng(3), (2000, 500)), np.eye(500)[::-1]
    with h5py.File(tmp_path / "data.h5", "w") as file:
        group = file if library == "hdf5" else zarr.open_group(tmp_path / "data.zarr")
        create = file.create_dataset if library == "hdf5" else group.create_array
        given, out = (create(n, shape=data.shape, dtype="f8", chunks=(50, 250)) for n in "ab")
        given[...] = data
        contraction = einfold.compile("ij,jk->ik", given, weights, memory_limit="2MiB")
        contraction(given, weights, out=out)
        with allocations() as traced:
            contraction(given, weights, out=out)
        assert traced.peak <= 1.1 * 2**21 and contraction.plan.slice_count > 1
        assert_same(out[...], data[:, ::-1])


@pytest.mark.parametrize("chunks", [(1000, 10), (10, 1000), (96, 96)])
def test_each_block_is_read_once_and_planning_reads_none(chunks):
    given, vector = Counted(np.ones((1000, 1000)), chunks), np.arange(1000.0)
    plan = einfold.plan("ij,j->i", given, vector, memory_limit="1MiB")
    assert plan.peak_bytes <= 2**20 and not given.reads.any()
    assert (einfold.einsum("ij,j->i", given, vector, memory_limit="1MiB") == vector.sum()).all()
    assert (given.reads == 1).all()


def test_an_out_that_is_also_an_operand_is_written_last(tmp_path):
    zarr = pytest.importorskip("zarr")
    a = random_array(np.random.default_rng(4), (200, 200))
    zarr.create_array(tmp_path / "a.zarr", data=a, chunks=(20, 20))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = a
        for opened in (lambda: file["a"], lambda: zarr.open_array(tmp_path / "a.zarr")):
            einfold.einsum("ij->ji", opened(), out=opened(), memory_limit=1.5 * a.nbytes)
            assert_same(opened()[...], a.T)
    with (
        h5py.File(tmp_path / "a.h5") as file,
        pytest.raises(einfold.OptionError, match="read-only"),
    ):
        einfold.einsum("ij->ji", a, out=file["a"])
