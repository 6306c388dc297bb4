import os
import random
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

import einfold
from einfold.engine import ordering, template
from einfold.executor.cuda import compiler, launches, runner
from einfold.planner.cuda import gemm
from einfold.planner.cuda import general as rule
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.fused import Fused
from einfold.planner.cuda.general import is_product
from einfold.planner.cuda.specialise import priced
from einfold.planner.cuda.tiled import Tiled
from tests.executor.cuda.emulator import EmulatedBackend


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    if not shutil.which("g++") or not (find_spec("cuda") and find_spec("cuda.bindings")):
        give_up = pytest.fail if os.environ.get("REQUIRE_EMULATOR") else pytest.skip
        give_up("needs g++ and cuda-bindings")
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    einfold.release_memory()  # A cached executable would belong to another backend.
    backend = EmulatedBackend(monkeypatch)
    monkeypatch.setattr(ordering, "choose_backend", lambda *arguments: backend)
    monkeypatch.setattr(template, "direct_path", lambda *arguments: None)  # That is the CPU's.
    yield backend
    backend.close()


@pytest.fixture
def nvrtc():
    try:
        compiler.toolkit("nvrtc")
    except (ImportError, einfold.DeviceError):
        (pytest.fail if os.environ.get("REQUIRE_EMULATOR") else pytest.skip)("needs NVRTC")


@pytest.fixture
def general(monkeypatch):
    """Even `compile` keeps the general kernels, which saves compiling one for each step."""
    monkeypatch.setattr(runner, "specialise", lambda kernel, *_: kernel)


@pytest.fixture
def force(emulated, monkeypatch):
    """A function that gives every step that can take it a random kernel of one template."""

    def force(template, seed, splits=None, is_wanted=lambda kernel: True):
        rng = random.Random(seed)

        def choose(nest, gpu):
            shapes = rule.tile_shapes(nest.types, gpu)
            tile = shapes[seed % len(shapes)] if "tiled" in template and is_product(nest) else None
            return rule.Choice(1e9, tile, (splits or rng.choice([1, 3])) if nest.types.right else 1)

        def specialise(kernel, gpu, pause):
            found = [n for _, n in priced(kernel.nest, kernel.choice.splits, gpu, np.inf)]
            kind = {"direct.cu": Direct, "tiled.cu": Tiled, "fused.cu": Fused}.get(template, ())
            is_meant = kernel.nest.types.right or kind is Fused
            wanted = [n for n in found if isinstance(n, kind) and is_meant and is_wanted(n)]
            return rng.choice(wanted or [kernel])

        monkeypatch.setattr(rule, "_LEAST_TILED_TERMS", 0)
        monkeypatch.setattr(rule, "choose", choose)
        monkeypatch.setattr(runner, "specialise", specialise)
        monkeypatch.setattr(runner, "_RECURRING_MICROSECONDS", 0)
        monkeypatch.setattr(launches, "_MOST_SIMPLE_TERMS", 0)
        monkeypatch.setattr(gemm, "_LEAST_TERMS", 0 if template == "cuBLAS" else np.inf)
        monkeypatch.setattr(gemm, "_LEAST_SIDE", 2)
        einfold.release_memory()

    return force
