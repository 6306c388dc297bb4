"""The `cpu` backend."""

from math import prod
from types import ModuleType

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Runner
from einfold.executor.cpu.numbering import Family
from einfold.executor.cpu.planning import KernelSummary, summary_of
from einfold.executor.host import cache_bytes, instruction_set, memory_bytes, worker_count
from einfold.lazy import loading
from einfold.planner import reference
from einfold.planner.cpu.machine import GENERIC, KINDS, PACK_METHODS, machine_of
from einfold.planner.cpu.problem import CpuOperand, CpuProblem
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule, Step, layout_of

_ADDRESSABLE_ELEMENTS, _COUNTABLE_TERMS = 2**48, 2**62
_ROLES = ("left", "right", "result")


class CpuBackend:
    """Compiled kernels that read strided operands in place, on all cores."""

    name = "cpu"
    device: int | None = None
    arrays: ModuleType = np
    capacity = memory_bytes()
    scales_and_conjugates = False

    def storage_dtype(self, dtype: DType) -> DType:
        # Without AVX2 an x86 has no instruction to convert float16.
        return (
            working_dtype(dtype) if dtype == np.float16 and instruction_set() == GENERIC else dtype
        )

    def lower(self, problem: Problem) -> Schedule:
        """The schedule's `code` is a `CpuProblem` and its `Family`, or None if it cannot run."""
        if _is_too_large(problem):
            unrunnable = reference.lower(problem)
            steps = tuple(step._replace(kernel="none: too large") for step in unrunnable.steps)
            return unrunnable._replace(steps=steps, code=None)
        dtypes = {problem.dtype, *(tensor.dtype for tensor in problem.operands)}
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize)
        family = Family(instruction_set(), narrowest, problem.semiring)
        own = CpuProblem(
            machine_of(*family, cache_bytes(), worker_count()),
            problem.sizes,
            [CpuOperand(t.number, t.strides, t.dtype.itemsize) for t in problem.operands],
            problem.pairings,
            problem.result,
            problem.dtype.itemsize,
        )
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


def _is_too_large(problem: Problem) -> bool:
    sizes = problem.sizes
    return prod(sizes) > _ADDRESSABLE_ELEMENTS and any(
        step.terms(sizes) > _COUNTABLE_TERMS
        or prod([sizes[label] for label in step.kept]) > _ADDRESSABLE_ELEMENTS
        for step in problem.pairings
    )


def _describe(kernel: KernelSummary) -> str:
    number, (height, width), packs, splits, pieces = kernel
    notes = [KINDS[number] if KINDS[number] == "scalar" else f"{KINDS[number]} {height}x{width}"]
    notes += [f"{role} packed by {PACK_METHODS[n]}" for role, n in zip(_ROLES, packs) if n >= 0]
    notes += [f"sum split {splits} ways"] * (splits > 1)
    notes += [f"fused in {pieces} pieces"] * (pieces > 1)
    return ", ".join(notes)
