"""How einfold behaves in a program: start-up, the cost of a small call, other dtypes, memory."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from functools import partial
from statistics import median

import numpy as np

import einfold
from benchmarks.measure import operands_for
from benchmarks.report import duration, table
from benchmarks.suites import load

_SCRIPT = "import numpy, einfold; a = numpy.ones(({0}, {0})); einfold.einsum('ij,jk', a, a)"
_AWAIT_BUILDS = "; import time; time.sleep(20)"  # They run in the background.
_STARTS = 15


def start_up() -> str:
    """Whole scripts, run in turn, beside one that only imports NumPy."""
    compileall.compile_dir(einfold.__path__[0], quiet=1)  # As installing it does.
    with tempfile.TemporaryDirectory() as cache:

        def run(script: str) -> float:
            start = time.perf_counter()
            environment = {**os.environ, "EINFOLD_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", script], env=environment, check=True)
            return time.perf_counter() - start

        building = run(_SCRIPT.format(8))
        run(_SCRIPT.format(8) + _AWAIT_BUILDS)
        scripts = {
            "Import NumPy": "import numpy",
            "Import einfold too, and multiply 8×8 matrices": _SCRIPT.format(8),
            "The same with 100×100 matrices": _SCRIPT.format(100),
        }
        rounds = [list(map(run, scripts.values())) for _ in range(_STARTS)]
    times = dict(zip(scripts, map(median, zip(*rounds))))
    times["8×8 matrices, the first time on a machine"] = building
    rows = ([name, duration(t), f"{t / times['Import NumPy']:.2f}"] for name, t in times.items())
    return table(["Script", "Time", "Ratio"], rows)


def small_calls() -> str:
    a, b = np.ones((3, 3)), np.ones(3)
    single, contraction = a.astype(np.float32), einfold.compile("ij,j->i", a, b)
    calls = {
        "A matrix times a vector": lambda m: m.einsum("ij,j->i", a, b),
        "The same, by a `Contraction`": lambda m: (
            np.einsum("ij,j->i", a, b) if m is np else contraction(a, b)
        ),
        "The same, with a float32 matrix": lambda m: m.einsum("ij,j->i", single, b),
        "A matrix times a Python number": lambda m: m.einsum("ij,->ij", a, 2.0),
        "A transpose": lambda m: m.einsum("ij->ji", a),
        "A diagonal": lambda m: m.einsum("ii->i", a),
        "`tensordot`": lambda m: m.tensordot(a, a, 1),
    }
    rows = []
    for name, call in calls.items():
        theirs, ours = (
            min(timeit.repeat(partial(call, m), number=2000, repeat=9)) / 2000
            for m in (np, einfold)
        )
        rows.append([name, duration(theirs), duration(ours), f"{ours / theirs:.2f}"])
    return table(["Call", "NumPy", "einfold", "Ratio"], rows)


def dtypes() -> str:
    """A 400×400 matrix product beside the better of NumPy's `einsum` and `matmul`."""
    rows = []
    for dtype in (
        "bool",
        "int8",
        "int32",
        "int64",
        "float16",
        "float32",
        "complex64",
        "complex128",
    ):
        a = (np.random.default_rng(0).random((400, 400)) < 0.05).astype(dtype)
        calls = [
            partial(f, a, a)
            for f in (partial(einfold.einsum, "ij,jk"), partial(np.einsum, "ij,jk"), np.matmul)
        ]
        time.sleep(0.3)  # BLAS's threads spin for a while after its last call.
        ours, *theirs = (min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
        rows.append([dtype, duration(ours), f"{min(theirs) / ours:.1f}"])
    return table(["dtype", "einfold's time", "Speed over NumPy"], rows)


def planned_memory() -> str:
    """`peak_bytes` beside the memory allocated. Smallest first, since a workspace is kept."""
    plans = []
    for case in (case for suite in ("apps", "reported", "networks") for case in load(suite)):
        arrays = operands_for(case)
        contraction = einfold.compile(case.equation, *arrays, optimize=case.path or "auto")
        if contraction.plan.peak_bytes > 2**23:
            plans.append((contraction.plan.peak_bytes, case.id, contraction, arrays))
    rows = []
    for planned, name, contraction, arrays in sorted(plans, key=lambda plan: plan[0]):
        tracemalloc.start()
        result = contraction(*arrays)
        measured = tracemalloc.get_traced_memory()[1] - result.nbytes
        tracemalloc.stop()
        rows.append([name, f"{planned / 2**20:.1f} MiB", f"{measured / planned:.2f}"])
    return table(["Case", "`peak_bytes`", "Measured over planned"], rows)
