"""Copies of a tensor with margins, in which a window that would leave its axis stays in bounds."""

from collections.abc import Iterator, Sequence

from einfold.planner.dtypes import DType
from einfold.planner.lowering import dense_strides
from einfold.planner.passes.commands import Add, Clear, Copy, View, view_of
from einfold.planner.passes.regions import Access, Box


class Margined:
    """A dense copy of a tensor, with the given range of each of its axes."""

    def __init__(
        self, original: Access, ranges: Sequence[range], buffer: int, dtype: DType
    ) -> None:
        axes = original.axes
        layout = sorted(range(len(axes)), key=lambda at: -abs(axes[at].stride))
        strides = dense_strides(layout, list(map(len, ranges)))
        self.access = Access(
            buffer,
            dtype,
            tuple(
                axis._replace(length=len(span), stride=strides[at], offset=axis.offset - span.start)
                for at, (axis, span) in enumerate(zip(axes, ranges))
            ),
        )
        self.outside, self.inside = view_of(original), view_of(self.access)
        """The elements that the two have in common, as views of the original and of the copy."""
        self._common = []
        for at, (axis, span) in enumerate(zip(axes, ranges)):
            start, stop = max(span.start, 0), min(span.stop, axis.length)
            self._common.append((start - span.start, stop - span.start))
            self.outside = self.outside.cut(at, start, stop)
            self.inside = self.inside.cut(at, *self._common[-1])

    def filling(self) -> list[Clear | Copy]:
        """The commands that put the boundary in the margins, once the inside is there."""
        return [
            Copy(edge, margin) if self.access.axes[at].clamps else Clear(margin)
            for at, margin, edge in reversed(list(self._margins()))
        ]

    def folding(self) -> list[Add]:
        """The commands that move clamped writes from the margins to the inside."""
        margins = self._margins()
        return [
            Add(margin, edge, at) for at, margin, edge in margins if self.access.axes[at].clamps
        ]

    def _margins(self) -> Iterator[tuple[int, View, View]]:
        """Each margin, with its axis and the edge beside it. One axis is peeled after another."""
        rest = view_of(self.access)
        for at, (start, stop) in enumerate(self._common):
            if start:
                yield at, rest.cut(at, 0, start), rest.cut(at, start, start + 1)
            if stop < rest.shape[at]:
                yield at, rest.cut(at, stop, rest.shape[at]), rest.cut(at, stop - 1, stop)
            rest = rest.cut(at, start, stop)


def margins_needed(access: Access, box: Box) -> list[range]:
    """The range of each axis that a box reads, if any leaves its bounds."""
    leaves = any(axis.leaves(box) for axis in access.axes)
    return [axis.reach(box) for axis in access.axes] if leaves else []
