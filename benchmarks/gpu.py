"""What `python -m benchmarks --device gpu` measures besides the race.

`python -m benchmarks.gpu` prints only the figures for new shapes.
"""

import math
import os
import subprocess
import sys
import threading
import time
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean, median

import numpy as np

import einfold
from benchmarks.measure import operands_for
from benchmarks.report import Races, duration, table
from benchmarks.suites import load
from einfold.executor.cuda.first_plan import first_plan

_CALLS = 21
_SIDE = 4096
_QUBITS = 26


def sections(races: Races) -> dict[str, str]:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC would remember the race's kernels.
    import cupy

    return {
        "new shapes": new_shapes(cupy),
        "limits": limits(races, cupy),
        "dtypes": dtypes(cupy),
        "long sums": long_sums(cupy),
    }


def seconds(call, cupy, calls=_CALLS) -> float:
    """The median time from a call to the end of its work on the GPU."""
    times = []
    for _ in range(calls):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        call()
        cupy.cuda.runtime.deviceSynchronize()
        times.append(time.perf_counter() - start)
    return median(times)


def new_shapes(cupy) -> str:
    """One-shot calls on shapes that the process has not seen, once the general kernels exist."""
    from benchmarks.sweep import contender, sweep

    libraries = list(filter(find_spec, ("einfold", "cupy", "opt_einsum", "torch")))
    cases = [case for case in load("apps") if case.equation.isascii()]  # PyTorch needs that.
    first_plan.wait()
    rows = []
    for name in libraries:
        einsum, wrap = contender(name)

        def timed(case, einsum=einsum, wrap=wrap):
            arrays = map(wrap, operands_for(case, cupy))
            return seconds(partial(einsum, case.equation, *arrays), cupy, 1)

        for case in cases:
            timed(case)
        while any(thread.name.startswith("einfold-") for thread in threading.enumerate()):
            time.sleep(0.01)
        shrunk = [median(timed(_shrunk(case, by)) for by in range(1, 6)) for case in cases]
        times = geometric_mean(shrunk), seconds(partial(sweep, einsum, wrap), cupy, 1)
        cold = (
            "-" if name == "torch" else duration(_cold_sweep(name))
        )  # Importing it takes seconds.
        rows.append([name, *map(duration, times), cold])
    head = ["Library", "A call of `apps` on new sizes", "A sweep with growing bonds"]
    return table([*head, "The sweep in a new process"], rows)


def _shrunk(case, by):
    return case._replace(shapes=[[n - by * (n > 8) for n in shape] for shape in case.shapes])


def _cold_sweep(library) -> float:
    """The second of two processes, which finds the first one's kernels on disk."""
    command = [sys.executable, "-m", "benchmarks.sweep", library]
    return [float(subprocess.check_output(command)) for _ in range(2)][-1]


def limits(races: Races, cupy) -> str:
    """Each suite's time over its floor, which is the largest of three measured limits."""
    source, target = cupy.ones((2, 2**28), "f4")
    bandwidth = 2 * source.nbytes / seconds(partial(cupy.copyto, target, source), cupy)
    rates = {}
    for dtype in ("float32", "float64"):
        matrix = cupy.random.default_rng(0).random((2 * _SIDE, 2 * _SIDE), dtype)
        product = partial(cupy.matmul, matrix.T, matrix)
        rates[dtype] = matrix.shape[0] ** 3 / seconds(product, cupy, 5)
    empty = cupy.RawKernel('extern "C" __global__ void empty() {}', "empty")
    launch = seconds(partial(empty, (1,), (1,), ()), cupy, 501)

    def floor(case) -> float:
        dtype, shapes = np.dtype(case.dtype), list(map(tuple, case.shapes))
        plan = einfold.plan(case.equation, *shapes, optimize=case.path or "auto", backend="numpy")
        output = math.prod(case.sizes[label] for label in case.equation.partition("->")[2])
        nbytes = (sum(map(math.prod, shapes)) + output) * dtype.itemsize
        rate = rates[np.finfo(dtype).dtype.name] / (4 if dtype.kind == "c" else 1)
        return max(plan.multiply_adds / rate, nbytes / bandwidth, launch)

    rows = []
    for suite, outcomes in races.items():
        ratios = [outcome.rows["einfold"].seconds / floor(outcome.case) for outcome in outcomes]
        peers = [ratio * outcome.speed("einfold") for ratio, outcome in zip(ratios, outcomes)]
        rows.append([f"`{suite}`", *(f"{geometric_mean(each):.1f}" for each in (ratios, peers))])
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return (
        f"The {name} copied {bandwidth / 1e12:.2f} TB/s, multiplied matrices at "
        f"{2e-12 * rates['float32']:.0f} TFLOP/s in float32 and {2e-12 * rates['float64']:.0f} in "
        f"float64, and took {duration(launch)} to launch an empty kernel and wait for it.\n\n"
    ) + table(["Suite", "einfold's time over the floor", "The fastest peer's"], rows)


def dtypes(cupy) -> str:
    """Arithmetic's rate on a matrix product, and memory's on a gate applied to a state vector."""
    import ml_dtypes  # noqa: F401

    rng, rows = cupy.random.default_rng(0), []
    matrix = rng.standard_normal((_SIDE, _SIDE), "f4")
    state = rng.standard_normal((2**10, 2, 2**10, 2, 2 ** (_QUBITS - 22)), "f4")
    problems = {"ij,jk->ik": (matrix, matrix), "aibjc,klij->akblc": (state, state[:2, :, :2, :, 0])}
    for name in ("float16", "bfloat16", "tf32", "float32", "float64", "complex64", "complex128"):
        dtype, precision = ("float32", name) if name == "tf32" else (name, "highest")
        row = [name]
        for equation, operands in problems.items():
            arrays = [operand.astype(dtype, order="C") for operand in operands]
            ours = seconds(
                partial(einfold.compile(equation, *arrays, precision=precision), *arrays), cupy
            )
            if operands[0] is matrix:
                row.append(f"{2e-12 * _SIDE**3 * (4 if 'complex' in name else 1) / ours:.0f}")
            else:
                row.append(f"{2e-12 * arrays[0].nbytes / ours:.2f}")
            if find_spec("torch"):
                row.append(
                    f"{_torch_seconds(equation, operands, dtype, precision, cupy) / ours:.2f}"
                )
            else:
                row.append("-")
        rows.append(row)
    return table(["dtype", "Product, TFLOP/s", "Over PyTorch", "Gate, TB/s", "Over PyTorch"], rows)


def _torch_seconds(equation, operands, dtype, precision, cupy) -> float:
    import torch

    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    tensors = [torch.from_dlpack(each).to(getattr(torch, dtype)).contiguous() for each in operands]
    return seconds(partial(torch.einsum, equation, *tensors), cupy)


def long_sums(cupy) -> str:
    """Relative errors in float32, against the same numbers summed in float64."""
    rows, length = [], 50_000_000
    terms = {
        "Uniform in [0, 1)": np.random.default_rng(0).random(length, "f4"),
        "All 0.1": np.full(length, 0.1, "f4"),
    }
    for name, values in terms.items():
        sums = einfold.einsum("i->", cupy.asarray(values)).item(), float(values.sum())
        rows.append([name, *(f"{abs(each / values.sum(dtype='f8') - 1):.0e}" for each in sums)])
    return table(["50 million terms", "einfold's error", "`numpy.sum`'s"], rows)


if __name__ == "__main__":
    print(new_shapes(__import__("cupy")))
