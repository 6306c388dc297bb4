"""A problem as CPU lowering takes it: numbers alone, which compiled code can read."""

from collections.abc import Sequence
from typing import NamedTuple

from einfold.planner.cpu.machine import Machine
from einfold.planner.cpu.nest import Storage
from einfold.planner.lowering import Strides
from einfold.planner.pairing import Pairing


class CpuOperand(NamedTuple):
    number: int
    strides: Strides
    storage: Storage


class CpuProblem(NamedTuple):
    """The fields are those of `Problem`."""

    machine: Machine
    sizes: Sequence[int]
    operands: Sequence[CpuOperand]
    pairings: Sequence[Pairing]
    result: Strides | None
    result_storage: Storage
    is_scaled: bool
