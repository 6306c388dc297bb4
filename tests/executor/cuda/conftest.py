import os
import shutil

import pytest

import einfold
from einfold.engine import ordering, template
from einfold.executor.cuda import runner
from tests.executor.cuda.emulator import EmulatedBackend


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    if not shutil.which("g++"):
        (pytest.fail if os.environ.get("REQUIRE_EMULATOR") else pytest.skip)("needs g++")
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    einfold.release_memory()  # A cached executable would belong to another backend.
    backend = EmulatedBackend(monkeypatch)
    monkeypatch.setattr(ordering, "choose_backend", lambda *arguments: backend)
    monkeypatch.setattr(template, "direct_path", lambda *arguments: None)  # That is the CPU's.
    yield backend
    backend.close()


@pytest.fixture
def general(monkeypatch):
    """Even `compile` keeps the general kernels, which saves compiling one for each step."""
    monkeypatch.setattr(runner, "specialise", lambda kernel, *_: kernel)
