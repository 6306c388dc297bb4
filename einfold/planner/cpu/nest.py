"""A step as loops around a block: the records that CPU lowering produces."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up

LEFT, RIGHT, RESULT = TENSORS = 0, 1, 2
BATCH, ROWS, COLUMNS, SUMMED = 0, 1, 2, 3
_FARTHEST = 2**62


class Axis(NamedTuple):
    """A label within one step."""

    label: int
    size: int
    strides: tuple[int, int, int]
    """In left, right and result, in elements."""
    extent: int
    """How much of it one block covers. A loop covers the rest."""

    @property
    def iterations(self) -> int:
        return divide_up(self.size, self.extent)


Group = Sequence[Axis]
"""Axes that a table flattens into one, the fastest first."""
Groups = Sequence[Group]
"""Batch, rows, columns and summed."""


def vector_group(kind: str) -> int:
    """The group that the vectors of a kind of tile run along."""
    return BATCH if kind == "lanes" else SUMMED if kind == "dot" else COLUMNS


def packed_groups(kind: str, tensor: int) -> tuple[int, int, int]:
    """The group that a tensor's packed copy has vectors along, then its other two groups."""
    if kind == "outer":
        return _OUTER[tensor]
    return _LANES[tensor] if kind == "lanes" else _DOT[tensor] if kind == "dot" else _STREAM[tensor]


_OUTER = (ROWS, SUMMED, BATCH), (COLUMNS, SUMMED, BATCH), (COLUMNS, ROWS, BATCH)
_LANES = (BATCH, SUMMED, ROWS), (BATCH, SUMMED, COLUMNS), (BATCH, COLUMNS, ROWS)
_DOT = (SUMMED, ROWS, BATCH), (SUMMED, COLUMNS, BATCH), (COLUMNS, ROWS, BATCH)
_STREAM = (COLUMNS, SUMMED, ROWS), (COLUMNS, SUMMED, BATCH), (COLUMNS, ROWS, BATCH)


class Pack(NamedTuple):
    """How a tensor's block is copied to or from whole vectors."""

    method: str
    inner: int
    """The group that the copy's innermost loop of lines walks."""


class Storage(NamedTuple):
    """How a tensor's elements lie in memory."""

    itemsize: int
    conversion: int = 0
    """Which other dtype than the arithmetic's they have, if not 0. Packing converts them."""
    is_conjugated: bool = False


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
    storages: tuple[Storage, Storage, Storage]
    tile: tuple[int, int]
    strip: int
    """This many columns go past all the rows before the next do. They count as for `tile`."""
    packs: Sequence[Pack | None]
    """For left, right and result. None means in place."""
    unbroken: Sequence[int]
    """The tensors in which each vector must be neighbouring elements."""
    fetched: Sequence[int]
    """The tensors whose next block is fetched into the cache during the work on this one."""
    streams: bool
    """Whether the result is written past the caches."""
    kept_loops: Group
    summed_loops: Group
    chunk: int
    """This many kept iterations go through one summed iteration before any goes on to the next."""
    splits: int
    """The summed iterations are shared among this many partial results, which another nest adds."""
    cycles: float
    """An estimate, for one core."""


class Nest(NamedTuple):
    """A tiling with addresses."""

    tiling: Tiling
    places: Sequence[Place]
    buffers: Sequence[int]
    """The offset of each tensor's packed copy, in private workspace."""
    split_stride: int
    pieces: Group
    """The loops of the fused stage that the nest is in."""
    is_scaled: bool = False
    """Whether it applies the call's `alpha` and `beta`."""


class Stage(NamedTuple):
    """Nests that run one after another, for each piece. Workers share the pieces or, if there is
    one piece and one nest, the nest's iterations."""

    nests: Sequence[Nest]
    pieces: int
    is_shared: bool
    """Whether more than one worker takes part."""
    waits: bool = True
    """Whether the stage before must be over first."""

    @property
    def cycles(self) -> float:
        cycles = 0.0
        for nest in self.nests:
            cycles += nest.tiling.cycles
        return self.pieces * cycles


def volume(axes: Iterable[Axis]) -> int:
    """The positions that a block covers along these axes."""
    return prod(axis.extent for axis in axes)


def iterations(loops: Group) -> int:
    return prod(axis.iterations for axis in loops)


def axes_in(groups: Groups) -> Group:
    return [axis for group in groups for axis in group]


def run_length(axes: Group, tensor: int) -> int:
    """How many of a group's first positions are neighbours in a tensor."""
    run = 1
    for axis in axes:
        if axis.extent > 1 and axis.strides[tensor] != run:
            break
        run *= axis.extent
    return run


def run_start(axes: Group, tensor: int) -> int:
    """Which of a group's axes a tensor's elements are neighbours along, or 0 if none."""
    for position, axis in enumerate(axes):
        if axis.extent > 1 and axis.strides[tensor] == 1:
            return position
    return 0


def common_run(axes: Group, tensors: Sequence[int]) -> int:
    """How many of a group's first positions are neighbours in all these tensors."""
    return min(run_length(axes, tensor) for tensor in tensors) if tensors else volume(axes)


def vector_count(axes: Group, unbroken: Sequence[int], lanes: int) -> int:
    """How many vectors cover a group. Each run ends in a short one, unless it divides evenly."""
    run = common_run(axes, unbroken)
    return volume(axes) // run * divide_up(run, lanes)


def by_stride(axes: Group, tensor: int) -> Group:
    """From the fastest in a tensor to the slowest, and last those that it does not vary along."""
    if len(axes) < 2:
        return axes
    return sorted(axes, key=lambda axis: abs(axis.strides[tensor]) or _FARTHEST)


class PackedLayout(NamedTuple):
    """A packed block is panels; a panel has `width` vectors for each position of the other groups.
    All figures count vectors."""

    width: int
    second_stride: int
    panel_stride: int
    size: int


def packed_layout(tiling: Tiling, groups: Groups, tensor: int, lanes: int) -> PackedLayout:
    """The layout in which a tile reads a packed tensor from one end to the other."""
    along, first, second = packed_groups(tiling.kind, tensor)
    is_vector = along == vector_group(tiling.kind)
    count = vector_count(groups[along], tiling.unbroken if is_vector else (), lanes)
    if along == SUMMED or (along == COLUMNS and tensor == RESULT):
        width = count
    else:
        width = min(tiling.tile[1], count) if along == COLUMNS else 1
    second_stride = width * volume(groups[first])
    # One spare vector keeps the panels from meeting in the same sets of the cache.
    panel_stride = second_stride * volume(groups[second]) + 1
    return PackedLayout(width, second_stride, panel_stride, panel_stride * divide_up(count, width))
