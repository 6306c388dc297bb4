import signal
import sys
from typing import NamedTuple

import numpy as np
import pytest

from einfold.cli import main
from tests.serving import start_server

__all__ = ["start_server"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `einfold` in a folder that holds a.npy and b.npy."""
    monkeypatch.chdir(tmp_path)
    for name in ("EINFOLD_TOKEN", "EINFOLD_SERVER"):
        monkeypatch.delenv(name, raising=False)
    np.save("a.npy", np.arange(72.0).reshape(9, 8))
    np.save("b.npy", np.arange(56.0).reshape(7, 8).T)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["einfold", *words])
        with pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code or 0, *capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
