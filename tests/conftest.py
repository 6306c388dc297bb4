import os
from functools import cache
from pathlib import Path

import pytest

import einfold
from einfold.native.deferred import Deferred
from tests.warm_up import pytest_collection, pytest_sessionstart

__all__ = ["pytest_collection", "pytest_sessionstart"]

os.environ["PYSCF_CONFIG_FILE"] = str(Path(__file__).parent / "integrations/pyscf_settings.py")


def wait_for_machine_code(deferred):
    deferred.wait()
    return True


# Otherwise a new machine would build each kernel twice. Tests in subprocesses cover that state.
Deferred.request = wait_for_machine_code


@cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def two_cores(monkeypatch):
    """For tests of memory, since each worker has buffers of its own."""
    for module in ("backend", "targets"):
        monkeypatch.setattr(f"einfold.executor.cpu.{module}.worker_count", lambda: 2)
    einfold.release_memory()
    yield
    einfold.release_memory()
