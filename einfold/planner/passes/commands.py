"""What a problem with windows is lowered to: plain problems, with a few copies at the edges."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Schedule, Tensor
from einfold.planner.pairing import Pairing
from einfold.planner.passes.regions import Access, Region


class Slab(NamedTuple):
    """A strided piece of a buffer, counted in elements."""

    buffer: int
    dtype: DType
    offset: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return prod(self.shape)

    def cut(self, axis: int, start: int, stop: int) -> "Slab":
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)


class Run(NamedTuple):
    """A plain problem, on the addresses of these slabs."""

    schedule: Schedule
    operands: tuple[Slab, ...]
    result: Slab
    part: Region | None = None
    """What it works out of a step with windows, with the inputs as they are without margins."""


class Clear(NamedTuple):
    """Fill with the semiring's zero."""

    target: Slab


class Copy(NamedTuple):
    """An axis of length 1 in the source is repeated."""

    source: Slab
    target: Slab


class Add(NamedTuple):
    """Add the source's sum along an axis to the target, in which that axis has length 1."""

    source: Slab
    target: Slab
    axis: int


class TapByTap(NamedTuple):
    """Work out a whole step by `parts.tap_by_tap`."""

    region: Region
    only_if_spoiled: tuple[Slab, ...] = ()
    """If there are any, the step has run already, multiplying these by padding. That gave the right
    answer unless one of them holds something that zero does not absorb, such as NaN."""


Action = Run | Clear | Copy | Add | TapByTap


class Script(NamedTuple):
    """The `code` of a schedule. The buffers are the operands, the result, and then scratch."""

    actions: tuple[Action, ...]
    scratch: Mapping[int, int]
    """Where in the workspace each buffer of scratch starts, in bytes."""
    workspace_bytes: int


def tap_dtype(dtype: DType) -> DType:
    """Taps are added one after another, which single precision could not stand for long."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def whole(access: Access) -> Slab:
    """All of a tensor."""
    shape, strides = tuple(a.length for a in access.axes), tuple(a.stride for a in access.axes)
    return Slab(access.buffer, access.dtype, 0, shape, strides)


def plain_problem(region: Region, like: Problem) -> tuple[Problem, list[Slab]]:
    """A region that is in bounds as a problem, and where its inputs and its result start."""
    accesses = (*region.inputs, region.result)
    offsets, (*inputs, result) = zip(*(access.place(region.box) for access in accesses))
    left, right = inputs[0], inputs[1] if len(inputs) == 2 else ()
    labels = [label for label, positions in region.box.items() if len(positions) > 1]
    batch = tuple(n for n in labels if n in result and n in left and n in right)
    rows = tuple(n for n in labels if n in result and n not in right)
    columns = tuple(n for n in labels if n in result and n in right and n not in left)
    summed = tuple(n for n in labels if n not in result)
    tensors = tuple(
        Tensor(number, {n: strides.get(n, 0) for n in batch + own + summed}, access.dtype)
        for number, (access, strides, own) in enumerate(zip(region.inputs, inputs, (rows, columns)))
    )
    problem = like._replace(
        sizes=[len(region.box.get(n, [0])) for n in range(max(region.box, default=-1) + 1)],
        operands=tensors,
        pairings=(Pairing(tuple(range(len(inputs))), len(inputs), batch, rows, columns, summed),),
        dtype=region.result.dtype,
        result=result,
    )
    return problem, [Slab(a.buffer, a.dtype, offset) for a, offset in zip(accesses, offsets)]
