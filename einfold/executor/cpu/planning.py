"""The ways into the CPU's planner. Everything that they call is compiled with them.

Callers get them from `planner`.
"""

from einfold.executor.cpu.direct import bind_direct, plan_direct
from einfold.executor.cpu.encode import encode
from einfold.executor.cpu.plans import DirectTarget, read_signature
from einfold.executor.patterns import read_pattern
from einfold.native.words import from_bytes, to_bytes
from einfold.planner.bind import Labels
from einfold.planner.cpu.lower import LoweredStep, lower
from einfold.planner.cpu.machine import KINDS, PACK_METHODS
from einfold.planner.cpu.problem import CpuProblem

__all__ = ["direct_plan_of", "network_of", "program_of", "summary_of"]

KernelSummary = tuple[int, tuple[int, int], tuple[int, ...], int, int]
"""The kind's number, the tile, each tensor's pack method or -1, the splits and the pieces."""
StepSummary = tuple[int, KernelSummary, tuple[tuple[int, int], ...], int]
"""The result's number, the kernel, the result's strides, and its offset in the workspace or -1."""


def summary_of(problem: CpuProblem) -> tuple[tuple[StepSummary, ...], int]:
    """The steps in the order in which they run, and the bytes of workspace."""
    lowered = lower(problem)
    return tuple([_summary(step) for step in lowered.steps]), lowered.workspace_bytes


def program_of(problem: CpuProblem, kernels: int) -> bytes:
    return to_bytes(encode(problem, lower(problem), kernels))


def direct_plan_of(pattern: bytes, signature: bytes, target: DirectTarget) -> bytes:
    return to_bytes(plan_direct(from_bytes(pattern), from_bytes(signature), target))


def network_of(
    pattern: bytes, signature: bytes
) -> tuple[tuple[Labels, ...], Labels, Labels] | None:
    """What the order search needs of a direct call: the terms, the output and the sizes."""
    operands = read_signature(from_bytes(signature)).operands
    _, bound = bind_direct(read_pattern(from_bytes(pattern)), operands)
    if bound is None or 0 in bound.sizes:
        return None
    return tuple(bound.labels), bound.kept, tuple(bound.sizes)


def _summary(step: LoweredStep) -> StepSummary:
    tiling, place = step.tiling, step.result.place
    packs = tuple([PACK_METHODS.index(pack.method) if pack else -1 for pack in tiling.packs])
    kernel = KINDS.index(tiling.kind), tiling.tile, packs, tiling.splits, step.pieces
    offset = place.offset if place.home == "shared" else -1
    return step.pairing.result, kernel, tuple(step.result.strides.items()), offset
