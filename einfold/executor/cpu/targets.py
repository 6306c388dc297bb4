"""From the dtypes of a direct call to the dtype of its result, and to what it is planned for."""

import sys
from contextlib import suppress

import numpy as np

from einfold.errors import DTypeError
from einfold.executor.cpu.backend import CpuBackend
from einfold.executor.cpu.internals import dtype_code
from einfold.executor.cpu.loader import KernelTable, kernel_table
from einfold.executor.cpu.numbering import Family, read_promotion, storage_of
from einfold.executor.cpu.plans import DirectTarget, Signature
from einfold.executor.host import cache_bytes, instruction_set, worker_count
from einfold.planner.cpu.machine import machine_of
from einfold.planner.dtypes import DType, dtype_with_out, read_dtype, result_dtype, working_dtype
from einfold.planner.semiring import SUM_PRODUCT

_LARGEST_SHARE = 16  # A tensor of more than memory over this may have to be sliced.


def target_of(promotion: int, call: Signature) -> tuple[DirectTarget, DType, KernelTable] | None:
    """None unless the kernels can read every operand, and write the result, in place."""
    given = [_dtype_of(each.dtype_code) for each in call.operands]
    dtypes = [dtype for dtype in given if dtype is not None]
    out = None if call.out is None else _dtype_of(call.out.dtype_code)
    if not dtypes or len(dtypes) < len(given) or (call.out is None) != (out is None):
        return None
    dtype, casting = read_promotion(promotion)
    backend = CpuBackend()
    with suppress(DTypeError):  # The engine will raise it.
        if out is not None:
            dtype = dtype_with_out(dtypes, dtype, out, casting)
        dtype = result_dtype(dtypes, dtype, casting)
        if (out is None or out == dtype) and all(
            backend.converts(n, dtype) for n in (*dtypes, dtype)
        ):
            return _target([*dtypes, dtype if out is None else out])
    return None


def _target(dtypes: list[DType]) -> tuple[DirectTarget, DType, KernelTable]:
    family = Family(instruction_set(), working_dtype(dtypes[-1]), SUM_PRODUCT)
    kernels = kernel_table(family)
    target = DirectTarget(
        machine_of(*family, cache_bytes(), worker_count()),
        tuple(map(dtype_code, dtypes)),
        tuple(storage_of(dtype, family.dtype) for dtype in dtypes),
        kernels.address,
        CpuBackend.capacity // _LARGEST_SHARE,
    )
    return target, dtypes[-1], kernels


_by_code = {dtype_code(dtype): dtype for dtype in map(np.dtype, "?bBhHiIlLqQefdFD")}


def _dtype_of(code: int) -> DType | None:
    if code not in _by_code and "ml_dtypes" in sys.modules:
        _by_code[dtype_code(read_dtype("bfloat16"))] = read_dtype("bfloat16")
    return _by_code.get(code)
