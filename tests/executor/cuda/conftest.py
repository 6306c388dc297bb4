import shutil

import pytest

from einfold.engine import ordering
from tests.executor.cuda.emulator import EmulatedBackend


@pytest.fixture
def emulated(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    backend = EmulatedBackend(monkeypatch)
    monkeypatch.setattr(ordering, "choose_backend", lambda *arguments: backend)
    return backend
