"""The kernels for sparse operands, on the emulator."""

import numpy as np
import pytest
import scipy.sparse as sp

import einfold
from einfold.engine.sparse import executable, steps
from einfold.executor.sparse import cuda, cuda_check
from einfold.executor.sparse.entries import Entries
from tests.adapters.sparse.oracle import assert_right, layer


@pytest.fixture
def on_emulator(emulated, monkeypatch):
    """Chunks are so short that a row of a few dozen entries takes every stage."""
    monkeypatch.setattr(executable, "choose_backend", lambda *arguments: emulated)
    monkeypatch.setattr(steps, "open_gpu", lambda _: emulated._device)
    for module in cuda, cuda_check:
        monkeypatch.setattr(module, "address_of", lambda array: array.ctypes.data)
    for name, value in {"_CHUNK": 4, "_RUN": 2}.items():
        monkeypatch.setattr(cuda, name, value)
    return emulated


@pytest.mark.parametrize(
    ("equation", "layout", "dtype", "semiring"),
    [("ij,jk->ik", "csc", "f4", "sum-product"), ("ij,ik,jk->ij", "csr", "f8", "log")],
)
def test_a_gather_gives_the_sum_of_its_terms(equation, layout, dtype, semiring, on_emulator):
    sizes = {"i": 5, "j": 400, "k": 12}
    operands = layer(np.random.default_rng(0), equation, layout, dtype, sizes, share=0.08)
    assert_right(equation, operands, semiring)
    assert any("#define MOVES" in text for text in on_emulator.driver.launched)


def test_the_check_finds_an_index_or_a_pointer_out_of_range(on_emulator):
    a = sp.csr_array(np.triu(np.ones((30, 30))))
    entries = Entries(a.shape, a.data, (a.indptr, a.indices), 0)
    assert cuda_check.are_in_range(entries, on_emulator._device)
    for array, at, value in (a.indices, 400, 30), (a.indices, 0, -1), (a.indptr, 9, 0):
        array[at], kept = value, array[at]
        assert not cuda_check.are_in_range(entries, on_emulator._device)
        array[at] = kept


def test_a_recurring_call_queues_kernels_that_never_use_a_wrong_index(on_emulator):
    a, x = layer(np.random.default_rng(1), "ij,jk->ik", "csr", "f4", {"i": 5, "j": 400, "k": 12})
    assert_right("ij,jk->ik", [a, x])
    for array in a.indices, a.indptr:
        array[2], kept = 2**31 - 1, array[2]
        before = len(on_emulator.driver.launched)
        with pytest.raises(einfold.IndexingError):
            einfold.einsum("ij,jk->ik", a, x, semiring="sum-product")
        assert any("#define MOVES" in text for text in on_emulator.driver.launched[before:])
        array[2] = kept
        assert_right("ij,jk->ik", [a, x])
