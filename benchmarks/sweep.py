"""The contractions of two-site DMRG with growing bonds, on a GPU, from a new process.

`python -m benchmarks.sweep LIBRARY` prints the seconds from when CuPy has its GPU. They include
importing the library and loading its kernels.
"""

import sys
import time
from functools import partial
from importlib import import_module

import cupy


def contender(name):
    """A library's one-shot function, and how it takes CuPy's arrays."""
    module = import_module(name)
    if name == "cupy":
        return partial(module.einsum, optimize=("greedy", 2**40)), cupy.asarray
    if name == "torch":
        return module.einsum, module.from_dlpack
    return module.contract if name == "opt_einsum" else module.einsum, cupy.asarray


def sweep(einsum, wrap):
    """At each of 100 bond dimensions, twelve products with the effective Hamiltonian and one update
    of an environment."""

    def ones(*shape):
        return wrap(cupy.ones(shape))

    operator = ones(5, 5, 2, 2)
    for bond in range(4, 204, 2):
        left, right = ones(bond, 5, bond), ones(bond + 1, 5, bond + 1)
        site, pair = ones(bond, 2, bond + 1), ones(bond, 2, 2, bond + 1)
        for _ in range(12):
            einsum("awb,wvsp,vutq,cud,bpqd->astc", left, operator, operator, right, pair)
        einsum("awb,asc,wvsp,bpd->cvd", left, site, operator, site)


if __name__ == "__main__":
    cupy.ones(1).get()
    began = time.perf_counter()
    sweep(*contender(sys.argv[1]))
    cupy.cuda.runtime.deviceSynchronize()
    print(time.perf_counter() - began)
