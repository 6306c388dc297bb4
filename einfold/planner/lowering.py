"""Lower: the records that go into and come out of each device's lowering."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from einfold.planner.bind import Labels, Shape
from einfold.planner.dtypes import DType
from einfold.planner.pairing import Pairing
from einfold.planner.semiring import SUM_PRODUCT, Semiring

Strides = Mapping[int, int]
"""The distance, in elements, between neighbours along each label. It may be zero or negative."""
Sizes = Sequence[int] | Mapping[int, int]
"""The size of each label."""


class Tensor(NamedTuple):
    """A tensor that exists before the run: an address, given later, and a stride per label."""

    number: int
    strides: Strides
    dtype: DType
    is_conjugated: bool = False
    """Whether its values are the complex conjugates of those in memory."""


class Problem(NamedTuple):
    """What a device is asked to run. No label has size 0 or 1."""

    sizes: Sequence[int]
    operands: tuple[Tensor, ...]
    """In the order in which their arrays are passed."""
    pairings: tuple[Pairing, ...]
    """Each tensor is read by one later pairing, and the last pairing makes the result."""
    dtype: DType
    """The dtype of the result."""
    result: Strides | None
    """The result's strides, or None to let the lowering choose a dense layout."""
    precision: str
    semiring: Semiring = SUM_PRODUCT
    is_scaled: bool = False
    """Whether each run brings factors, as `Runner.run` describes them."""


class Rescaling(NamedTuple):
    """Where a run scales tensors by powers of two, which `scaled_einsum` adds up."""

    tensors: Sequence[int] = ()
    """A step's result is scaled in place, and an operand in a copy."""
    ceiling: int = 0
    """Each one's largest part is brought to just under 2 to this power, the result's to 1."""
    is_frugal: bool = False
    """Whether it runs so seldom that memory matters more than time."""


class Step(NamedTuple):
    """How one pairing runs."""

    pairing: Pairing
    kernel: str
    """The kernel's name, and whatever else explains the step's speed, in a few words."""
    layout: Labels
    """The result's labels, from the slowest in memory to the fastest."""
    offset: int | None
    """The result's place in the workspace, in bytes, if it has one."""
    taps: int = 0
    """The most taps that it may have to add up one by one, if it has windows."""


class Schedule(NamedTuple):
    """A lowered problem. An executor runs it and decides nothing."""

    problem: Problem
    steps: tuple[Step, ...]
    result: Strides
    peak_bytes: int
    """Working memory, beyond the operands and the result."""
    code: Any = None
    """The device's own record of its loops, blocks and launches."""


def label_strides(axes: Labels, shape: Sequence[int], strides: Iterable[int]) -> dict[int, int]:
    """From a stride per axis to a stride per label. A diagonal adds the strides of its axes."""
    result: dict[int, int] = {}
    for label, length, stride in zip(axes, shape, strides):
        if length != 1:
            result[label] = result.get(label, 0) + stride
    return result


def dense_strides(layout: Sequence[int], sizes: Sizes) -> dict[int, int]:
    """The strides of a tensor without gaps, from its labels, slowest first."""
    strides: dict[int, int] = {}
    stride = 1
    for label in reversed(layout):
        strides[label] = stride
        stride *= sizes[label]
    return strides


def contiguous_strides(shape: Shape, order: str = "C") -> list[int]:
    """Strides in elements, in Fortran's order for `"F"` and otherwise in C's."""
    axes = list(range(len(shape)))
    strides = dense_strides(list(reversed(axes)) if order == "F" else axes, shape)
    return [strides[axis] for axis in axes]


def layout_of(strides: Strides) -> Labels:
    """Labels from the slowest in memory to the fastest."""
    return tuple(sorted(strides, key=lambda label: -abs(strides[label])))


def axes_of(strides: Strides) -> Labels:
    """The labels that move through memory, slowest first."""
    return tuple(label for label in layout_of(strides) if strides[label])


def packed(strides: Strides, sizes: Sequence[int]) -> dict[int, int]:
    """The strides of a copy without gaps."""
    return dict.fromkeys(strides, 0) | dense_strides(axes_of(strides), sizes)
