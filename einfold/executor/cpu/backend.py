"""The `cpu` backend."""

from collections.abc import Sequence
from itertools import count
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Array, ArrayForm, Backend, Executable, Shortcut
from einfold.executor.cpu import understudy
from einfold.executor.host import cache_bytes, instruction_set, memory_bytes, worker_count
from einfold.lazy import lazy
from einfold.planner.cpu.lower import is_tiny, lower
from einfold.planner.cpu.machine import GENERIC, Machine
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule

if TYPE_CHECKING:
    from einfold.executor.cpu.compiled import CompiledExecutable

# Loading the kernels takes some 40 ms, so a process's first tiny calls do without them.
_CALLS_BEFORE_LOADING = 32
_tiny_calls = count()
_loaded: set[DType] = set()


class TinyExecutable:
    """Leaves the work to the understudy until the process has shown that it makes many calls."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._is_understudied = False

    def run(self, operands: Sequence[Array], result: Array) -> None:
        is_loaded = self._schedule.problem.dtype in _loaded
        self._is_understudied = not is_loaded and next(_tiny_calls) < _CALLS_BEFORE_LOADING
        if self._is_understudied:
            understudy.run(self._schedule, operands, result)
        else:
            self._compiled.run(operands, result)

    def shortcut(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], result: ArrayForm
    ) -> Shortcut | None:
        return (
            None if self._is_understudied else self._compiled.shortcut(operands, constants, result)
        )

    def shortcut_into(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], out: ArrayForm
    ) -> Shortcut | None:
        return (
            None
            if self._is_understudied
            else self._compiled.shortcut_into(operands, constants, out)
        )

    @lazy
    def _compiled(self) -> "CompiledExecutable":
        return _compile(self._schedule)


class CpuBackend:
    """Compiled kernels that read strided operands in place, on all cores."""

    name = "cpu"
    device: int | None = None
    arrays: ModuleType = np
    capacity = memory_bytes()

    def storage_dtype(self, dtype: DType) -> DType:
        # Without AVX2 an x86 has no instruction to convert float16.
        return (
            working_dtype(dtype) if dtype == np.float16 and instruction_set() == GENERIC else dtype
        )

    def lower(self, problem: Problem) -> Schedule:
        isa = instruction_set()._replace(semiring=problem.semiring)
        return lower(problem, Machine(isa, cache_bytes(), worker_count()))

    def load(self, schedule: Schedule) -> Executable:
        if schedule.code is None:
            raise ShapeError("a step has more terms than any machine could add up")
        return TinyExecutable(schedule) if is_tiny(schedule.problem) else _compile(schedule)


def _compile(schedule: Schedule) -> "CompiledExecutable":
    from einfold.executor.cpu.compiled import CompiledExecutable

    _loaded.add(schedule.problem.dtype)
    return CompiledExecutable(schedule)


def open_backend() -> Backend:
    return CpuBackend()
