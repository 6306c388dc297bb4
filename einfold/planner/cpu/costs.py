"""The cost model: what tiles and packs cost, and so which shape and which method are best.

Costs are cycles of one core that does two vector multiply-adds and two vector loads per cycle.
They leave out main memory, which costs every choice about the same. The constants start from those
rates, and were adjusted by timing every choice on some hundreds of random pairs.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cpu.machine import MOST_COLUMNS, Machine, tallest_tile
from einfold.planner.cpu.nest import (
    RESULT,
    Group,
    Groups,
    Pack,
    packed_groups,
    run_length,
    run_start,
    volume,
)

TileShape = tuple[int, int]

ADD_LATENCY = 4
COPY = 2.0  # Per vector.
_TILE_OVERHEAD = 5
_STORE = 1.5
# A dot tile adds up each sum's lanes. A lanes tile stores each one far from the others.
_DOT_FINISH, _LANES_FINISH = 4, 1.8
_LOADS_PER_CYCLE = 1.6
# Where both factors are vectors, twice as many loads straddle two cache lines.
_TWO_VECTOR_DRAG = 1.25
_OVERLAPPED_TERMS = 8  # A sum this short overlaps with the next tile's, which hides its latency.
_GATHER, _GATHER_SETUP = 0.7, 1.5  # Per element.
_TRANSPOSE_ROUND = 0.6  # Per vector.
_SHUFFLE = 2
_PIECE_OF_A_STORE = 2


class Patch(NamedTuple):
    """A rectangle of a block that tiles of one shape cover."""

    height: int
    width: int
    row: int
    column: int
    down: int
    across: int


def best_tile(kind: str, machine: Machine, counts: Sequence[int]) -> tuple[float, TileShape]:
    """The cycles and the shape of the best tile, given the positions in each group. The vectors'
    group is counted in vectors."""
    batch, rows, columns, summed = counts
    best = inf, (0, 0)
    for width in range(1, min(columns, MOST_COLUMNS) + 1):
        tallest = tallest_tile(kind, machine, width, rows)
        if not tallest:
            continue
        balanced = divide_up(rows, divide_up(rows, tallest))
        is_there = tallest_tile(kind, machine, width, balanced) == balanced
        tile, cycles = (balanced if is_there else tallest, width), 0.0
        for patch in cover(kind, machine, tile, rows, columns):
            cycles += patch.down * patch.across * _tile_cycles(kind, machine, patch, summed)
        best = min(best, (cycles * batch, tile))
    return best


def cover(kind: str, machine: Machine, tile: TileShape, rows: int, columns: int) -> list[Patch]:
    """Cover a block with `tile`, and its edges with smaller shapes."""
    patches: list[Patch] = []
    (tallest, width), column = tile, 0
    while column < columns:
        while width > columns - column or not tallest_tile(kind, machine, width, 1):
            width, tallest = width - 1, rows
        across, row = (columns - column) // width, 0
        while row < rows:
            height = tallest_tile(kind, machine, width, min(tallest, rows - row))
            down = (rows - row) // height
            patches.append(Patch(height, width, row, column, down, across))
            row += down * height
        column += across * width
    return patches


def _tile_cycles(kind: str, machine: Machine, patch: Patch, terms: int) -> float:
    height, width, parts = patch.height, patch.width, machine.parts
    loads = float(2 * width if kind == "stream" else height + width)
    if kind == "outer":
        loads = height * parts / 2 + width
    per_term = max(height * width * parts * machine.term_cycles, (loads + 1) / _LOADS_PER_CYCLE)
    per_term += (height + width) / 20  # Between equals, the squarer tile moves less.
    per_term *= 1 if kind == "outer" else _TWO_VECTOR_DRAG
    if terms > _OVERLAPPED_TERMS and kind != "dot":
        per_term = max(per_term, ADD_LATENCY)
    finish = _DOT_FINISH if kind == "dot" else _LANES_FINISH if kind == "lanes" else _STORE
    per_tile = height * width * (finish + parts - 1) + _TILE_OVERHEAD + height + width
    return terms * per_term + per_tile


def best_pack(
    kind: str, groups: Groups, tensor: int, unbroken: Sequence[int], machine: Machine
) -> tuple[float, Pack]:
    """The cycles per vector of the best way to pack a tensor, and that way."""
    (along, inner, outer), lanes = packed_groups(kind, tensor), machine.lanes
    inner_pace, outer_pace = _pace(groups[inner], tensor), _pace(groups[outer], tensor)
    if volume(groups[inner]) == 1 or 0 < outer_pace < inner_pace:
        inner = outer
    if tensor in unbroken or (not unbroken and _holds_whole_vectors(groups[along], tensor, lanes)):
        return COPY, Pack("copy", inner)
    # The lanes' offsets are loaded once for all the inner lines.
    options = [((_GATHER + _GATHER_SETUP / volume(groups[inner])) * lanes + 1, "gather")]
    if machine.can_shuffle and tensor != RESULT:
        options.append((_STORE + _SHUFFLE * _shuffles(groups[along], tensor, lanes), "shuffle"))
    run = run_length(groups[inner][run_start(groups[inner], tensor) :], tensor)
    if run > 1:
        padding = round_up(run, lanes) / run
        cycles = (lanes.bit_length() + 1) * _TRANSPOSE_ROUND
        if tensor == RESULT and not machine.has_free_masks:  # A run's last vector goes in pieces.
            cycles += _PIECE_OF_A_STORE * (run % lanes).bit_count() / divide_up(run, lanes)
        options.append((cycles * padding, "transpose"))
    cycles, method = min(options, key=lambda option: option[0])
    return cycles, Pack(method, inner)


def _holds_whole_vectors(group: Group, tensor: int, lanes: int) -> bool:
    """Whether each vector of a group is neighbours in a tensor, at the block's edges too."""
    axes = [axis for axis in group if axis.extent > 1]
    if not axes or axes[0].strides[tensor] != 1:
        return False
    if axes[0].size % lanes == axes[0].extent % lanes == 0:
        return True
    is_one_run = run_length(axes, tensor) == volume(axes)
    return is_one_run and all(axis.extent == axis.size for axis in axes[:-1])


def _pace(group: Group, tensor: int) -> int:
    """A tensor's shortest stride within a group, or 0."""
    strides = [abs(axis.strides[tensor]) for axis in group if axis.extent > 1]
    return min(strides) if strides else 0


def _shuffles(group: Group, tensor: int, lanes: int) -> int:
    """How many vector-wide loads of a tensor hold the worst of a group's first few vectors."""
    if all(abs(axis.strides[tensor]) >= lanes for axis in group):
        return lanes
    sample, offsets = 3 * lanes, [0]
    for axis in group:
        if len(offsets) < sample:
            steps, stride = min(axis.extent, divide_up(sample, len(offsets))), axis.strides[tensor]
            offsets = [step * stride + offset for step in range(steps) for offset in offsets]
    # Runs that do not divide into vectors are straddled sooner or later.
    most = 2 if 1 < run_length(group, tensor) < volume(group) else 1
    for start in range(0, min(len(offsets), sample), lanes):
        count = end = 0
        for offset in sorted(offsets[start : start + lanes]):
            if not count or offset >= end:
                count, end = count + 1, offset + lanes
        most = max(most, count)
    return most
