"""A list of commands: what a problem becomes when one of the device's schedules cannot do it all.

Most commands are plain problems, which any backend can lower. The others fill or copy margins,
scale a piece into the result, keep a tensor in range, or say how much is done.
"""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Schedule, Tensor
from einfold.planner.pairing import Pairing
from einfold.planner.passes.regions import Access, Region
from einfold.planner.semiring import SUM_PRODUCT


class View(NamedTuple):
    """Some elements of a buffer. The offset and the strides count elements."""

    buffer: int
    dtype: DType
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return prod(self.shape)

    def cut(self, axis: int, start: int, stop: int) -> "View":
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)


class Contract(NamedTuple):
    """Run one of the device's own schedules on the addresses of these views."""

    schedule: Schedule
    operands: tuple[View, ...]
    result: View
    region: Region | None = None
    """If it is a region of one step, this has that step's inputs as they are without margins."""


class Clear(NamedTuple):
    """Fill the target with the semiring's zero."""

    target: View


class Copy(NamedTuple):
    """Copy the source to the target. An axis of length 1 in the source is repeated."""

    source: View
    target: View


class Add(NamedTuple):
    """Add the source's sum along an axis to the target, in which that axis has length 1."""

    source: View
    target: View
    axis: int


class Combine(NamedTuple):
    """Make the target `alpha * product + beta * target`, with the run's factors."""

    product: View
    target: View
    spare: View | None
    """Room for the target in the product's dtype, if it has another."""


class TapByTap(NamedTuple):
    """Work out a whole step by `tap_by_tap`, which multiplies nothing by padding."""

    region: Region


class Repair(NamedTuple):
    """The step has just run, and multiplied the `suspects` by padding. If one of them holds what
    zero does not absorb, such as infinity, work the step out again as `TapByTap` does."""

    region: Region
    suspects: tuple[View, ...]


class Checkpoint(NamedTuple):
    """Wait for the device, and tell the caller how many terms have been added up so far."""

    terms: int


class Rescale(NamedTuple):
    """Scale the target by a power of two, so that its largest part is just under `2**ceiling`."""

    target: View
    ceiling: int


Command = Contract | Clear | Copy | Add | Combine | TapByTap | Repair | Checkpoint | Rescale


class CommandList(NamedTuple):
    """The `code` of a schedule. The buffers are the operands, the result, and then scratch."""

    commands: tuple[Command, ...]
    scratch: Mapping[int, int]
    """Where in the workspace each buffer of scratch starts, in bytes."""
    workspace_bytes: int


def tap_dtype(dtype: DType) -> DType:
    """Taps are added one after another, which would soon lose digits in single precision."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def view_of(access: Access) -> View:
    """A view of the whole tensor."""
    shape, strides = tuple(a.length for a in access.axes), tuple(a.stride for a in access.axes)
    return View(access.buffer, access.dtype, 0, shape, strides)


def copy_problem(source: View, target: View, like: Problem) -> Problem:
    """The problem that does what `Copy` does."""
    labels = tuple(at for at, length in enumerate(target.shape) if length > 1)
    strides = {n: source.strides[n] * (source.shape[n] > 1) for n in labels}
    return like._replace(
        sizes=target.shape,
        operands=(Tensor(0, strides, source.dtype),),
        pairings=(Pairing((0,), 1, (), labels, (), ()),),
        dtype=target.dtype,
        result={n: target.strides[n] for n in labels},
        semiring=SUM_PRODUCT,
    )


def plain_problem(region: Region, like: Problem) -> tuple[Problem, list[View]]:
    """The problem of a region that stays in bounds, and where its inputs and its result start."""
    accesses = (*region.inputs, region.result)
    offsets, (*inputs, result) = zip(*(access.place(region.box) for access in accesses))
    left, right = inputs[0], inputs[1] if len(inputs) == 2 else ()
    labels = [label for label, positions in region.box.items() if len(positions) > 1]
    batch = tuple(n for n in labels if n in result and n in left and n in right)
    rows = tuple(n for n in labels if n in result and n not in right)
    columns = tuple(n for n in labels if n in result and n in right and n not in left)
    summed = tuple(n for n in labels if n not in result)
    tensors = tuple(
        Tensor(
            number,
            {n: strides.get(n, 0) for n in batch + own + summed},
            access.dtype,
            number in region.conjugated,
        )
        for number, (access, strides, own) in enumerate(zip(region.inputs, inputs, (rows, columns)))
    )
    problem = like._replace(
        sizes=[len(region.box.get(n, [0])) for n in range(max(region.box, default=-1) + 1)],
        operands=tensors,
        pairings=(Pairing(tuple(range(len(inputs))), len(inputs), batch, rows, columns, summed),),
        dtype=region.result.dtype,
        result=result,
    )
    return problem, [View(a.buffer, a.dtype, offset) for a, offset in zip(accesses, offsets)]
