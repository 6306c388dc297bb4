"""The kernels compile for every generation of GPU, with the NVRTC that is installed.

By default each generation takes one kernel of each kind in one dtype, and only the oldest takes the
kernels that are generated from a call. With `ALL_KERNELS=1` each takes all kinds, in more dtypes.
"""

import os

import numpy as np
import pytest

import einfold
from einfold.executor.cuda import compiler, source
from einfold.executor.cuda.specialised import step_source
from einfold.planner.cuda.cost import H100
from einfold.planner.cuda.loops import Loop
from einfold.planner.cuda.nest import nest_of
from einfold.planner.cuda.specialise import priced
from einfold.planner.cuda.types import Types, number_of
from einfold.planner.semiring import SEMIRINGS
from tests.adapters.sparse.oracle import layer
from tests.executor.cuda.networks import in_turn
from tests.executor.cuda.test_programs import on_the_emulator
from tests.executor.cuda.test_sparse import on_emulator
from tests.oracle import BFLOAT16, DTYPES

__all__ = ["on_emulator"]

pytestmark = pytest.mark.usefixtures("nvrtc")
TAKES_ALL = bool(os.environ.get("ALL_KERNELS"))
PRODUCT = (Loop(20_000, 64, 0, 1), Loop(48, 0, 1, 20_000), Loop(64, 1, 48, 0))
EVERY_FAMILY = [(dtype, "sum-product") for dtype in DTYPES]
EVERY_FAMILY += [(dtype, name) for dtype in ("f2", "f4", "f8") for name in list(SEMIRINGS)[1:]]
SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 9): 99, (10, 0): 227}


def gpu_of(capability):
    return H100._replace(capability=capability, shared_bytes=SHARED_KIB[capability] * 1024)


def compile_one_of_each_kind(sources, gpu):
    for each in {each.template: each for each in sources if each}.values():
        assert each.shared_bytes <= gpu.shared_bytes
        assert compiler.compile_source(each, gpu.capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("capability", "dtype"), list(zip(SHARED_KIB, ["f2", BFLOAT16, "c8", "f8"])), ids=str
)
def test_the_kernels_of_a_step_compile(capability, dtype):
    gpu = gpu_of(capability)
    for given, semiring in EVERY_FAMILY if TAKES_ALL else [(dtype, "sum-product")]:
        stored = number_of(np.dtype(given))
        types = Types(stored.working, *[stored] * 3, SEMIRINGS[semiring], stored.real_bytes == 2)
        sources = [
            *source.family_sources(source.family_of(types, False), gpu),
            source.repair_source(source.family_of(types, True)) if stored.is_inexact else None,
            source.rescale_source(stored.working.real_bytes) if stored.is_inexact else None,
            *map(step_source, dict(priced(nest_of(PRODUCT, types), 1, gpu, 9)).values()),
        ]
        compile_one_of_each_kind(sources, gpu)


@pytest.mark.parametrize("dtype", ["f4", "f8"][: 2 if TAKES_ALL else 1])
@pytest.mark.parametrize("capability", list(SHARED_KIB)[: 4 if TAKES_ALL else 1], ids=str)
def test_the_kernels_of_chains_programs_and_sparse_operands_compile(
    on_emulator, monkeypatch, capability, dtype
):
    gpu = on_emulator._device.gpu = gpu_of(capability)
    sources, emulate, rng = [], compiler.compile_source, np.random.default_rng(0)
    monkeypatch.setattr(
        compiler, "compile_source", lambda *given: sources.append(given[0]) or emulate(*given)
    )
    gates = [(2**20, 4, 4), (4, 4), (4, 4)]
    einfold.compile("nab,ac,bd->ncd", *gates, dtypes=dtype, optimize=in_turn(2))
    x = np.ones((5, 7), dtype)
    on_the_emulator(on_emulator, lambda x: (np.exp(x[1:]) + 1, (x * x + x).sum(0)), x)(x)
    for equation in ("ij,jk->ik", "ij,ik,jk->ij"):
        einfold.einsum(equation, *layer(rng, equation, "csr", dtype, {"i": 5, "j": 40, "k": 12}))
    on_emulator.close()
    monkeypatch.undo()
    wanted = {"fused.cu", "elementwise.cu", "reduction.cu"}
    wanted |= {f"sparse_{kind}.cu" for kind in ("rows", "dots", "check")}
    assert wanted <= {each.template for each in sources}
    compile_one_of_each_kind([each for each in sources if each.template in wanted], gpu)
