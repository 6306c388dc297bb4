"""Tiny steps, merged into subtrees that one block runs from shared memory."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.steps import GpuTensor
from einfold.planner.cuda.types import Number, number_of, stored_as
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem
from einfold.planner.pairing import Pairing
from einfold.planner.semiring import Semiring

THREADS = 512
_STEP_BYTES = 8  # Covers the record of its level, and padding.
_ITEM_BYTES = 8  # The record of one output in `merged.cu`.
_TERM_BYTES = 4

# Within these limits a step takes one block less time than a launch of its own would.
_MOST_TERMS = 8192
_MOST_SUMMED = 64
_MOST_ELEMENTS = 1024
_MOST_SHARED_BYTES = 96 * 1024  # Keeps every index of an element within 16 bits.


class Subtree(NamedTuple):
    """The work of one block."""

    inputs: tuple[GpuTensor, ...]
    levels: tuple[tuple[Pairing, ...], ...]
    """Steps that need only earlier levels. The last level is the root alone."""
    root: GpuTensor


class Merged(NamedTuple):
    """A launch of `merged.cu`, with a block for each subtree."""

    value: Number
    semiring: Semiring
    converted: Number
    """The dtype of those tensors that are not held as `value`."""
    sizes: Sequence[int]
    subtrees: tuple[Subtree, ...]
    shared_bytes: int


@dataclass
class Cluster:
    """The steps of a subtree, before its tensors have layouts."""

    steps: list[tuple[int, Pairing]]
    """Each step comes with its level, and the root is last."""
    shared_bytes: int
    stage: int
    """The longest chain of launches before it. Clusters of one stage share a launch."""

    def subtree(self, tensors: Mapping[int, GpuTensor]) -> Subtree:
        made = {pairing.result for _, pairing in self.steps}
        inputs = [n for _, pairing in self.steps for n in pairing.inputs if n not in made]
        height, root = self.steps[-1]
        levels: list[list[Pairing]] = [[] for _ in range(height + 1)]
        for level, pairing in self.steps:
            levels[level].append(pairing)
        return Subtree(
            tuple(tensors[n] for n in inputs), tuple(map(tuple, levels)), tensors[root.result]
        )


def cluster(
    problem: Problem, gpu: Gpu, ends: Container[int] = ()
) -> tuple[list[Cluster], dict[int, int]]:
    """The clusters of tiny steps, and the stage of the launch that makes each step's result. The
    `ends` are tensors that must be written to memory."""
    itemsize = max(working_dtype(problem.dtype).itemsize, 4)
    budget = min(_MOST_SHARED_BYTES, gpu.shared_bytes)
    size = {
        each.number: prod([problem.sizes[n] for n in each.strides]) for each in problem.operands
    }
    apart = _apart(problem)
    stages: dict[int, int] = {}
    roots: dict[int, Cluster] = {}
    for pairing in problem.pairings:
        outputs = size[pairing.result] = prod([problem.sizes[n] for n in pairing.kept])
        summed = prod([problem.sizes[n] for n in pairing.summed])
        is_tiny = (
            outputs * summed <= _MOST_TERMS
            and summed <= _MOST_SUMMED
            and all(size[n] <= _MOST_ELEMENTS for n in (*pairing.inputs, pairing.result))
        )
        is_apart = not apart.isdisjoint((*pairing.inputs, pairing.result))
        if not is_tiny or is_apart or len(problem.pairings) == 1:
            stages[pairing.result] = 1 + max(stages.get(n, -1) for n in pairing.inputs)
            continue
        nbytes = outputs * (itemsize + _ITEM_BYTES) + summed * _TERM_BYTES + _STEP_BYTES
        nbytes += sum(size[n] for n in pairing.inputs) * itemsize
        joined = Cluster([], nbytes, 0)
        level = 0
        for number in pairing.inputs:
            child = None if number in ends else roots.get(number)
            extra = child.shared_bytes - size[number] * itemsize if child else budget
            if child and joined.shared_bytes + extra <= budget:
                del roots[number]
                joined.steps += child.steps
                joined.shared_bytes += extra
                joined.stage = max(joined.stage, child.stage)
                level = max(level, child.steps[-1][0] + 1)
            else:
                joined.stage = max(joined.stage, stages.get(number, -1) + 1)
        joined.steps.append((level, pairing))
        roots[pairing.result] = joined
        stages[pairing.result] = joined.stage
    return list(roots.values()), stages


def _apart(problem: Problem) -> set[int]:
    """The tensors that the kernel cannot take: a scaled result, and the operands that would need a
    second kind of conversion."""
    dtypes = {each.number: stored_as(each) for each in problem.operands}
    plain = number_of(problem.dtype)
    counts = Counter(dtype for dtype in dtypes.values() if dtype != plain)
    taken = {plain, *dict(counts.most_common(1))}
    apart = {number for number, dtype in dtypes.items() if dtype not in taken}
    return apart | {problem.pairings[-1].result} if problem.is_scaled else apart
