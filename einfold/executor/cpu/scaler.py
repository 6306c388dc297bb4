"""The `Scaler` of the CPU. NumPy would take longer over a small tensor than its step did."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.cpu.loader import runtime
from einfold.executor.host import instruction_set
from einfold.lazy import loading
from einfold.native.library import LinkedCode
from einfold.native.store import ObjectFile
from einfold.planner.dtypes import DType

_LEAST_WITHOUT_GIL = 2**16  # Numbers. Getting the lock back can take longer than fewer do.


class _Kernels(NamedTuple):
    are_dense: Callable[..., int]
    with_gil: Callable[..., int]
    without_gil: Callable[..., int]
    real: DType


class CpuScaler:
    def __init__(self, dtype: DType, count: int) -> None:
        self._kernels = _kernels(dtype)
        self._found, self._count = np.empty(count, self._kernels.real), 0

    def rescale(self, array: Array, ceiling: int) -> None:
        self._rows((), array, 1, ceiling)

    def copy_rows(self, sources: Sequence[Array], matrix: Array) -> None:
        if not self._kernels.are_dense(sources := tuple(sources), matrix):
            np.concatenate(sources, None, matrix.reshape(-1), casting="unsafe")
            sources = ()
        self._rows(sources, matrix, len(matrix), 0)

    def largest(self) -> Array:
        return self._found[: self._count]

    def _rows(self, sources: tuple[Array, ...], matrix: Array, rows: int, ceiling: int) -> None:
        kernels, numbers = self._kernels, matrix.nbytes // self._found.itemsize
        run = kernels.with_gil if numbers < _LEAST_WITHOUT_GIL else kernels.without_gil
        run(sources, matrix, self._found, self._count, rows, numbers // rows, ceiling)
        self._count += rows


@cache
def _kernels(dtype: DType) -> _Kernels:
    runtime()  # It checks the layout of arrays, and names their type to the linker.
    real, objects = np.finfo(dtype).dtype, [ctypes.py_object] * 3
    file = ObjectFile(
        "einfold.executor.cpu.kernels.rescale", (instruction_set().name, str(real.itemsize))
    )
    code = file.wait()
    with loading():
        address = LinkedCode(code).address
    word = ctypes.c_int64
    rescale = (
        prototype(word, *objects, *[word] * 4)(address("rescale_rows"))
        for prototype in (ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE)
    )
    are_dense = ctypes.PYFUNCTYPE(word, *objects[:2])(address("are_dense"))
    return _Kernels(are_dense, next(rescale), next(rescale), real)
