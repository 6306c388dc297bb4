"""The kernel that mends a step which multiplied padding by something that zero does not absorb.

A term that reads outside an axis must be left out, but the quick kernels read zeros there, and
zero times infinity is NaN. Deciding on the GPU whether that happened lets a call return at once.
"""

from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.loops import Loop, Loops, count
from einfold.planner.cuda.types import Types, number_of, stored_as
from einfold.planner.lowering import Problem
from einfold.planner.passes.regions import Axis, Box

THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 2  # Nearly always they have nothing to do, and each takes time.


class Bound(NamedTuple):
    """An axis with padding. The loops' left strides lead from `start` to a position along it."""

    start: int
    length: int
    outputs: Loops
    terms: Loops


class Repair(NamedTuple):
    """A launch of `repair.cu`. It reads the step's inputs, and the sum of all of one of them."""

    types: Types
    outputs: Loops
    terms: Loops
    bounds: tuple[Bound, ...]
    blocks: int


def repair_for(problem: Problem, padded: list[Axis], box: Box, gpu: Gpu) -> Repair:
    """`problem` is one step on two inputs, which covers `box` and has its result's strides."""
    (left, right), (pairing,), result = problem.operands, problem.pairings, problem.result or {}
    kept = sorted(pairing.kept, key=lambda label: abs(result[label]))

    def loops(*strides: dict[int, int]) -> list[Loops]:
        return [
            tuple(Loop(problem.sizes[n], *(each.get(n, 0) for each in strides)) for n in labels)
            for labels in (kept, pairing.summed)
        ]

    def bound(axis: Axis) -> Bound:
        start = axis.offset + sum(times * box[label].start for label, times in axis.terms)
        return Bound(start, axis.length, *loops(dict(axis.terms), {}, {}))

    dtype, inputs = number_of(problem.dtype), (stored_as(left), stored_as(right))
    types = Types(dtype.working, *inputs, dtype, problem.semiring)
    outputs, terms = loops(*map(dict, (left.strides, right.strides, result)))
    most = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    blocks = min(divide_up(count(outputs), THREADS), most)
    return Repair(types, outputs, terms, tuple(map(bound, padded)), blocks)
