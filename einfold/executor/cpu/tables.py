"""The offset tables of one block: where each row, vector and term is, in place or packed."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from einfold.executor.cpu.records import DOT_WAYS
from einfold.planner.cpu.machine import CACHE_LINE
from einfold.planner.cpu.nest import (
    PACKED_GROUPS,
    SUMMED,
    TENSORS,
    VECTOR_GROUP,
    Group,
    Groups,
    Pack,
    Tiling,
    by_stride,
    packed_layout,
    run_length,
    volume,
)
from einfold.planner.dtypes import DType

Table: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
_MASK = 3
_ONE_POSITION: Table = np.zeros((1, 4), np.int64)


class BlockTables:
    """Builds the tables for a tiling at given extents. Offsets are in bytes."""

    def __init__(self, tiling: Tiling, groups: Groups, dtype: DType, lanes: int) -> None:
        self._tiling, self._groups, self._lanes = tiling, groups, lanes
        self._itemsize, self._parts = dtype.itemsize, 2 if dtype.kind == "c" else 1
        self._along = VECTOR_GROUP[tiling.kind]
        self._stored_sizes = left, right, result = [each.itemsize for each in tiling.stored]
        self._positions = [
            _positions(
                tuple(
                    [
                        (n, (a * left, b * right, c * result))
                        for _, _, (a, b, c), n in group
                        if n > 1
                    ]
                )
            )
            for group in groups
        ]
        self._layouts = {
            tensor: packed_layout(tiling, groups, tensor, lanes)
            for tensor in TENSORS
            if tiling.packs[tensor]
        }

    def for_tiles(self, group: int) -> Table:
        """A group's `Entry` rows or, for summed labels with no vectors along them, `Term` rows."""
        table = self._positions[group]
        if group == self._along and self._tiling.kind != "scalar":
            first, counts = self._vectors(self._groups[group], self._tiling.unbroken)
            table = table[first]
            table[:, _MASK] = self._masks(counts)
        for tensor in self._layouts:
            if group in PACKED_GROUPS[self._tiling.kind][tensor]:
                table = table.copy()
                table[:, tensor] = self._packed(tensor, group, len(table))
        if group != SUMMED:
            return table
        if group != self._along:
            return table[:, :2]
        return np.concatenate([table, *[_ONE_POSITION] * (-len(table) % DOT_WAYS)])

    def for_pack(self, tensor: int, pack: Pack) -> tuple[Table, Table, Table, int]:
        """The vectors, the inner lines and the outer lines, and the packed inner stride."""
        along, *others = PACKED_GROUPS[self._tiling.kind][tensor]
        (outer,) = (group for group in others if group != pack.inner)
        unbroken = self._tiling.unbroken if along == self._along else ()
        first, counts = self._vectors(self._groups[along], unbroken)
        source = self._positions[along][:, tensor]
        packed = self._packed_vectors(tensor, np.arange(len(first)))
        if pack.method == "copy":
            vectors = _columns(source[first], packed, self._masks(counts), counts)
        else:
            lanes = source[first[:, None] + np.minimum(np.arange(self._lanes), counts[:, None] - 1)]
            rest = self._windows(lanes, tensor) if pack.method == "shuffle" else lanes
            vectors = np.concatenate([packed[:, None], rest], axis=1)

        inner = self._lines(tensor, pack.inner)
        if pack.method == "transpose":
            first, counts = self._vectors(self._groups[pack.inner], (tensor,))
            inner = _columns(*inner[first].T, self._masks(counts), counts)
        return vectors, inner, self._lines(tensor, outer), self._packed_stride(tensor, pack.inner)

    def footprint(self, tensor: int) -> tuple[Table, int]:
        """The offsets of the runs that hold a tensor's block, in rising order, and their length."""
        axes = by_stride((a for group in self._groups for a in group if a.strides[tensor]), tensor)
        span = itemsize = self._stored_sizes[tensor]
        lowest = sum(min(axis.strides[tensor], 0) * (axis.extent - 1) for axis in axes) * itemsize
        apart: list[tuple[int, tuple[int, ...]]] = []
        for axis in axes:
            stride = abs(axis.strides[tensor]) * itemsize
            if apart or stride - span > CACHE_LINE:
                apart.append((axis.extent, (stride, 0, 0)))
            else:
                span += stride * (axis.extent - 1)
        return _positions(tuple(apart))[:, 0] + lowest, span

    def _vectors(self, group: Group, unbroken: tuple[int, ...]) -> tuple[Table, Table]:
        return _vectors(volume(group), run_length(group, unbroken), self._lanes)

    def _masks(self, counts: Table) -> Table:
        return (1 << counts * self._parts) - 1

    def _lines(self, tensor: int, group: int) -> Table:
        source = self._positions[group][:, tensor]
        return _columns(source, self._packed(tensor, group, len(source)))

    def _packed(self, tensor: int, group: int, count: int) -> Table:
        """Where the rows of a group's table are in a packed tensor."""
        rows = np.arange(count)
        if group != PACKED_GROUPS[self._tiling.kind][tensor][0]:
            return rows * self._packed_stride(tensor, group)
        if group == self._along:
            return self._packed_vectors(tensor, rows)
        # Packed as vectors, and read one number at a time.
        return (
            self._packed_vectors(tensor, rows // self._lanes) + rows % self._lanes * self._itemsize
        )

    def _packed_vectors(self, tensor: int, vectors: Table) -> Table:
        layout = self._layouts[tensor]
        places = vectors // layout.width * layout.panel_stride + vectors % layout.width
        return places * (self._lanes * self._itemsize)

    def _packed_stride(self, tensor: int, group: int) -> int:
        layout, is_first = (
            self._layouts[tensor],
            group == PACKED_GROUPS[self._tiling.kind][tensor][1],
        )
        return (layout.width if is_first else layout.second_stride) * self._lanes * self._itemsize

    def _windows(self, lanes: Table, tensor: int) -> Table:
        """Each vector's `Window` rows, side by side, from the offsets of its lanes."""
        number_bytes = self._stored_sizes[tensor] // self._parts
        offsets = (lanes[:, :, None] // number_bytes + np.arange(self._parts)).reshape(
            len(lanes), -1
        )
        width = offsets.shape[1]
        left_over = np.ones(offsets.shape, bool)
        windows = []
        while left_over.any():
            start = np.where(left_over, offsets, offsets.max(axis=1, keepdims=True)).min(axis=1)
            sources = offsets - start[:, None]
            taken = left_over & (sources < width)
            sources *= taken
            source_bytes = np.zeros((len(lanes), 16), np.uint8)
            source_bytes[:, :width] = sources
            read = np.bitwise_or.reduce(taken.astype(np.int64) << sources, axis=1)
            written = taken @ (1 << np.arange(width))
            windows += [_columns(start * number_bytes, read, written), source_bytes.view(np.int64)]
            left_over &= ~taken
        return np.concatenate(windows, axis=1)


@lru_cache(maxsize=256)
def _positions(axes: tuple[tuple[int, tuple[int, ...]], ...]) -> Table:
    """An `Entry` for each position of some axes, given as extents and strides in bytes."""
    table = _ONE_POSITION
    for extent, strides in axes:
        steps = np.multiply.outer(np.arange(extent), (*strides, 0))
        table = steps if len(table) == 1 else (steps[:, None] + table).reshape(-1, 4)
    return table


@lru_cache(maxsize=256)
def _vectors(count: int, run: int, lanes: int) -> tuple[Table, Table]:
    """The first position of each vector, and how many it holds."""
    first = np.add.outer(np.arange(0, count, run), np.arange(0, run, lanes)).ravel()
    return first, np.minimum(run - first % run, lanes)


def _columns(*columns: Table) -> Table:
    return np.array(columns).T
