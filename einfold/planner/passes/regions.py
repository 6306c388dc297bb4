"""A step as nested loops over a box of positions, with each tensor indexed by their counters.

`[x+k-1],k->x` on 5 elements and 3 taps loops over x in 0..4 and k in 0..2. Its first input has one
axis, at position x + k - 1, which leaves its bounds at two corners of that box.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.dtypes import DType

Terms = tuple[tuple[int, int], ...]
Box = Mapping[int, range]
"""The positions that each label takes."""


class Axis(NamedTuple):
    """One axis of a tensor in memory. A plain label is a window that never leaves its axis."""

    length: int
    stride: int
    terms: Terms
    offset: int = 0
    clamps: bool = False

    def reach(self, box: Box) -> range:
        """Its positions within the box run from the start of this range to the end."""
        ends = [sorted((times * box[n][0], times * box[n][-1])) for n, times in self.terms]
        return range(
            self.offset + sum(low for low, _ in ends), self.offset + sum(hi for _, hi in ends) + 1
        )

    def leaves(self, box: Box) -> bool:
        reach = self.reach(box)
        return reach.start < 0 or reach.stop > self.length

    def inside(self, box: Box, label: int, always: bool) -> range:
        """The positions of a label at which the axis is within bounds: for some position of the
        other labels, or `always`."""
        times = dict(self.terms)[label]
        rest = self.reach({**box, label: range(1)})
        lowest, highest = (rest[0], rest[-1]) if always else (rest[-1], rest[0])
        low, high = -lowest, self.length - 1 - highest
        low, high, times = (low, high, times) if times > 0 else (-high, -low, -times)
        whole = box[label]
        start = min(max(divide_up(low, times), whole.start), whole.stop)
        return range(start, max(min(high // times + 1, whole.stop), start))


class Access(NamedTuple):
    """A tensor, in one of the run's buffers."""

    buffer: int
    dtype: DType
    axes: tuple[Axis, ...]

    def place(self, box: Box) -> tuple[int, dict[int, int]]:
        """The offset of the box's first element, and a stride for each label that moves it."""
        offset, strides = 0, dict[int, int]()
        for axis in self.axes:
            offset += axis.offset * axis.stride
            for label, times in axis.terms:
                offset += times * box[label].start * axis.stride
                if len(box[label]) > 1:
                    strides[label] = strides.get(label, 0) + times * axis.stride
        return offset, strides


class Region(NamedTuple):
    """`result` is the sum over `box` of the product of `inputs`."""

    box: Box
    inputs: tuple[Access, ...]
    result: Access
    conditions: tuple[Axis, ...] = ()
    """These belong to no tensor, but a term that is outside one of them is left out too."""
    conjugated: tuple[int, ...] = ()
    """The positions of the inputs that enter as their complex conjugates."""

    @property
    def stored_axes(self) -> list[Axis]:
        return [axis for access in (*self.inputs, self.result) for axis in access.axes]

    @property
    def axes(self) -> list[Axis]:
        return [*self.stored_axes, *self.conditions]

    @property
    def padded(self) -> list[Axis]:
        """The axes outside which a plain kernel would read zeros, for terms that are left out."""
        read = (axis for access in self.inputs for axis in access.axes if not axis.clamps)
        return [axis for axis in (*read, *self.conditions) if axis.leaves(self.box)]

    @property
    def times_padding(self) -> list[int]:
        """The positions of the inputs that a plain kernel may multiply by those zeros."""
        padded = set(self.padded)
        return [
            at
            for at, other in enumerate(self.inputs[::-1])
            if len(self.inputs) == 2 and padded.intersection(other.axes + self.conditions)
        ]

    @property
    def kept(self) -> set[int]:
        """The labels that move through the result."""
        return {label for axis in self.result.axes for label, _ in axis.terms}

    @property
    def terms(self) -> int:
        return prod(map(len, self.box.values()))

    def within(self, label: int, positions: range) -> "Region":
        return self._replace(box={**self.box, label: positions})

    def with_axes(self, axes: Sequence[Axis]) -> "Region":
        given = iter(axes)
        *inputs, result = (
            access._replace(axes=tuple(next(given) for _ in access.axes))
            for access in (*self.inputs, self.result)
        )
        return self._replace(inputs=tuple(inputs), result=result, conditions=tuple(given))


def trimmed(region: Region) -> Region | None:
    """The region without the positions whose terms are all left out, or None if no term is left.
    An axis that is clamped throughout is fixed at its edge."""
    for axis in region.axes:
        for label, _ in () if axis.clamps else axis.terms:
            region = region.within(label, axis.inside(region.box, label, always=False))
            if not region.box[label]:
                return None
    axes = region.axes
    for at, axis in enumerate(axes):
        reach = axis.reach(region.box)
        if reach.stop <= 0 or reach.start >= axis.length:
            if not axis.clamps:
                return None
            axes[at] = axis._replace(terms=(), offset=0 if reach.stop <= 0 else axis.length - 1)
    return region.with_axes(axes)
