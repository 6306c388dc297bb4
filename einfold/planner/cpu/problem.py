"""A problem as CPU lowering takes it: numbers alone, which compiled code can read."""

from collections.abc import Sequence
from typing import NamedTuple

from einfold.planner.cpu.machine import Machine
from einfold.planner.lowering import Strides
from einfold.planner.pairing import Pairing


class CpuOperand(NamedTuple):
    number: int
    strides: Strides
    itemsize: int


class CpuProblem(NamedTuple):
    """The fields are those of `Problem`."""

    machine: Machine
    sizes: Sequence[int]
    operands: Sequence[CpuOperand]
    pairings: Sequence[Pairing]
    result: Strides | None
    result_itemsize: int
