"""The pass for `scaled_einsum`, which keeps every tensor within its dtype's range.

Scaling a tensor by a power of two rounds nothing, and scales the result by the same power. To do so
after every step would take several times as long as the steps, so the tree is cut only at times.

If a subtree's inputs are at most 1, its sums can grow by no more than their numbers of terms: its
*growth*, in bits. So nothing in it overflows, and a result of size `m` proves that no tensor in it
was smaller than `m / 2**growth`. Where a result is too small to prove that none underflowed, as
zero is, the problem runs again step by step.
"""

from collections.abc import Collection, Set
from math import ceil, inf, log2
from typing import NamedTuple

import numpy as np

from einfold.planner.arithmetic import size_of
from einfold.planner.lowering import Problem, Rescaling, Schedule
from einfold.planner.pairing import Pairing
from einfold.planner.passes.lower import lower_to_commands
from einfold.planner.passes.target import Target

# A subtree's result is expected to be under its bound by its growth, and a bit for each step. That
# may take this share of the range below 1. The rest is for results that come out smaller still.
_SHARE_OF_RANGE = 0.75
_GUARD_BITS = 4
_MOST_TERMS_BITS = 48  # In the sum of one step.
_TINY, _MOST_COPIED = 2**11, 2**16  # Elements of an operand.
_ELEMENTS_PER_CUT = 2**15  # Starting a subtree takes as long as scaling this many.


class Rescaled(NamedTuple):
    """The `code` of a rescaled schedule. Both ways leave a result whose largest part is near 1."""

    quick: Schedule
    floors: list[float]
    """For each tensor that the quick way rescales, in turn, the least power of two that its largest
    part must have reached."""
    step_by_step: Schedule
    careful: Rescaling
    """What the step-by-step way rescales."""


def lower_rescaled(
    problem: Problem, target: Target, unknown: Set[int], small: Set[int]
) -> Schedule:
    """The `unknown` operands may have any size, and the others are at most 1. The `small` ones
    among them are brought into range in copies, by a target that `rescales`."""
    facts = np.finfo(problem.dtype)
    smallest = int(facts.minexp) + int(facts.nmant) + _GUARD_BITS  # It still has all its digits.
    operands = [tensor.number for tensor in problem.operands]
    results = [step.result for step in problem.pairings]
    growths = _cuts(problem, unknown - small, -smallest * _SHARE_OF_RANGE)
    floors = {number: -inf for number in operands if number in small}
    # A subtree's commands come where its last step does.
    floors |= {n: smallest + ceil(growths[n]) for n in results if n in growths}
    quick = _lower(problem, target, Rescaling(list(floors)))
    # The larger the factors are kept, the smaller the elements whose products survive.
    ceiling = (int(facts.maxexp) - _MOST_TERMS_BITS) // 2 - 1
    careful = Rescaling(operands + results, ceiling, is_frugal=True)
    slow = _lower(problem._replace(result=quick.result), target, careful)
    code = Rescaled(quick, list(floors.values()), slow, careful)
    return quick._replace(peak_bytes=max(quick.peak_bytes, slow.peak_bytes), code=code)


def worth_copying(problem: Problem) -> set[int]:
    """The operands that are quicker to copy and bring into range than their steps' results are."""
    sizes = problem.sizes
    most = {n: size_of(step.kept, sizes) for step in problem.pairings for n in step.inputs}
    return {
        tensor.number
        for tensor in problem.operands
        if size_of(tensor.strides, sizes) <= min(most[tensor.number] + _TINY, _MOST_COPIED)
    }


def _lower(problem: Problem, target: Target, rescaling: Rescaling) -> Schedule:
    if target.lower_rescaling and target.rescales(problem):
        return target.lower_rescaling(problem, rescaling)
    return lower_to_commands(problem, target.lower_plain, target.scales, rescaling=rescaling)


def _cuts(problem: Problem, unknown: Collection[int], most: float) -> dict[int, float]:
    """The results at which subtrees end, each with its subtree's growth. A step that reads an
    `unknown` operand is a subtree by itself, so that no hidden tensor depends on its size."""
    subtrees = _Subtrees(problem)
    for step in problem.pairings:
        subtrees.add(step)
        if any(number in unknown for number in step.inputs):
            for number in subtrees.inputs(step.result):
                subtrees.cut(number)
            subtrees.cut(step.result)
            continue
        while subtrees.shortfall(step.result) > most and (inner := subtrees.below(step.result)):
            subtrees.cut(max(inner, key=subtrees.merit))
    return subtrees.finish()


class _Subtrees:
    """The steps so far. A result is *open* until it, or one that is made from it, is cut."""

    def __init__(self, problem: Problem) -> None:
        self._sizes, self._cuts = problem.sizes, dict[int, float]()
        # Real and imaginary parts are measured apart, which hides half a bit of each operand.
        self._hidden = 0.5 * (problem.dtype.kind == "c")
        self._steps: dict[int, Pairing] = {}
        self._readers: dict[int, int] = {}
        self._open: dict[int, tuple[float, int]] = {}  # The growth and the steps under each.
        self._costs: dict[int, float] = {}

    def add(self, step: Pairing) -> None:
        number, elements = step.result, size_of(step.kept, self._sizes)
        self._steps[number], self._costs[number] = step, log2(elements + _ELEMENTS_PER_CUT)
        self._readers |= dict.fromkeys(step.inputs, number)
        own = max(log2(step.terms(self._sizes)) - log2(elements), 0) + self._hidden
        growths, counts = zip((own, 1), *(self._open[n] for n in self.inputs(number)))
        self._open[number] = sum(growths), sum(counts)

    def inputs(self, number: int) -> list[int]:
        return [n for n in self._steps[number].inputs if n in self._open]

    def below(self, number: int) -> list[int]:
        found = self.inputs(number)
        for each in found:
            found += self.inputs(each)
        return found

    def shortfall(self, number: int) -> float:
        """The bits by which a result may be expected to fall short of its bound."""
        return sum(self._open[number])

    def merit(self, number: int) -> float:
        """What a cut takes off the subtree above it, for what it costs. So a large tensor is cut
        only when the small ones that went into it have been."""
        return log2(self.shortfall(number)) - self._costs[number]

    def cut(self, number: int) -> None:
        for inner in self.below(number):
            del self._open[inner]
        growth, count = self._open.pop(number)
        self._cuts[number] = growth
        while (number := self._readers.get(number, -1)) in self._open:
            self._open[number] = self._open[number][0] - growth, self._open[number][1] - count

    def finish(self) -> dict[int, float]:
        return self._cuts | {n: x[0] for n, x in self._open.items() if n not in self._readers}
