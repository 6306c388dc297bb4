import shutil

import pytest

from einfold.api import blueprint
from tests.executor.cuda.emulator import EmulatedBackend


@pytest.fixture
def emulated(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    backend = EmulatedBackend(monkeypatch)
    monkeypatch.setattr(blueprint, "choose_backend", lambda *arguments: backend)
    return backend
