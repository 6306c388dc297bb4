"""How much of each label one block covers: enough for the tiles, few enough for the cache, and
long enough runs of each large tensor for main memory."""

from collections.abc import Sequence
from math import gcd, prod

from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cpu.choice import NO_TENSOR, Choice
from einfold.planner.cpu.machine import DOT_WAYS, Machine
from einfold.planner.cpu.nest import (
    BATCH,
    COLUMNS,
    RESULT,
    RIGHT,
    ROWS,
    SUMMED,
    TENSORS,
    Axis,
    Groups,
    axes_in,
    by_stride,
    packed_groups,
    vector_group,
    volume,
)

# Tables are read along with the data, so a group has at most this many entries in a block.
_MOST_ENTRIES = 512
_MOST_DOT_VECTORS = 256
# Rounding error grows with a chain of additions, so a long sum in single precision has short ones.
_LONG_SUM, _LONG_SUM_CHAIN = 2**20, 64
_ROW_UNIT = 24  # The usual heights of tiles all divide it.
_SHORTEST_RUN_BYTES = 128  # Two cache lines, so that at least one is used whole.
_WHOLE_BYTES = 384
_LONGEST_RUN_BYTES = 16384  # Main memory gets no faster beyond this.
_FEW_STREAMS, _MOST_STREAMS = 4, 32  # The most is about as many as a hardware prefetcher follows.
# This block and the one being fetched both stay in the cache, with room to spare.
_BLOCKS_PER_CACHE = 8
# A matrix product keeps a right block in the cache while rows of the left pass by it. These were
# picked by timing products beside OpenBLAS; half or twice any of them costs a few per cent.
_OUTER_TERM_BYTES, _OUTER_LEAST_TERMS = 2048, 256
_OUTER_VECTORS, _OUTER_ROWS = 64, 96
_RIGHT_SHARE, _STRIP_SHARE = 0.4, 0.5
_ROWS_PER_CACHE = 128  # With fewer rows the right block is used up at once, so it can be smaller.
_OTHER_SIDE = 32  # Rows and columns of the other kinds: enough to pay for packing.
# A lanes tile writes each of its sums to another place, so it should stay long in few places.
_WRITTEN_RUN_BYTES, _WRITTEN_SIDE = 1024, 24
_NO_BUDGET = -1
# A block may be this many strips wide, so that its left rows are fetched and packed less often.
_STRIPS, _ROWS_WORTH_STRIPS, _TERMS_WORTH_STRIPS = 4, 128, 128
_WIDEST_STRIP_BYTES = 2048  # A cache that holds more columns than this is better without strips.


def strip_width(machine: Machine, counts: Sequence[int], tile_width: int) -> int:
    """How many of a block's vectors of columns stay in the cache together, given its counts."""
    column_bytes = counts[SUMMED] * machine.lanes * machine.itemsize
    strips = divide_up(counts[COLUMNS] * column_bytes, int(machine.cache_bytes * _STRIP_SHARE))
    return round_up(divide_up(counts[COLUMNS], strips), tile_width)


class Block:
    """The extents of a block. They start at 1 and grow, the most needed first."""

    def __init__(self, choice: Choice) -> None:
        machine = choice.product.machine
        self._choice, self._groups = choice, choice.groups
        self._itemsize = machine.itemsize
        self._lanes = 1 if choice.kind == "scalar" else machine.lanes
        # The width of the tile that does most of the work.
        self._tile_vectors = 3 if choice.kind == "outer" and machine.registers < 32 else 4
        if volume(choice.groups[ROWS]) < 4:
            self._tile_vectors = 4
        self._along = vector_group(choice.kind)
        self._cache = machine.cache_bytes // self._itemsize
        self._group_of = {
            axis.label: at for at, group in enumerate(choice.groups) for axis in group
        }
        self._extents = {label: 1 for label in self._group_of}  # noqa: C420
        self._volumes = [1, 1, 1, 1]
        self._limits = [_MOST_ENTRIES] * 4
        vectors = _MOST_DOT_VECTORS if choice.kind == "dot" else _MOST_ENTRIES
        self._limits[self._along] = vectors * self._lanes
        # A step that only sums may be adding up the partial results of a long one.
        is_long = volume(choice.groups[SUMMED]) >= _LONG_SUM or choice.product.ones != NO_TENSOR
        if is_long and machine.is_inexact and machine.itemsize == 4 * machine.parts:
            chains = self._lanes if choice.kind == "dot" else 1
            if choice.kind == "dot" and not (choice.groups[ROWS] or choice.groups[COLUMNS]):
                chains *= DOT_WAYS
            self._limits[SUMMED] = _LONG_SUM_CHAIN * chains
        self._fill()

    def groups(self) -> Groups:
        extents = self._extents
        return [
            [Axis(n, size, strides, extents[n]) for n, size, strides, _ in group]
            for group in self._groups
        ]

    def count(self, group: int) -> int:
        """How many blocks cover a group."""
        return prod(divide_up(axis.size, self._extents[axis.label]) for axis in self._groups[group])

    def halve(self) -> bool:
        """Make twice as many blocks by cutting a kept label, if one is long enough."""
        least = [1, _ROW_UNIT // 3, 1, 1]
        least[self._along] = 2 * self._lanes
        # Both halves need the whole of the tensor that lacks the label, so that should be small.
        for group in (BATCH, *sorted((ROWS, COLUMNS), key=lambda at: -self._volumes[at])):
            if self._volumes[group] >= 2 * least[group]:
                axis = [a for a in self._groups[group] if self._extents[a.label] > 1][-1]
                extent = self._extents[axis.label]
                half = self._fit(axis, divide_up(extent, 2))
                if half < extent:
                    self._set(axis, half)
                    return True
        return False

    def _fill(self) -> None:
        choice, product = self._choice, self._choice.product
        large = [
            tensor
            for tensor, elements in enumerate(product.elements())
            if product.has_strides(tensor) and (product.cold[tensor] or elements > self._cache // 4)
        ]
        summed = self._groups[SUMMED]
        near = 2 * self._tile_vectors * choice.product.machine.lanes
        jumps = bool(summed) and abs(summed[0].strides[RIGHT]) > near
        if jumps and choice.kind != "dot" and RIGHT in large and RIGHT not in choice.packed:
            # Each term is a stream of its own. With no arithmetic to speak of, fewer flow faster.
            only_reads = product.cold[RIGHT] and volume(self._groups[ROWS]) <= 2
            self._limits[SUMMED] = _FEW_STREAMS if only_reads else _MOST_STREAMS

        self._grow(self._along, self._tile_vectors * self._lanes)
        for tensor in large:
            self._lengthen(tensor, _SHORTEST_RUN_BYTES // self._itemsize, _NO_BUDGET)
        if choice.kind == "outer":
            self._grow_for_outer_tiles()
        else:
            side = _OTHER_SIDE
            if choice.kind == "lanes" and RESULT in large:
                self._lengthen(RESULT, _WRITTEN_RUN_BYTES // self._itemsize, _NO_BUDGET)
                side = _WRITTEN_SIDE
            self._grow(ROWS, side)
            self._grow(COLUMNS, side)
            self._grow(SUMMED, self._room(SUMMED, self._cache // 4))

        budget = max(self._cache // _BLOCKS_PER_CACHE, self._footprint())
        run_bytes = _SHORTEST_RUN_BYTES
        while run_bytes < _LONGEST_RUN_BYTES and large:
            run_bytes *= 4
            for tensor in large:
                self._lengthen(tensor, run_bytes // self._itemsize, budget)
        self._grow(self._along, self._room(self._along, budget))
        for group in (SUMMED, COLUMNS, ROWS, BATCH):
            if group != self._along:
                self._grow(group, self._room(group, budget))

    def _grow_for_outer_tiles(self) -> None:
        terms = max(_OUTER_TERM_BYTES // self._itemsize, _OUTER_LEAST_TERMS)
        self._grow(SUMMED, min(terms, self._limits[SUMMED]))
        rows = volume(self._groups[ROWS])
        share = min(_RIGHT_SHARE, rows / _ROWS_PER_CACHE)
        vectors = int(self._cache * share) // self._volumes[SUMMED] // self._lanes
        vectors = min(max(vectors, 2 * self._tile_vectors), _OUTER_VECTORS)
        is_narrow = vectors * self._lanes * self._itemsize <= _WIDEST_STRIP_BYTES
        if (
            is_narrow
            and rows >= _ROWS_WORTH_STRIPS
            and self._volumes[SUMMED] >= _TERMS_WORTH_STRIPS
        ):
            vectors *= _STRIPS
        self._grow(COLUMNS, vectors * self._lanes)
        self._grow(ROWS, rows if rows <= 2 * _OUTER_ROWS else _OUTER_ROWS)

    def _footprint(self) -> int:
        return sum(self._block_elements(tensor) for tensor in TENSORS)

    def _block_elements(self, tensor: int) -> int:
        if tensor == self._choice.product.ones:
            return 0
        first, second, third = packed_groups(self._choice.kind, tensor)
        return self._volumes[first] * self._volumes[second] * self._volumes[third]

    def _room(self, group: int, budget: int) -> int:
        """The largest volume of a group at which the block stays within a budget of elements."""
        growing = fixed = 0
        for tensor in TENSORS:
            if group in packed_groups(self._choice.kind, tensor):
                growing += self._block_elements(tensor)
            else:
                fixed += self._block_elements(tensor)
        room = (budget - fixed) * self._volumes[group] // max(growing, 1)
        return min(room, self._limits[group])

    def _grow(self, group: int, target: int) -> None:
        for axis in self._groups[group]:
            if not self._widen(axis, target * self._extents[axis.label] // self._volumes[group]):
                return

    def _lengthen(self, tensor: int, run: int, budget: int) -> None:
        """Widen a tensor's fastest labels until the block holds `run` of its neighbours."""
        for axis in by_stride(axes_in(self._groups), tensor):
            if not axis.strides[tensor] or run <= 1:
                return
            # A short axis is better whole: each cut leaves two cache lines half used.
            is_short = abs(axis.strides[tensor]) == 1 and axis.size * self._itemsize <= _WHOLE_BYTES
            wanted = max(run, axis.size) if is_short else run
            if budget != _NO_BUDGET:
                group = self._group_of[axis.label]
                room = self._room(group, budget)
                wanted = min(run, room * self._extents[axis.label] // self._volumes[group])
            if not self._widen(axis, wanted):
                return
            run = divide_up(run, axis.size)

    def _widen(self, axis: Axis, wanted: int) -> bool:
        """Raise an extent to about `wanted`, and say whether it now covers the whole label."""
        if wanted > self._extents[axis.label]:
            self._set(axis, max(self._fit(axis, wanted), self._extents[axis.label]))
        return self._extents[axis.label] == axis.size

    def _fit(self, axis: Axis, wanted: int) -> int:
        """An extent near `wanted` that cuts a label into even iterations and whole tiles."""
        if 4 * axis.size <= 5 * wanted:  # A quarter too much beats a second iteration.
            return axis.size
        group = self._group_of[axis.label]
        unit = _ROW_UNIT if group == ROWS else 1
        if group == self._along:
            unit = self._lanes * (1 if group == SUMMED else self._tile_vectors)
        for inner in self._groups[group]:
            if inner.label == axis.label:
                break
            unit = unit // gcd(unit, self._extents[inner.label])
        while unit > wanted:
            unit //= 3 if unit % 3 == 0 else 2
        even = divide_up(axis.size, divide_up(axis.size, wanted))
        return min(round_up(even, unit), axis.size)

    def _set(self, axis: Axis, extent: int) -> None:
        group = self._group_of[axis.label]
        self._volumes[group] = self._volumes[group] // self._extents[axis.label] * extent
        self._extents[axis.label] = extent
