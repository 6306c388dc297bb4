"""What calls keep on a GPU, and running out."""

import gc

import numpy as np
import pytest

import einfold
from tests.executor.cuda.networks import chain

pytestmark = pytest.mark.gpu
OUTER_FIRST = [(0, 1), (0, 2), (0, 1)]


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
