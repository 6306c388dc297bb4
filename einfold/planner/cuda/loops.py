"""A step as loops, each with a length and a stride in three tensors, and the algebra on them."""

from collections.abc import Iterable, Sequence
from math import gcd, inf, prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up

LEFT, RIGHT, RESULT = 1, 2, 3
"""Where a `Loop` holds each tensor's stride."""

VECTOR_BYTES = 16  # The widest load or store.
SECTOR_BYTES = 32  # The unit in which the caches and the memory move data.
LINE_BYTES = 128  # The unit in which the first-level cache serves a warp.
WARP = 32

_LARGEST_32_BIT_INDEX = 2**31 - 2**24


class Loop(NamedTuple):
    """One label, part of one, or several merged. Strides are in elements.

    A stride of 0 in the result makes it a sum, in the right input a row, and in the left a column.
    """

    size: int
    left: int
    right: int
    result: int
    step: int = 1
    """How many indices of the label one iteration covers, if there is an `overlap`."""
    overlap: int = 0
    """How many indices the last iteration is moved back to stay in bounds. Those outputs are
    computed twice, to the same value, which saves a bounds check on every element."""

    @property
    def group(self) -> int:
        """0 for a batch loop, 1 for a row, 2 for a column and 3 for a sum."""
        return 3 if not self.result else 1 if not self.right else 0 if self.left else 2

    def scaled(self, size: int, factor: int) -> "Loop":
        """A loop of `size` iterations, each `factor` of this one's apart."""
        return Loop(size, self.left * factor, self.right * factor, self.result * factor)

    def setback(self, side: int) -> int:
        """The overlap, in elements of one tensor."""
        return self[side] // self.step * self.overlap


Loops = tuple[Loop, ...]
"""The digits of one flat index, fastest first."""


def count(loops: Iterable[Loop]) -> int:
    total = 1
    for loop in loops:
        total *= loop.size
    return total


def elements(loops: Iterable[Loop], side: int) -> int:
    """How many elements of one tensor the loops visit."""
    return prod([loop.size for loop in loops if loop[side]])


def footprint(loops: Iterable[Loop], side: int) -> int:
    """How many of those differ. Fewer do in a window, where two loops walk along one axis."""
    total, unit, length = 1, 1, 1
    for stride, size in sorted([(abs(loop[side]), loop.size) for loop in loops if loop[side]]):
        if stride < unit * length and stride % unit == 0:
            length += (size - 1) * stride // unit
        else:
            total, unit, length = total * length, stride, size
    return total * length


def is_windowed(loops: Loops, side: int) -> bool:
    """Whether the loops come back to elements of a tensor, so that a dense copy would unfold it."""
    return elements(loops, side) > min(footprint(loops, side), reach(loops, side) + 1)


def reach(loops: Iterable[Loop], side: int) -> int:
    """The greatest distance between two of those elements."""
    return sum((loop.size - 1) * abs(loop[side]) for loop in loops)


def fits_32_bits(largest: int) -> bool:
    """Whether indices and offsets up to this do, with room for threads that run past the end."""
    return largest < _LARGEST_32_BIT_INDEX


def power_of_two_above(number: float) -> int:
    """The least power of two that is at least `number`."""
    below = int(number) - (int(number) == number)
    return 1 << max(below, 0).bit_length()


def by_stride(loops: Iterable[Loop], side: int) -> Loops:
    """The loops in the order of one tensor's memory. Those that it lacks come last."""
    return tuple(sorted(loops, key=lambda loop: abs(loop[side]) or inf))


def merged(loops: Iterable[Loop]) -> Loops:
    """The same flat index, with neighbours joined wherever every tensor's strides allow."""
    result: list[Loop] = []
    for loop in loops:
        if result and not (loop.overlap or result[-1].overlap):
            size, left, right, kept, _, _ = result[-1]
            if (loop.left, loop.right, loop.result) == (left * size, right * size, kept * size):
                result[-1] = Loop(size * loop.size, left, right, kept)
                continue
        if loop.size > 1:
            result.append(loop)
    return tuple(result)


def with_dense(loops: Loops, side: int, order: Sequence[int]) -> Loops:
    """The loops with one tensor dense. Its labels are at these positions, fastest first."""
    changed, stride = list(loops), 1
    for at in order:
        loop = loops[at]
        left, right, result = [stride if n == side else loop[n] for n in (LEFT, RIGHT, RESULT)]
        changed[at] = Loop(loop.size, left, right, result)
        stride *= loop.size
    return tuple(changed)


def cut(loop: Loop, size: int) -> tuple[Loop, Loop]:
    """An inner loop of `size` iterations, and the outer one that repeats it."""
    outer = loop.scaled(divide_up(loop.size, size), size)
    if loop.size % size:
        outer = outer._replace(step=size, overlap=-loop.size % size)
    return loop.scaled(size, 1), outer


def take(loops: Sequence[Loop], wanted: int) -> tuple[Loops, Loops]:
    """The first loops, cut to cover `wanted` indices or not many more, and the rest."""
    for at, loop in enumerate(loops):
        if wanted <= 1:
            return tuple(loops[:at]), tuple(loops[at:])
        if loop.size >= 2 * wanted and not loop.overlap:
            # A sum cannot overlap, as it would count terms twice.
            size = loop.size if not loop.result else divide_up(loop.size, loop.size // wanted)
            size = wanted if loop.result and loop.size >= 8 * wanted else size
            divisors = [size for size in range(wanted, 2 * wanted + 1) if loop.size % size == 0]
            # Even lengths keep the runs on the boundaries of vectors and sectors.
            inner, outer = cut(loop, max(divisors or [size], key=lambda size: gcd(size, 4)))
            return (*loops[:at], inner), merged((outer, *loops[at + 1 :]))
        wanted = divide_up(wanted, loop.size)
    return tuple(loops), ()


def interleaved(loops: Loops, first: int, second: int, run: int) -> Loops:
    """An order whose first indices cover `run` neighbours in each of two tensors' memory."""
    head, rest = take(by_stride(loops, first), run)
    covered = 1
    for loop in by_stride(head, second):
        covered *= loop.size if abs(loop[second]) == covered else 1
    others = [loop for loop in rest if not loop[second]]
    middle, rest = take(by_stride([n for n in rest if n[second]], second), divide_up(run, covered))
    # What is near in either tensor comes next, so that the cache can complete its lines.
    later = sorted((*rest, *others), key=lambda n: min(abs(n[first]) or inf, abs(n[second]) or inf))
    return merged((*head, *middle, *later))


Box = list[tuple[float, Loop]]
"""Loops, each with the number of its iterations that are taken."""


def leading(loops: Loops, indices: float) -> Box:
    """The box that the first `indices` of a flat index fill."""
    box: Box = []
    for loop in loops:
        if indices <= 1:
            break
        box.append((min(indices, loop.size), loop))
        indices /= loop.size
    return box


def touched(box: Box, side: int, itemsize: int, unit: int) -> float:
    """How many pieces of memory of `unit` bytes hold one tensor's part of a box."""
    span, runs, aligned = float(itemsize), 1.0, unit
    for stride, extent in sorted([(abs(n[side]) * itemsize, e) for e, n in box if n[side]]):
        if stride <= span or stride <= unit:
            span += stride * (extent - 1)
        else:
            runs *= extent
            aligned = gcd(aligned, stride)
    # A run that starts anywhere within a piece spills into one more.
    return runs * max((span + unit - aligned) / unit, 1.0)


def alignment(loops: Iterable[Loop], side: int, most: int) -> int:
    """The largest divisor of `most` that divides every offset which the loops make."""
    for loop in loops:
        most = gcd(gcd(most, loop[side]), loop.setback(side))
    return most


def vector_width(along: Loops, others: Loops, side: int, itemsize: int) -> int:
    """How many consecutive indices of `along` one aligned access to a tensor can move."""
    if not along or along[0][side] != 1 or along[0].overlap:
        return 1
    most, run, at = VECTOR_BYTES // itemsize, 1, 0
    while at < len(along) and along[at][side] == run and not along[at].overlap:
        run, at = run * along[at].size, at + 1
    return alignment(along[at:] + others, side, gcd(most, run))
