"""A program's fused kernels and its graph, on the emulator and through NVIDIA's compiler."""

from copy import copy
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold
from einfold.executor.cuda.compiler import compile_source
from einfold.executor.cuda.programs import expressions
from einfold.executor.cuda.programs.runner import GpuFuser
from einfold.executor.cuda.source import Source
from einfold.planner.dtypes import read_dtype
from einfold.planner.graphs.operations import Access
from einfold.program.fusion.runs import Setting, fused
from einfold.program.planning import planned
from einfold.program.primitive import PRIMITIVES
from tests.executor.cuda.emulator import DeviceArray, Memory
from tests.program.test_fusion import check_every_elementwise_function, sums_of_chains


class Pool:
    """As CuPy's allocator does, it hands out a block again, here once `free` has been called."""

    def __init__(self, driver):
        self._driver, self._blocks, self._next = driver, [], 0

    def allocate(self, nbytes):
        if self._next == len(self._blocks):
            self._blocks.append(Memory(self._driver, nbytes))
        self._next += 1
        return Pointer(self._blocks[self._next - 1], 0)

    def free(self):
        self._next = 0
        for block in self._blocks:
            np.asarray(block)[:] = 0xFF


class Pointer:
    def __init__(self, block, offset):
        self._block, self.ptr = block, block.ptr + offset
        self.__array_interface__ = np.asarray(block)[offset:].__array_interface__

    def __add__(self, offset):
        return Pointer(self._block, offset)


def on_the_emulator(emulated, function, *arrays):
    """A function of NumPy arrays, which must keep their addresses for a graph to be replayed."""
    graph, constants, _, _ = einfold.Program.trace(function, *arrays)._recording
    device, pool = emulated._device, Pool(emulated.driver)
    device.allocate = pool.allocate
    backend = copy(emulated)
    backend.load = super(type(emulated), emulated).load
    constants = [x if x.size == 1 else DeviceArray.of(x) for x in constants]
    run = fused(planned(graph, {}), Setting(GpuFuser(backend, device), constants))

    def call(*given):
        pool.free()
        return [x.as_numpy() for x in run(*map(DeviceArray.of, given))]

    return call


def test_a_program_is_replayed_as_one_graph(emulated):
    mask = np.tri(7)

    def function(q, k):
        scores = np.where(mask > 0, einfold.einsum("hqd,hkd->hqk", q, k) / 3, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.tanh(q) - 2 * (weights / weights.sum(-1, keepdims=True)) @ k
        return mixed, np.concatenate([q[0, ::-1].T, k[1].T]), q.min()

    q, k = arrays = np.zeros((2, 3, 7, 5))
    call = on_the_emulator(emulated, function, q, k)
    for seed in range(4):
        arrays[...] = np.random.default_rng(seed).normal(size=arrays.shape)
        for got, want in zip(call(q, k), function(q, k), strict=True):
            assert_allclose(got, want, 1e-12)
    assert emulated.driver.graph_launches == 3


def test_a_sum_joins_the_chain_that_makes_its_terms(emulated):
    rng = np.random.default_rng(0)
    for shape in ((3, 9001), (301, 43)):
        x, y = rng.normal(size=70), rng.normal(size=shape)
        before = emulated.driver.used_bytes
        call = on_the_emulator(emulated, sums_of_chains, x, y)
        for got, want in zip(call(x, y), sums_of_chains(x, y), strict=True):
            assert_allclose(got, want, 1e-9, 1e-9)
        assert emulated.driver.used_bytes - before < y.nbytes


@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_every_elementwise_function_at_its_edges(dtype, emulated):
    def run(function, *arrays):
        return on_the_emulator(emulated, function, *arrays)(*arrays)

    check_every_elementwise_function(dtype, run)


def test_every_expression_compiles(nvrtc):
    """Each value is stored, so that the optimiser works on it too."""
    steps = []
    ufuncs = [getattr(kind, "ufunc", None) for kind in PRIMITIVES.values()]
    for dtype in map(read_dtype, ("?", "i1", "u8", "f2", "bfloat16", "f4", "f8", "c8")):
        x, truth = (Access(0, 0, (), each) for each in (dtype, np.dtype(bool)))
        names = {truth: "*(bool*)at", x: f"*({expressions.TYPES[dtype.name]}*)at"}
        cases = [("where", x, [truth, x, x])]
        cases += [("cast", truth, [x]), ("cast", x, [truth])] * (dtype.kind != "c")
        cases += [(f"dequantize{n}", x, [truth, truth, x, x]) for n in (8, 4) if dtype == "f4"]
        for ufunc in [*filter(None, ufuncs), SimpleNamespace(__name__="erf", nin=1)]:
            if expressions.has_expression(ufunc, (dtype,) * (ufunc.nin + 1)):
                cases.append((ufunc.__name__, x, [x] * ufunc.nin))
        steps += [
            f"{{ {expressions.definition('y', *case, names)} *(decltype(y)*)(at += 16) = y; }}"
            for case in cases
        ]
    text = f"{expressions.HELPERS} KERNEL(1, 1) every(char* at) {{ {' '.join(steps)} }}"
    text += "constexpr int ADDRESSES = 1, THREADS = 1;"
    assert compile_source(Source("addresses.cu", text), (9, 0))
