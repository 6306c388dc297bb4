"""The kernels compile for every generation of GPU, with the NVRTC that is installed.

Each case takes one kernel of each kind in one dtype. With `ALL_KERNELS=1` it takes every dtype.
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
from tests.oracle import BFLOAT16, DTYPES

PRODUCT = (Loop(20_000, 64, 0, 1), Loop(48, 0, 1, 20_000), Loop(64, 1, 48, 0))
EVERY_FAMILY = [(dtype, "sum-product") for dtype in DTYPES]
EVERY_FAMILY += [(dtype, name) for dtype in ("f2", "f4", "f8") for name in list(SEMIRINGS)[1:]]


@pytest.mark.parametrize(
    ("capability", "shared_kib", "dtype"),
    [((7, 5), 64, "f2"), ((8, 0), 163, BFLOAT16), ((8, 9), 99, "c8"), ((10, 0), 227, "f8")],
    ids=str,
)
def test_the_kernels_compile(capability, shared_kib, dtype):
    try:
        compiler.toolkit("nvrtc")
    except (ImportError, einfold.DeviceError):
        (pytest.fail if os.environ.get("REQUIRE_EMULATOR") else pytest.skip)("needs NVRTC")
    gpu = H100._replace(capability=capability, shared_bytes=shared_kib * 1024)
    takes_all = os.environ.get("ALL_KERNELS")
    for given, semiring in EVERY_FAMILY if takes_all else [(dtype, "sum-product")]:
        stored = number_of(np.dtype(given))
        types = Types(stored.working, *[stored] * 3, SEMIRINGS[semiring], stored.real_bytes == 2)
        sources = [
            *source.family_sources(source.family_of(types, False), gpu),
            source.repair_source(source.family_of(types, True)) if stored.is_inexact else None,
            source.rescale_source(max(stored.real_bytes, 4)),
            *map(step_source, dict(priced(nest_of(PRODUCT, types), 1, gpu, 9)).values()),
        ]
        for each in {each.template: each for each in sources if each}.values():
            assert each.shared_bytes <= gpu.shared_bytes
            assert compiler.compile_source(each, capability).startswith(b"\x7fELF")
