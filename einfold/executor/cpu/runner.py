"""A schedule bound to machine code."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.cpu.internals import dtype_code
from einfold.executor.cpu.loader import kernel_table, runtime
from einfold.executor.cpu.numbering import Family
from einfold.executor.cpu.planner import program_of
from einfold.executor.cpu.plans import (
    Layout,
    Signature,
    add_result_record,
    factor_parts,
    write_signature,
)
from einfold.executor.cpu.records import ADD, SCALE_AND_ADD, STORE, ResultRecord
from einfold.executor.interruption import look
from einfold.native.words import to_bytes
from einfold.planner.cpu.problem import CpuProblem


class CpuRunner:
    """Runs a whole schedule in one compiled call."""

    def __init__(self, problem: CpuProblem, family: Family) -> None:
        self._program = loaded_program(problem, family)
        self.nbytes = 2 * len(self._program)  # A fast path has a copy.
        self._is_scaled, self._factor_parts = problem.is_scaled, factor_parts(problem.machine)
        self._run = runtime().built_in("run", self._program)

    def run(self, operands: Sequence[Array], result: Array, factors: Array | None = None) -> None:
        look()  # The kernels do so only in a long run, and this may be one of many short ones.
        self._run(tuple(operands), result, b"" if factors is None else factors_record(factors))

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> FastPath:
        forms = (*operands, result)
        *inputs, made = layouts = [Layout(dtype_code(dtype), *axes) for *axes, dtype in forms]
        signature = write_signature(Signature(inputs, made if is_out else None, self._is_scaled))
        head = ResultRecord(len(result.shape), False, self._factor_parts)
        record = add_result_record([], head, layouts, [form.dtype.itemsize for form in forms])
        plan = self._program + to_bytes(record)
        closure = runtime().allocator, to_bytes(signature), plan, result.dtype, tuple(constants)
        return runtime().built_in("run_if_same", *closure)


def loaded_program(problem: CpuProblem, family: Family) -> bytes:
    """The problem's program, with the kernels that it calls made ready."""
    kernels = kernel_table(family)
    program: bytes = program_of(problem, kernels.address)
    storages = [problem.result_storage, *(operand.storage for operand in problem.operands)]
    kernels.load_for(program, [storage.conversion for storage in storages])
    return program


def signature_test(forms: Sequence[ArrayForm]) -> Callable[[Sequence[Array]], bool]:
    """A function that says whether operands are plain, aligned arrays of these forms."""
    layouts = [Layout(dtype_code(dtype), *axes) for *axes, dtype in forms]
    signature = to_bytes(write_signature(Signature(layouts, None, False)))
    word, anything = ctypes.c_int64, ctypes.py_object
    prototype = ctypes.PYFUNCTYPE(word, anything, anything, word, anything)
    has_signature = prototype(runtime().address("has_signature"))
    return lambda arrays: bool(has_signature(tuple(arrays), None, 0, signature))


def factors_record(factors: Array) -> bytes:
    """`Factors`, from an array of alpha and beta."""
    alpha, beta = factors.tolist()
    head = to_bytes([alpha != 1, STORE if beta == 0 else ADD if beta == 1 else SCALE_AND_ADD])
    is_inexact = factors.dtype.kind in "fc"
    words = factors.astype(np.complex128) if is_inexact else factors.astype(np.int64).repeat(2)
    return head + bytes(words.data)
