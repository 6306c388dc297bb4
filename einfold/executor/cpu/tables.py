"""The offset tables of one block: where each row, vector and term is, in place or packed."""

from collections.abc import Sequence

from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cpu.machine import CACHE_LINE, DOT_WAYS, Machine
from einfold.planner.cpu.nest import (
    LEFT,
    RESULT,
    RIGHT,
    SUMMED,
    TENSORS,
    Axis,
    Group,
    Groups,
    Pack,
    Tiling,
    axes_in,
    by_stride,
    common_run,
    packed_groups,
    packed_layout,
    vector_group,
    volume,
)

Table = list[int]
"""Rows of words, one after another."""
_ENTRY, _TERM, _MASK = 4, 2, 3  # The words of each row, and the place of an `Entry`'s mask.


class BlockTables:
    """Builds the tables for a tiling at given extents. Offsets are in bytes."""

    def __init__(self, tiling: Tiling, groups: Groups, machine: Machine) -> None:
        self._tiling, self._groups, self._machine = tiling, groups, machine
        self._along = vector_group(tiling.kind)
        self._layouts = [
            packed_layout(tiling, groups, tensor, machine.lanes) if tiling.packs[tensor] else None
            for tensor in TENSORS
        ]

    def for_tiles(self, group: int) -> Table:
        """A group's `Entry` rows or, for summed labels with no vectors along them, `Term` rows."""
        tiling, axes = self._tiling, self._groups[group]
        width = _TERM if group == SUMMED and group != self._along else _ENTRY
        if group == self._along and tiling.kind != "scalar":
            table = self._vector_entries(axes)
        else:
            table = [0] * (width * volume(axes))
            self._repeat_rows(table, width, width, axes)
        for tensor in TENSORS:
            if tiling.packs[tensor] and group in packed_groups(tiling.kind, tensor):
                offsets = self._packed(tensor, group, len(table) // width)
                for row in range(len(table) // width):
                    table[row * width + tensor] = offsets[row]
        if group == SUMMED == self._along:
            table.extend([0] * (round_up(len(table), DOT_WAYS * _ENTRY) - len(table)))
        return table

    def vectors_for_pack(self, tensor: int, method: str) -> tuple[Table, int]:
        """The table of a pack's vectors, and the words in each of its rows."""
        along, lanes = packed_groups(self._tiling.kind, tensor)[0], self._machine.lanes
        axes = self._groups[along]
        run = common_run(axes, self._tiling.unbroken if along == self._along else ())
        vectors = _vectors(volume(axes), run, lanes)
        source = _offsets(axes, tensor, self._tiling.storages[tensor].itemsize)
        packed = self._packed_vectors(tensor, len(vectors))
        if method == "copy":
            runs = [(source[at], to, count) for (at, count), to in zip(vectors, packed)]
            return self._runs(runs), _ENTRY
        rows = [[source[at + min(n, count - 1)] for n in range(lanes)] for at, count in vectors]
        if method == "shuffle":
            rows = self._shuffles(rows, tensor)
        table: Table = []
        for row, to in zip(rows, packed):
            table.append(to)
            table.extend(row)
        return table, len(rows[0]) + 1

    def lines_for_pack(self, tensor: int, group: int, pack: Pack) -> tuple[Table, int]:
        """A pack's `Line`s along a group, or the `Run`s that a transpose flips, in the tensor's own
        order; and how far apart the first two positions are in the packed copy."""
        stride, itemsize = (
            self._packed_stride(tensor, group),
            self._tiling.storages[tensor].itemsize,
        )
        axes: list[Axis] = []  # Their strides are in the tensor and in the packed copy.
        for label, size, strides, extent in self._groups[group]:
            if extent > 1:
                axes.append(Axis(label, size, (strides[tensor], stride, 0), extent))
            stride *= extent
        own = by_stride(axes, 0)
        source, packed = _offsets(own, 0, itemsize), _offsets(own, 1, 1)
        step = own[0].strides[1] if own else 0
        if pack.method != "transpose" or group != pack.inner:
            table = [0] * (2 * len(source))
            for row in range(len(source)):
                table[2 * row], table[2 * row + 1] = source[row], packed[row]
            return table, step
        run = 1
        for axis in own:
            if axis.strides[0] != run or axis.strides[1] != run * step:
                break
            run *= axis.extent
        vectors = _vectors(len(source), run, self._machine.lanes)
        return self._runs([(source[at], packed[at], count) for at, count in vectors]), step

    def _packed_stride(self, tensor: int, group: int) -> int:
        """Between neighbouring positions of a group that a packed tensor has no vectors along."""
        layout = self._layouts[tensor]
        assert layout
        is_first = group == packed_groups(self._tiling.kind, tensor)[1]
        vector_bytes = self._machine.lanes * self._machine.itemsize
        return (layout.width if is_first else layout.second_stride) * vector_bytes

    def footprint(self, tensor: int) -> tuple[Table, int]:
        """The offsets of the runs that hold a tensor's block, in rising order, and their length."""
        axes = by_stride([axis for axis in axes_in(self._groups) if axis.strides[tensor]], tensor)
        span = itemsize = self._tiling.storages[tensor].itemsize
        lowest = sum(min(axis.strides[tensor], 0) * (axis.extent - 1) for axis in axes) * itemsize
        apart: list[Axis] = []
        for axis in axes:
            stride = abs(axis.strides[tensor])
            if apart or stride * itemsize - span > CACHE_LINE:
                apart.append(axis._replace(strides=(stride, stride, stride)))
            else:
                span += stride * itemsize * (axis.extent - 1)
        return [lowest + offset for offset in _offsets(apart, tensor, itemsize)], span

    def _vector_entries(self, axes: Group) -> Table:
        unbroken, lanes = self._tiling.unbroken, self._machine.lanes
        run = common_run(axes, unbroken)
        in_run = divide_up(run, lanes)
        table = [0] * (_ENTRY * in_run * (volume(axes) // run))
        for tensor in unbroken:
            step = lanes * self._tiling.storages[tensor].itemsize
            for row in range(in_run):
                table[row * _ENTRY + tensor] = row * step
        for row in range(in_run):
            table[row * _ENTRY + _MASK] = self._mask(min(run - row * lanes, lanes))
        inner = 0
        while run > 1:
            run, inner = run // axes[inner].extent, inner + 1
        self._repeat_rows(table, _ENTRY, _ENTRY * in_run, axes[inner:])
        return table

    def _repeat_rows(self, table: Table, width: int, filled: int, axes: Group) -> None:
        """Fill a table by moving its first words along each of the axes."""
        for axis in axes:
            left, right, result = axis.strides
            left *= self._tiling.storages[LEFT].itemsize
            right *= self._tiling.storages[RIGHT].itemsize
            result *= self._tiling.storages[RESULT].itemsize
            for at in range(filled, filled * axis.extent, width):
                table[at + LEFT] = table[at - filled + LEFT] + left
                table[at + RIGHT] = table[at - filled + RIGHT] + right
                if width == _ENTRY:
                    table[at + RESULT] = table[at - filled + RESULT] + result
                    table[at + _MASK] = table[at - filled + _MASK]
            filled *= axis.extent

    def _runs(self, runs: Sequence[tuple[int, int, int]]) -> Table:
        table = [0] * (_ENTRY * len(runs))
        for row, (source, packed, count) in enumerate(runs):
            at = row * _ENTRY
            table[at], table[at + 1], table[at + 2] = source, packed, self._mask(count)
            table[at + 3] = count
        return table

    def _mask(self, count: int) -> int:
        return (1 << count * self._machine.parts) - 1

    def _packed(self, tensor: int, group: int, count: int) -> list[int]:
        """Where the first `count` rows of a group's table are in a packed tensor, or more."""
        lanes, itemsize = self._machine.lanes, self._machine.itemsize
        if group != packed_groups(self._tiling.kind, tensor)[0]:
            stride = self._packed_stride(tensor, group)
            return [row * stride for row in range(count)]
        if group == self._along:
            return self._packed_vectors(tensor, count)
        # Packed as vectors, and read one number at a time.
        vectors = self._packed_vectors(tensor, divide_up(count, lanes))
        return [vector + lane * itemsize for vector in vectors for lane in range(lanes)]

    def _packed_vectors(self, tensor: int, count: int) -> list[int]:
        layout, vector_bytes = self._layouts[tensor], self._machine.lanes * self._machine.itemsize
        assert layout
        offsets = [0] * round_up(count, layout.width)
        for panel in range(len(offsets) // layout.width):
            for at in range(layout.width):
                place = panel * layout.panel_stride + at
                offsets[panel * layout.width + at] = place * vector_bytes
        return offsets

    def _shuffles(self, vectors: list[list[int]], tensor: int) -> list[Table]:
        """Equally many `Shuffle`s for each vector, side by side, from the offsets of its lanes."""
        parts = self._machine.parts
        number_bytes = self._tiling.storages[tensor].itemsize // parts
        rows = [
            _shuffles_of(
                [at // number_bytes + n for at in lanes for n in range(parts)], number_bytes
            )
            for lanes in vectors
        ]
        longest = max(len(row) for row in rows)
        return [row + [0] * (longest - len(row)) for row in rows]


def _offsets(axes: Group, tensor: int, itemsize: int) -> list[int]:
    """Where each position of some axes is in a tensor."""
    offsets, filled = [0] * volume(axes), 1
    for axis in axes:
        stride = axis.strides[tensor] * itemsize
        for at in range(filled, filled * axis.extent):
            offsets[at] = offsets[at - filled] + stride
        filled *= axis.extent
    return offsets


def _vectors(count: int, run: int, lanes: int) -> list[tuple[int, int]]:
    """The first position of each vector among `count` positions in runs, and how many it holds."""
    return [
        (start + at, min(run - at, lanes))
        for start in range(0, count, run)
        for at in range(0, run, lanes)
    ]


def _shuffles_of(numbers: list[int], number_bytes: int) -> Table:
    """The loads that hold the numbers of one vector, given their positions in the tensor."""
    table: Table = []
    waiting = list(range(len(numbers)))
    while waiting:
        start = min(numbers[lane] for lane in waiting)
        read, written, sources = 0, 0, [0, 0]
        for lane in waiting:
            source = numbers[lane] - start
            if source < len(numbers):
                read, written = read | 1 << source, written | 1 << lane
                sources[lane // 8] |= source << lane % 8 * 8
        table.extend((start * number_bytes, read, written, sources[0], sources[1]))
        waiting = [lane for lane in waiting if not written >> lane & 1]
    return table
