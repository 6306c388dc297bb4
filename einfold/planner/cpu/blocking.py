"""How much of each label one block covers: enough for the tiles, few enough for the cache, and
long enough runs of each large tensor for main memory."""

from collections.abc import Sequence
from math import gcd

from einfold.planner.cpu.choice import Choice
from einfold.planner.cpu.machine import Machine
from einfold.planner.cpu.nest import (
    BATCH,
    COLUMNS,
    PACKED_GROUPS,
    RESULT,
    RIGHT,
    ROWS,
    SUMMED,
    TENSORS,
    VECTOR_GROUP,
    Axis,
    Groups,
    by_stride,
)

# Tables are read along with the data, so a group has at most this many entries in a block.
_MOST_ENTRIES = 512
_SHORTEST_RUN_BYTES = 128  # Two cache lines, so that at least one is used whole.
_LONGEST_RUN_BYTES = 16384  # Long enough for the hardware prefetcher to get ahead.
_MOST_STREAMS = 32
_BLOCKS_PER_CACHE = 8
_OUTER_TERM_BYTES = 2048
_RIGHT_SHARE = 0.4
_OUTER_VECTORS = 64
_OUTER_ROWS = 96


class Block:
    """The extents of a block, while they are being chosen."""

    def __init__(self, choice: Choice, groups: Groups, machine: Machine) -> None:
        self._choice, self._groups = choice, groups
        self._itemsize = choice.task.dtype.itemsize
        self._lanes = 1 if choice.kind == "scalar" else machine.isa.lanes(choice.task.dtype)
        self._along = VECTOR_GROUP[choice.kind]
        self._cache = machine.cache_bytes // self._itemsize
        self._extents = {axis.label: 1 for group in groups for axis in group}
        self._group_of = {axis.label: at for at, group in enumerate(groups) for axis in group}
        self.volumes = [1, 1, 1, 1]
        self._limits = [_MOST_ENTRIES] * 4
        self._limits[self._along] *= self._lanes
        if choice.kind == "dot":
            self._limits[SUMMED] //= 2

    def groups(self) -> Groups:
        return tuple(
            tuple(
                [
                    Axis(label, size, strides, self._extents[label])
                    for label, size, strides, _ in group
                ]
            )
            for group in self._groups
        )

    def fill(self) -> None:
        choice, lanes = self._choice, self._lanes
        elements = choice.task.elements()
        large = [
            tensor
            for tensor in TENSORS
            if (choice.task.cold[tensor] or elements[tensor] > self._cache // 4)
            and not (tensor == RESULT and choice.task.is_free)
        ]
        streams_right = choice.kind != "dot" and RIGHT in large and RIGHT not in choice.packed
        if streams_right and self._jumps(RIGHT):
            self._limits[SUMMED] = _MOST_STREAMS

        self._grow(self._along, 4 * lanes)
        for tensor in large:
            self._lengthen(tensor, _SHORTEST_RUN_BYTES // self._itemsize)
        if choice.kind == "outer":
            self._fill_for_outer_tiles()
        else:
            self._grow(ROWS, 32)
            self._grow(COLUMNS, 32)
            self._grow(SUMMED, self._room(SUMMED, self._cache // 4, 256 * lanes))

        budget = max(self._cache // _BLOCKS_PER_CACHE, self._footprint())
        run = _SHORTEST_RUN_BYTES
        while run < _LONGEST_RUN_BYTES and large:
            run *= 4
            for tensor in large:
                self._lengthen(tensor, run // self._itemsize, budget)
        for group in dict.fromkeys((self._along, SUMMED, COLUMNS, ROWS, BATCH)):
            self._grow(group, self._room(group, budget, self._limits[group]))

    def halve(self) -> bool:
        """Make twice as many blocks by cutting a kept label, if one is long enough."""
        floor = [1, 8, 1, 0]
        floor[self._along] = 2 * self._lanes
        # Both halves need the whole of the tensor that lacks the label, so that should be small.
        for group in (BATCH, *sorted((ROWS, COLUMNS), key=lambda at: -self.volumes[at])):
            if self.volumes[group] >= 2 * floor[group]:
                axis = next(a for a in reversed(self._groups[group]) if self._extents[a.label] > 1)
                extent = self._extents[axis.label]
                half = self._fit(axis, -(-extent // 2))
                if half < extent:
                    self._set(axis, half)
                    return True
        return False

    def turns(self, groups: Sequence[int]) -> int:
        count = 1
        for group in groups:
            for axis in self._groups[group]:
                count *= -(-axis.size // self._extents[axis.label])
        return count

    def _fill_for_outer_tiles(self) -> None:
        """The right block waits in the cache while rows of the left pass by it."""
        self._grow(SUMMED, min(max(_OUTER_TERM_BYTES // self._itemsize, 256), self._limits[SUMMED]))
        rows = 1
        for axis in self._groups[ROWS]:
            rows *= axis.size
        # With few rows the right block is used at once, so it need not be large.
        right = min(int(self._cache * _RIGHT_SHARE), self._cache * rows // 128)
        self._grow(
            COLUMNS,
            min(max(right // self.volumes[SUMMED], 8 * self._lanes), _OUTER_VECTORS * self._lanes),
        )
        self._grow(ROWS, _OUTER_ROWS)

    def _jumps(self, tensor: int) -> bool:
        """Whether a tile's walk along the summed labels leaves the hardware prefetcher behind."""
        summed = self._groups[SUMMED]
        return bool(summed) and abs(summed[0].strides[tensor]) > 8 * self._lanes

    def _footprint(self) -> int:
        return sum(self._block_elements(tensor) for tensor in TENSORS)

    def _block_elements(self, tensor: int) -> int:
        first, second, third = PACKED_GROUPS[self._choice.kind][tensor]
        volumes = self.volumes
        return (
            0
            if tensor == self._choice.task.ones
            else volumes[first] * volumes[second] * volumes[third]
        )

    def _room(self, group: int, budget: int, most: int) -> int:
        """The largest volume of a group at which the block stays within a budget of elements."""
        growing = fixed = 0
        for tensor, groups in enumerate(PACKED_GROUPS[self._choice.kind]):
            if group in groups:
                growing += self._block_elements(tensor)
            else:
                fixed += self._block_elements(tensor)
        room = (budget - fixed) * self.volumes[group] // max(growing, 1)
        return min(room, most, self._limits[group])

    def _grow(self, group: int, target: int) -> None:
        for axis in self._groups[group]:
            if not self._widen(axis, target * self._extents[axis.label] // self.volumes[group]):
                return

    def _lengthen(self, tensor: int, run: int, budget: int | None = None) -> None:
        """Widen a tensor's fastest labels until the block holds `run` of its neighbours."""
        for axis in by_stride((axis for group in self._groups for axis in group), tensor):
            if not axis.strides[tensor] or run <= 1:
                return
            wanted = run
            if budget is not None:
                group = self._group_of[axis.label]
                room = self._room(group, budget, self._limits[group])
                wanted = min(run, room * self._extents[axis.label] // self.volumes[group])
            if not self._widen(axis, wanted):
                return
            run = -(-run // axis.size)

    def _widen(self, axis: Axis, wanted: int) -> bool:
        """Raise an extent to about `wanted`, and say whether it now covers the whole label."""
        if wanted > self._extents[axis.label]:
            self._set(axis, max(self._fit(axis, wanted), self._extents[axis.label]))
        return self._extents[axis.label] == axis.size

    def _fit(self, axis: Axis, wanted: int) -> int:
        """An extent near `wanted` that cuts a label into even turns and whole tiles."""
        if 4 * axis.size <= 5 * wanted:
            return axis.size
        group = self._group_of[axis.label]
        unit = 4 * self._lanes if group == self._along else 24 if group == ROWS else 1
        if group == SUMMED and unit > 1:
            unit = self._lanes
        for inner in self._groups[group]:
            if inner is axis:
                break
            unit = unit // gcd(unit, self._extents[inner.label])
        while unit > wanted:
            unit //= 2 if unit % 2 == 0 else unit
        even = -(-axis.size // -(-axis.size // wanted))
        return min(-(-even // unit) * unit, axis.size)

    def _set(self, axis: Axis, extent: int) -> None:
        group = self._group_of[axis.label]
        self.volumes[group] = self.volumes[group] // self._extents[axis.label] * extent
        self._extents[axis.label] = extent
