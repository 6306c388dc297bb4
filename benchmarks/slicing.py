"""Measured memory against the limit, and what slicing costs: `python -m benchmarks.slicing`.

On the CPU, memory is the rise in a new process's peak resident size, less the result, which needs
Linux. With `--backend cuda` it is the size that an empty CuPy pool grows to.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np

import einfold
from benchmarks.measure import memory_field, reset_peak_memory
from benchmarks.report import duration, table
from einfold.planner.render import count_chunks, format_bytes

_CLIQUE = "ab,ac,ad,bc,bd,cd->"
_MIB = 2**20
_ROUNDS = 3
_WARM_UP_SECONDS = 1  # A GPU compiles kernels for chunks at odd addresses in the background.


class Case(NamedTuple):
    name: str
    equation: str
    shapes: list[tuple[int, ...]]
    limit: int
    dtypes: tuple[str, ...] = ("float64",)
    """Repeated along the operands."""


def lattice(side: int, bond: int) -> tuple[str, list[tuple[int, ...]]]:
    """A closed square network, whose slices must repeat some work."""
    terms = {(x, y): [] for x in range(side) for y in range(side)}
    for x, y in terms:
        for kind, other in (("h", (x + 1, y)), ("v", (x, y + 1))):
            if other in terms:
                for place in ((x, y), other):
                    terms[place].append(f"[{kind}{x}_{y}]")
    return ",".join(map("".join, terms.values())) + "->", [(bond,) * len(t) for t in terms.values()]


def cases(on_gpu: bool) -> list[Case]:
    n, limit = (2, 64 * _MIB) if on_gpu else (1, 16 * _MIB)
    orbitals, square = 96 if on_gpu else 64, (3001 * n,) * 2
    transform = [(orbitals,) * rank for rank in (2, 2, 4, 2, 2)]
    return [
        Case("Clique of matrices", _CLIQUE, [(300 * n,) * 2] * 6, limit if on_gpu else limit // 8),
        Case("Matrix chain", "ij,jk,kl->il", [square] * 3, limit),
        Case("Four-index transform", "pi,qj,ijkl,rk,sl->pqrs", transform, 2 * limit),
        Case("6×6 lattice", *lattice(6, 12), 26 * _MIB if on_gpu else 16 * _MIB),
        *[Case("The same of bond 16", *lattice(6, 16), 100 * _MIB)] * on_gpu,
        Case("Product of mixed dtypes", "ij,jk->ik", [square] * 2, limit, ("float32", "float64")),
    ]


def measure(case: Case, backend: str) -> list[str]:
    rng = np.random.default_rng(0)
    operands = [
        rng.random(shape, case.dtypes[at % len(case.dtypes)])
        for at, shape in enumerate(case.shapes)
    ]
    if backend == "cuda":
        import cupy

        operands = list(map(cupy.asarray, operands))
    sliced = einfold.compile(case.equation, *operands, backend=backend, memory_limit=case.limit)
    used = (_pool_growth if backend == "cuda" else _resident_growth)(sliced, operands)
    whole = einfold.compile(case.equation, *operands, backend=backend)
    deadline = time.perf_counter() + _WARM_UP_SECONDS * (backend == "cuda")
    while time.perf_counter() < deadline:
        _seconds(sliced, operands)
    rounds = [[_seconds(each, operands) for each in (sliced, whole)] for _ in range(_ROUNDS)]
    seconds, whole_seconds = map(min, zip(*rounds))
    return [
        case.name,
        format_bytes(whole.plan.peak_bytes),
        format_bytes(case.limit),
        f"{used / case.limit:.0%}",
        f"{count_chunks(sliced.plan.to_dict()):,}",
        f"{sliced.plan.executed_multiply_adds / whole.plan.multiply_adds:.2f}",
        f"{seconds / whole_seconds:.2f}",
    ]


def _resident_growth(contraction: einfold.Contraction, operands: list) -> int:
    before = reset_peak_memory()
    result = contraction(*operands)
    return memory_field("VmHWM") - before - result.nbytes


def _pool_growth(contraction: einfold.Contraction, operands: list) -> int:
    import cupy

    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        result = contraction(*operands)
    return pool.total_bytes() - result.nbytes


def _seconds(contraction: einfold.Contraction, operands: list) -> float:
    start = time.perf_counter()
    result = contraction(*operands)
    result[(0,) * result.ndim].item()  # Waits for a GPU.
    return time.perf_counter() - start


def time_per_chunk(backend: str) -> str:
    operands = [np.ones((8, 8))] * 6
    contraction = einfold.compile(_CLIQUE, *operands, backend=backend, max_size=1)
    seconds = min(_seconds(contraction, operands) for _ in range(_ROUNDS))
    return f"A chunk of five scalar steps takes {duration(seconds / contraction.plan.slice_count)}."


def main(backend: str) -> None:
    spawning = {"mp_context": get_context("spawn"), "max_tasks_per_child": 1}
    with nullcontext() if backend == "cuda" else ProcessPoolExecutor(1, **spawning) as processes:
        every = cases(backend == "cuda")
        rows = list((processes.map if processes else map)(measure, every, [backend] * len(every)))
    heads = ["Case", "Unsliced", "Limit", "Measured", "Chunks", "Multiply-adds", "Time"]
    print(table(heads, rows), time_per_chunk(backend), sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "numpy", "cuda"], default="cpu")
    main(parser.parse_args().backend)
