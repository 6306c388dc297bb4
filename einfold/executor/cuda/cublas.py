"""Matrix products by cuBLAS, on a handle of einfold's own."""

from collections.abc import Callable
from ctypes import byref, c_longlong, c_size_t, c_void_p
from threading import Lock

import numpy as np

from einfold.errors import DeviceError, OutOfMemoryError
from einfold.executor.cuda.context import Context
from einfold.executor.cuda.factors import FACTOR_BYTES, pack_factors
from einfold.executor.cuda.libraries import toolkit
from einfold.lazy import lazy
from einfold.planner.cuda.gemm import SCRATCH_BYTES, Gemm, rate_class
from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT

# From library_types.h and cublas_api.h.
_DATA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "complex64": 4,
    "complex128": 5,
    "bfloat16": 14,
}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_ALLOC_FAILED = 3

Product = Callable[[int, bytes, int, int, int, int], None]
"""It takes a stream, the call's packed factors, and the addresses of both inputs, the result and
scratch space."""


class Cublas:
    """One GPU's handle. Its stream and scratch space are state, so calls take turns."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = Lock()

    def product(self, kernel: Gemm) -> Product:
        library, lock, types = toolkit("cublas"), self._lock, kernel.types
        with lock:
            handle = self._handle
        # cuBLAS's result has neighbouring rows. For any other, multiply the transposes.
        swapped = kernel.rows.result != 1
        first, second = (RIGHT, LEFT) if swapped else (LEFT, RIGHT)
        rows, columns = (kernel.columns, kernel.rows) if swapped else (kernel.rows, kernel.columns)
        terms, batch = kernel.terms, kernel.batch
        transposes = (rows[first] != 1, terms[second] != 1)
        plain = pack_factors(np.array([1, 0], types.value.name))
        head = (handle, *map(int, transposes), rows.size, columns.size, terms.size)
        first_form: tuple[object, ...]
        second_form: tuple[object, ...]
        result_form: tuple[object, ...]
        tail: tuple[int, ...]
        input_type = _DATA_TYPES[types.left.name]
        first_form = (input_type, (rows if transposes[0] else terms)[first])
        second_form = (input_type, (terms if transposes[1] else columns)[second])
        result_form = (_DATA_TYPES[types.result.name], columns.result)
        compute = _COMPUTE_64F if types.value.real_bytes == 8 else _COMPUTE_32F
        tail = (
            _COMPUTE_32F_FAST_TF32 if rate_class(types) == "tf32" else compute,
            _DEFAULT_ALGORITHM,
        )
        function = library.cublasGemmEx
        if batch.size > 1:
            function, tail = library.cublasGemmStridedBatchedEx, (batch.size, *tail)
            first_form += (c_longlong(batch[first]),)
            second_form += (c_longlong(batch[second]),)
            result_form += (c_longlong(batch[RESULT]),)

        def multiply(
            stream: int, factors: bytes, left: int, right: int, result: int, scratch: int
        ) -> None:
            alpha = factors if types.is_scaled else plain
            beta = alpha[FACTOR_BYTES:]
            a, b = (right, left) if swapped else (left, right)
            with lock:
                _check(
                    library.cublasSetStream_v2(handle, c_void_p(stream))
                    or library.cublasSetWorkspace_v2(
                        handle, c_void_p(scratch), c_size_t(SCRATCH_BYTES)
                    )
                    or function(
                        *(*head, alpha, c_void_p(a), *first_form, c_void_p(b), *second_form, beta),
                        *(c_void_p(result), *result_form, *tail),
                    )
                )

        return multiply

    @lazy
    def _handle(self) -> c_void_p:
        library, handle = toolkit("cublas"), c_void_p()
        with self._context.outside_capture():
            _check(library.cublasCreate_v2(byref(handle)))
        _check(library.cublasSetMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION))
        return handle


def _check(status: int) -> None:
    if status == _ALLOC_FAILED:
        raise OutOfMemoryError("out of memory: cuBLAS could not allocate on the GPU")
    if status:
        raise DeviceError(f"cuBLAS failed with status {status}")
