"""The pass for `scaled_einsum`, which keeps every tensor within its dtype's range.

Scaling a tensor by a power of two rounds nothing, and scales the result by the same power. To do so
after every step would take several times as long as the steps, so the tree is cut only at times.

If a subtree's inputs are at most 1, its sums can grow by no more than their numbers of terms: its
*growth*, in bits. So nothing in it overflows, and a result of size `m` proves that no tensor in it
was smaller than `m / 2**growth`. Where a result is too small to prove that none underflowed, as
zero is, the problem runs again step by step.
"""

from collections.abc import Collection
from math import ceil, log2
from typing import NamedTuple

import numpy as np

from einfold.planner.arithmetic import size_of
from einfold.planner.lowering import Problem, Schedule
from einfold.planner.passes.lower import Rescaling, lower_to_commands
from einfold.planner.passes.target import Target

_SHARE_FOR_GROWTH = 2 / 3  # Of the range below 1. The rest is for results that come out small.
_MOST_GROWTH = 256  # A wider dtype keeps more for those, since so few cuts already cost nothing.
_GUARD_BITS = 4
_MOST_TERMS_BITS = 48  # In the sum of one step.
_TINY, _MOST_COPIED = 2**11, 2**16  # Elements of an operand.
_ELEMENTS_PER_CUT = 2**15  # Starting a subtree takes as long as scaling this many.


class Rescaled(NamedTuple):
    """The `code` of a rescaled schedule. Both ways leave a result whose largest part is near 1."""

    quick: Schedule
    step_by_step: Schedule


def lower_rescaled(problem: Problem, target: Target, unknown: Collection[int]) -> Schedule:
    """The `unknown` operands may have any size, and the others are at most 1."""
    facts = np.finfo(problem.dtype)
    smallest = int(facts.minexp) + int(facts.nmant) + _GUARD_BITS  # It still has all its digits.
    growths = _cuts(problem, unknown, min(-smallest * _SHARE_FOR_GROWTH, _MOST_GROWTH))
    floors = {number: smallest + ceil(growth) for number, growth in growths.items()}
    quick = _lower(problem, target, Rescaling(floors))
    # The larger the factors are kept, the smaller the elements whose products survive.
    ceiling = (int(facts.maxexp) - _MOST_TERMS_BITS) // 2 - 1
    every = dict.fromkeys(step.result for step in problem.pairings)
    slow = _lower(problem._replace(result=quick.result), target, Rescaling(every, ceiling, True))
    peak_bytes = max(quick.peak_bytes, slow.peak_bytes)
    return quick._replace(peak_bytes=peak_bytes, code=Rescaled(quick, slow))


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
    return lower_to_commands(problem, target.lower_plain, target.scales, rescaling=rescaling)


def _cuts(problem: Problem, unknown: Collection[int], most: float) -> dict[int, float]:
    """The results at which subtrees end, each with its subtree's growth. A step that reads an
    `unknown` operand is a subtree by itself, so that no hidden tensor depends on its size."""
    sizes, cuts, growths = problem.sizes, dict[int, float](), dict[int, float]()
    costs = {
        step.result: size_of(step.kept, sizes) + _ELEMENTS_PER_CUT for step in problem.pairings
    }
    # Real and imaginary parts are measured apart, which hides half a bit of each operand.
    hidden = 0.5 * (problem.dtype.kind == "c")
    for step in problem.pairings:
        below = {number: growths.pop(number) for number in step.inputs if number in growths}
        if any(number in unknown for number in step.inputs):
            cuts |= below | {step.result: 0.0}
            continue
        own = max(log2(step.terms(sizes)) - log2(size_of(step.kept, sizes)), 1) + hidden
        while below and own + sum(below.values()) > most:
            number = max(below, key=lambda n: log2(below[n]) - log2(costs[n]))
            cuts[number] = below.pop(number)
        growths[step.result] = own + sum(below.values())
    return cuts | growths
