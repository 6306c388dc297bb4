"""A step as loops around a block: the records that CPU lowering produces."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.cpu.machine import Machine
from einfold.planner.dtypes import DType

LEFT, RIGHT, RESULT = TENSORS = range(3)
BATCH, ROWS, COLUMNS, SUMMED = range(4)


class Axis(NamedTuple):
    """A label within one step."""

    label: int
    size: int
    strides: tuple[int, int, int]
    """In left, right and result, in elements."""
    extent: int
    """How much of it one block covers. A loop covers the rest."""

    @property
    def turns(self) -> int:
        return -(-self.size // self.extent)


Group = tuple[Axis, ...]
"""Axes that a table flattens into one, the fastest first."""
Groups = tuple[Group, ...]
"""Batch, rows, columns and summed."""

VECTOR_GROUP = {
    "outer": COLUMNS,
    "lanes": BATCH,
    "stream": COLUMNS,
    "dot": SUMMED,
    "scalar": COLUMNS,
}
PACKED_GROUPS: dict[str, tuple[tuple[int, int, int], ...]] = {
    "outer": ((ROWS, SUMMED, BATCH), (COLUMNS, SUMMED, BATCH), (COLUMNS, ROWS, BATCH)),
    "lanes": ((BATCH, SUMMED, ROWS), (BATCH, SUMMED, COLUMNS), (BATCH, COLUMNS, ROWS)),
    "stream": ((COLUMNS, SUMMED, ROWS), (COLUMNS, SUMMED, BATCH), (COLUMNS, ROWS, BATCH)),
    "dot": ((SUMMED, ROWS, BATCH), (SUMMED, COLUMNS, BATCH), (COLUMNS, ROWS, BATCH)),
    "scalar": ((COLUMNS, SUMMED, ROWS), (COLUMNS, SUMMED, BATCH), (COLUMNS, ROWS, BATCH)),
}
"""For each tensor, the group that its packed copy has vectors along, then its other two groups."""


class Pack(NamedTuple):
    """How a tensor's block is copied to or from whole vectors."""

    method: str
    inner: int
    """The group that the copy's innermost loop of lines walks."""


class Place(NamedTuple):
    """Where a tensor is."""

    home: str
    """`"operand"`, `"result"`, `"shared"` or `"private"` workspace, or the constant `"ones"`."""
    offset: int = 0
    """In bytes."""
    operand: int = 0


class Tiling(NamedTuple):
    """How a step's arithmetic is cut into blocks and tiles."""

    kind: str
    groups: Groups
    stored: tuple[DType, ...]
    """Each tensor's dtype in memory. Half precision is converted as it is packed."""
    tile: tuple[int, int]
    packs: tuple[Pack | None, ...]
    """For left, right and result. None means in place."""
    unbroken: tuple[int, ...]
    """The tensors in which each vector must be neighbouring elements."""
    fetched: tuple[int, ...]
    """The tensors whose next block is fetched into the cache during the work on this one."""
    streams: bool
    """Whether the result is written past the caches."""
    kept_loops: Group
    summed_loops: Group
    chunk: int
    """This many kept turns go through one summed turn before any goes on to the next."""
    splits: int
    """The summed turns are shared among this many partial results, which another nest adds."""
    cycles: float
    """An estimate, for one core."""

    @property
    def kept_turns(self) -> int:
        return prod([axis.turns for axis in self.kept_loops])

    @property
    def summed_turns(self) -> int:
        return prod([axis.turns for axis in self.summed_loops])


class Nest(NamedTuple):
    """A tiling with addresses."""

    tiling: Tiling
    places: tuple[Place, ...]
    buffers: tuple[int, ...]
    """The offset of each tensor's packed copy, in private workspace."""
    split_stride: int
    pieces: Group
    """The loops of the fused stage that the nest is in."""


class Stage(NamedTuple):
    """Nests that run one after another, for each piece. Workers share the pieces or, if there is
    one piece and one nest, the nest's turns."""

    nests: tuple[Nest, ...]
    pieces: int
    is_shared: bool
    """Whether more than one worker takes part."""
    waits: bool = True
    """Whether the stage before must be over first."""

    @property
    def cycles(self) -> float:
        return self.pieces * sum(nest.tiling.cycles for nest in self.nests)


class Program(NamedTuple):
    """The `code` of a CPU schedule."""

    machine: Machine
    stages: tuple[Stage, ...]
    workers: int
    shared_bytes: int
    private_bytes: int
    """For each worker."""

    @property
    def workspace_bytes(self) -> int:
        return self.shared_bytes + self.workers * self.private_bytes


def volume(axes: Iterable[Axis]) -> int:
    """The positions that a block covers along these axes."""
    return prod([axis.extent for axis in axes])


def run_length(axes: Iterable[Axis], tensors: Sequence[int]) -> int:
    """How many of a group's first positions are neighbours in all these tensors."""
    run = 1
    for axis in axes:
        if axis.extent > 1:
            for tensor in tensors:
                if axis.strides[tensor] != run:
                    return run
            run *= axis.extent
    return run


def vector_count(axes: Group, unbroken: Sequence[int], lanes: int) -> int:
    """How many vectors cover a group. Each run ends in a short one, unless it divides evenly."""
    run = run_length(axes, unbroken)
    return volume(axes) // run * -(-run // lanes)


def by_stride(axes: Iterable[Axis], tensor: int) -> Group:
    """From the fastest in a tensor to the slowest, and last those that it does not vary along."""
    return tuple(sorted(axes, key=lambda axis: abs(axis.strides[tensor]) or float("inf")))


class PackedLayout(NamedTuple):
    """A packed block is panels; a panel has `width` vectors for each position of the other groups.
    All figures count vectors."""

    width: int
    second_stride: int
    panel_stride: int
    size: int


def packed_layout(tiling: Tiling, groups: Groups, tensor: int, lanes: int) -> PackedLayout:
    """The layout in which a tile reads a packed tensor from one end to the other."""
    along, first, second = PACKED_GROUPS[tiling.kind][tensor]
    is_vector = along == VECTOR_GROUP[tiling.kind]
    count = vector_count(groups[along], tiling.unbroken if is_vector else (), lanes)
    if along == SUMMED or (along == COLUMNS and tensor == RESULT):
        width = count
    else:
        width = min(tiling.tile[1], count) if along == COLUMNS else 1
    second_stride = width * volume(groups[first])
    # One spare vector keeps the panels from meeting in the same sets of the cache.
    panel_stride = second_stride * volume(groups[second]) + 1
    return PackedLayout(width, second_stride, panel_stride, panel_stride * -(-count // width))
