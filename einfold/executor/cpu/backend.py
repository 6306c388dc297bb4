"""The `cpu` backend."""

from collections.abc import Sequence
from itertools import count
from types import ModuleType

import numpy as np

from einfold.executor.backend import Array, ArrayForm, Backend, Executable, Shortcut
from einfold.executor.cpu import understudy
from einfold.executor.host import cache_bytes, instruction_set, memory_bytes, worker_count
from einfold.planner.cpu.lower import is_tiny, lower
from einfold.planner.cpu.machine import Machine
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule

# Loading the kernels takes some 40 ms, so a process's first tiny calls do without them.
_CALLS_BEFORE_LOADING = 32
_tiny_calls = count()


class TinyExecutable:
    """Leaves the work to the understudy until the process has shown that it makes many calls."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._compiled: Executable | None = None

    def run(self, operands: Sequence[Array], result: Array) -> None:
        if self._compiled is None and next(_tiny_calls) >= _CALLS_BEFORE_LOADING:
            self._compiled = _compiled(self._schedule)
        if self._compiled:
            self._compiled.run(operands, result)
        else:
            understudy.run(self._schedule, operands, result)

    def shortcut(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], result: ArrayForm
    ) -> Shortcut | None:
        return self._compiled.shortcut(operands, constants, result) if self._compiled else None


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

    def load(self, schedule: Schedule) -> Executable:
        return TinyExecutable(schedule) if is_tiny(schedule.problem) else _compiled(schedule)


def _compiled(schedule: Schedule) -> Executable:
    from einfold.executor.cpu.compiled import CompiledExecutable

    return CompiledExecutable(schedule)


def open_backend() -> Backend:
    return CpuBackend()
