"""The `cpu` backend."""

from math import prod
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Runner
from einfold.executor.cpu.numbering import Family, storage_of
from einfold.executor.cpu.planner import summary_of
from einfold.executor.host import cache_bytes, instruction_set, memory_bytes, worker_count
from einfold.lazy import lazy, loading
from einfold.planner.cpu.machine import GENERIC, KINDS, PACK_METHODS, machine_of
from einfold.planner.cpu.problem import CpuOperand, CpuProblem
from einfold.planner.dtypes import DType, is_float8, is_numpy_only, is_rounded_first, working_dtype
from einfold.planner.lowering import Problem, Schedule, Step, layout_of

if TYPE_CHECKING:
    from einfold.executor.cpu.planning import KernelSummary
    from einfold.executor.cpu.scaler import CpuScaler

_ADDRESSABLE_ELEMENTS, _COUNTABLE_TERMS = 2**48, 2**62
_KINDS = "bifc"  # Packing converts from left to right.
_ROLES = ("left", "right", "result")


class CpuBackend:
    """Compiled kernels that read strided operands in place, on all cores."""

    name = "cpu"
    device: int | None = None
    arrays: ModuleType = np
    capacity = memory_bytes()
    scales_and_conjugates = True

    def storage_dtype(self, dtype: DType) -> DType:
        return working_dtype(dtype) if is_float8(dtype) or not _is_read(dtype) else dtype

    def converts(self, given: DType, dtype: DType) -> bool:
        has_kernel = given.isnative and not is_numpy_only(given) and _is_read(given)
        is_rounded = is_rounded_first(given, dtype, working_dtype(dtype))
        return (
            has_kernel
            and not is_rounded
            and _KINDS.index(_kind(given)) <= _KINDS.index(_kind(dtype))
        )

    def lower(self, problem: Problem) -> Schedule:
        """The schedule's `code` is a `CpuProblem` and its `Family`, or None if it cannot run."""
        if _is_too_large(problem):
            with loading():
                from einfold.planner import reference

            unrunnable = reference.lower(problem)
            steps = tuple(step._replace(kernel="none: too large") for step in unrunnable.steps)
            return unrunnable._replace(steps=steps, code=None)
        own, family = cpu_problem(problem, worker_count())
        summaries, workspace_bytes = summary_of(own)
        pairings, described = {pairing.result: pairing for pairing in problem.pairings}, []
        for number, kernel, items, offset in summaries:
            pairing, strides = pairings[number], dict(items)
            layout = (*(n for n in pairing.kept if n not in strides), *layout_of(strides))
            described.append(
                Step(pairing, _describe(kernel), layout, None if offset < 0 else offset)
            )
        return Schedule(problem, tuple(described), strides, workspace_bytes, (own, family))

    def load(self, schedule: Schedule) -> Runner:
        if schedule.code is None:
            raise ShapeError("a step has more terms than any machine could add up")
        with loading():
            from einfold.executor.cpu.runner import CpuRunner

        return CpuRunner(*schedule.code)

    @lazy
    def scaler(self) -> type["CpuScaler"]:
        with loading():
            from einfold.executor.cpu.scaler import CpuScaler

        return CpuScaler


def cpu_problem(problem: Problem, workers: int) -> tuple[CpuProblem, Family]:
    """The problem as the planner takes it, and the family of kernels that will run it."""
    working = working_dtype(problem.dtype)
    family = Family(instruction_set(), working, problem.semiring)
    operands = [
        CpuOperand(each.number, each.strides, storage_of(each.dtype, working, each.is_conjugated))
        for each in problem.operands
    ]
    own = CpuProblem(
        machine_of(*family, cache_bytes(), workers),
        problem.sizes,
        operands,
        problem.pairings,
        problem.result,
        storage_of(problem.dtype, working),
        problem.is_scaled,
    )
    return own, family


def _is_read(dtype: DType) -> bool:
    """Without AVX2 an x86 has no instruction to convert float16, which float8 is read by too."""
    return instruction_set() != GENERIC or not (dtype == np.float16 or is_float8(dtype))


def _kind(dtype: DType) -> str:
    return "i" if dtype.kind == "u" else working_dtype(dtype).kind


def _is_too_large(problem: Problem) -> bool:
    sizes = problem.sizes
    return prod(sizes) > _ADDRESSABLE_ELEMENTS and any(
        step.terms(sizes) > _COUNTABLE_TERMS
        or prod([sizes[label] for label in step.kept]) > _ADDRESSABLE_ELEMENTS
        for step in problem.pairings
    )


def _describe(kernel: "KernelSummary") -> str:
    number, (height, width), packs, splits, pieces = kernel
    notes = [KINDS[number] if KINDS[number] == "scalar" else f"{KINDS[number]} {height}x{width}"]
    notes += [f"{role} packed by {PACK_METHODS[n]}" for role, n in zip(_ROLES, packs) if n >= 0]
    notes += [f"sum split {splits} ways"] * (splits > 1)
    notes += [f"fused in {pieces} pieces"] * (pieces > 1)
    return ", ".join(notes)
