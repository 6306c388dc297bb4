"""The time of `scaled_einsum` over that of `einsum`: `python -m benchmarks.scaled`."""

import argparse
import itertools
import time

import numpy as np

import einfold
from benchmarks.report import duration, table
from benchmarks.slicing import lattice
from examples.circuit_amplitude import as_network, random_circuit

_ROUNDS = 10
_WARM_UP_SECONDS = 1.5  # A GPU compiles a recurring call's kernels in the background.


def ising(side: int, beta: float, dtype: str = "f8") -> list:
    """The partition function of a square lattice, with a matrix on each bond."""
    bond = np.exp(beta * np.array([[1, -1], [-1, 1]])).astype(dtype)
    sites = list(itertools.product(range(side), repeat=2))
    pairs = [((y, x), to) for y, x in sites for to in ((y + 1, x), (y, x + 1)) if max(to) < side]
    return [*(each for pair in pairs for each in (bond, pair)), []]


def cases(on_gpu: bool) -> dict[str, tuple[list, dict]]:
    rng = np.random.default_rng(0)
    equation, shapes = lattice(6, 12)
    square = [equation, *map(rng.random, shapes)]
    gates = list(random_circuit(5, 6, 14 if on_gpu else 12, rng))
    circuit = [
        x.astype("c8") if isinstance(x, np.ndarray) else x for x in as_network(gates, [0] * 30)
    ]
    matrices = [rng.random((100, 100)) for _ in range(300)]
    chain = [each for at, matrix in enumerate(matrices) for each in (matrix, [at, at + 1])]
    small = lattice(16, 2)
    side = 26 if on_gpu else 20
    return {
        "16×16 Ising model": (ising(16, 2), {}),
        "16×16 lattice of bond 2": ([small[0], *map(rng.random, small[1])], {}),
        f"{side}×{side} Ising model": (ising(side, 2), {}),
        "The same in float32": (ising(side, 0.44, "f4"), {}),
        "6×6 lattice": (square, {}),
        "6×6 lattice, sliced": (square, {"memory_limit": "32MiB"}),
        "Circuit, complex64": (circuit, {}),
        "Product of two matrices": (["ij,jk->ik", *rng.random((2, 1000, 1000))], {}),
        "Chain of 300 small matrices": ([*chain, [0, 300]], {}),
    }


def measure(arguments: list, options: dict, backend: str) -> list[str]:
    if backend == "cuda":
        import cupy

        arguments = [cupy.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments]

    def seconds(function) -> float:
        start = time.perf_counter()
        result = function(*arguments, **options, backend=backend)
        result = result[0] if function is einfold.scaled_einsum else result
        result[(0,) * result.ndim].item()  # Waits for a GPU.
        return time.perf_counter() - start

    deadline = time.perf_counter() + _WARM_UP_SECONDS * (backend == "cuda")
    while time.perf_counter() < deadline:
        seconds(einfold.einsum), seconds(einfold.scaled_einsum)
    rounds = [list(map(seconds, (einfold.einsum, einfold.scaled_einsum))) for _ in range(_ROUNDS)]
    plain, scaled = map(min, zip(*rounds))
    return [duration(plain), f"{scaled / plain:.2f}"]


def main(backend: str) -> None:
    rows = [[name, *measure(*case, backend)] for name, case in cases(backend == "cuda").items()]
    print(table(["Case", "einsum", "scaled_einsum, as a ratio"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "numpy", "cuda"], default="cpu")
    main(parser.parse_args().backend)
