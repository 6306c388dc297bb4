"""A step as a box of positions, and the affine way in which each tensor's axes follow them."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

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
        """From the lowest position that it takes to the highest."""
        ends = [sorted((times * box[n][0], times * box[n][-1])) for n, times in self.terms]
        return range(
            self.offset + sum(low for low, _ in ends), self.offset + sum(hi for _, hi in ends) + 1
        )

    def leaves(self, box: Box) -> bool:
        reach = self.reach(box)
        return reach.start < 0 or reach.stop > self.length

    def inside(self, box: Box, label: int, always: bool) -> range:
        """Where along a label it is within bounds: for any of the others' positions, or for all."""
        times = dict(self.terms)[label]
        rest = self.reach({**box, label: range(1)})
        lowest, highest = (rest[0], rest[-1]) if always else (rest[-1], rest[0])
        low, high = -lowest, self.length - 1 - highest
        low, high, times = (low, high, times) if times > 0 else (-high, -low, -times)
        whole = box[label]
        start = min(max(-(-low // times), whole.start), whole.stop)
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

    @property
    def axes(self) -> list[Axis]:
        return [axis for access in (*self.inputs, self.result) for axis in access.axes]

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
        return Region(self.box, tuple(inputs), result)


def trimmed(region: Region) -> Region | None:
    """Without the positions whose terms are all left out, and with an axis that is clamped
    throughout fixed at its edge. None if no term is left."""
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
