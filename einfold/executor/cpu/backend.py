"""The `cpu` backend."""

from types import ModuleType

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Runner
from einfold.executor.host import cache_bytes, instruction_set, memory_bytes, worker_count
from einfold.lazy import loading
from einfold.planner.cpu.lower import lower
from einfold.planner.cpu.machine import GENERIC, Machine
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule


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

    def load(self, schedule: Schedule) -> Runner:
        if schedule.code is None:
            raise ShapeError("a step has more terms than any machine could add up")
        with loading():
            from einfold.executor.cpu.runner import CpuRunner

        return CpuRunner(schedule)
