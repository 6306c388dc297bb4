"""What a run of the suite sets up so as not to waste its cores."""

import compileall
import gc
import os
from pathlib import Path

import pytest

from einfold.executor.host import instruction_set
from einfold.native.store import ObjectFile

# Idle threads of OpenBLAS and OpenMP would spin, on cores that other tests are waiting for. These
# reach the processes that start from here on, pytest's workers among them.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

_OBJECTS_PER_COLLECTION = 50_000


def pytest_sessionstart(session):
    if hasattr(session.config, "workerinput"):
        return
    # Where Python writes no bytecode, each server and script would compile the package again.
    compileall.compile_dir(Path(__file__).parents[1] / "einfold", quiet=2)
    if session.config.getoption("numprocesses", None):
        build_ahead()


def build_ahead():
    """Every worker needs these first. Otherwise each would wait while another builds one."""
    modules = ("einfold.executor.cpu.planning", "einfold.planner.order.entries")
    files = [ObjectFile("einfold.native.compiler.build", (module,)) for module in modules]
    for dtype in ("float64", "float32", "int64"):
        family = instruction_set().name, dtype, "sum-product", "0"
        files.append(ObjectFile("einfold.executor.cpu.kernels.build", family))
    for file in files:
        if not file.stored():
            file.build_in_background()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that the tests import make a million objects, none of which is garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        gc.enable()
