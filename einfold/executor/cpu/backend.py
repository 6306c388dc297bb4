"""The `cpu` backend."""

from collections.abc import Sequence
from math import prod
from types import ModuleType

import numpy as np

from einfold.executor.backend import Array, ArrayForm, Backend, Shortcut
from einfold.executor.cpu import loader, records
from einfold.executor.cpu.encode import Words, encode
from einfold.executor.host import cache_bytes, instruction_set, memory_bytes, worker_count
from einfold.planner.cpu.lower import lower
from einfold.planner.cpu.machine import Machine
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule

_BYTES_WORTH_ALIGNING = 2**17  # Switching allocators takes a third of a microsecond.


class CompiledExecutable:
    """Runs a whole schedule in one compiled call."""

    def __init__(self, schedule: Schedule) -> None:
        problem, program = schedule.problem, schedule.code
        self._runtime, kernels = loader.load(program.machine.isa, problem.dtype)
        self._words = encode(program, problem.dtype, len(problem.operands), kernels.address)
        self._run = self._runtime.bind("run", self._words)

    def run(self, operands: Sequence[Array], result: Array) -> None:
        self._run((*operands, result))

    def shortcut(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], result: ArrayForm
    ) -> Shortcut:
        words, forms = Words(records.Signature), (*operands, result)
        encoded = [
            records.Form(id(form.dtype), len(form.shape), words.add([form.shape, form.strides])[0])
            for form in forms
        ]
        is_large = prod(result.shape) * result.dtype.itemsize >= _BYTES_WORTH_ALIGNING
        head = records.Signature(
            program=self._words.ctypes.data,
            variables=len(operands),
            forms=words.add(encoded)[0],
            constants=words.add([[array.ctypes.data for array in constants]])[0],
            allocator=self._runtime.allocator if is_large else 0,
        )
        return self._runtime.bind(
            "shortcut", words.finish(head), self._words, forms, tuple(constants)
        )


class CpuBackend:
    """Compiled kernels that read strided operands in place, on all cores."""

    name = "cpu"
    device: int | None = None
    arrays: ModuleType = np
    capacity = memory_bytes()

    def storage_dtype(self, dtype: DType) -> DType:
        return working_dtype(dtype)

    def lower(self, problem: Problem) -> Schedule:
        return lower(problem, Machine(instruction_set(), cache_bytes(), worker_count()))

    def load(self, schedule: Schedule) -> CompiledExecutable:
        return CompiledExecutable(schedule)


def open_backend() -> Backend:
    return CpuBackend()
