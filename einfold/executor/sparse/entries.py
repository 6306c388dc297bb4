"""A sparse array of any library, as the NumPy or CuPy arrays that it is made of."""

import sys
from collections.abc import Sequence
from math import prod
from types import ModuleType
from typing import NamedTuple

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.devices import Device, move
from einfold.planner.bind import Labels, Shape
from einfold.planner.semiring import SUM_PRODUCT, Semiring

_MOST_KEYS = 2**63


class Entries(NamedTuple):
    """They may come in any order, and entries with the same indices add up."""

    shape: Shape
    values: Array
    indices: tuple[Array, ...]
    """For each axis, each entry's index. All are contiguous, and either int32 or int64."""
    compressed: int | None = None
    """An axis that the entries are sorted by, and for which `indices` has *pointers* instead: row
    `n` has the entries from `pointers[n]` up to `pointers[n + 1]`."""

    @property
    def arrays(self) -> ModuleType:
        """NumPy or CuPy."""
        return np if isinstance(self.values, np.ndarray) else sys.modules["cupy"]

    @property
    def index_bytes(self) -> int:
        return int(self.indices[0].itemsize) if self.indices else 8

    def indices_on(self, axis: int) -> Array:
        """Each entry's index on an axis, compressed or not."""
        held, xp = self.indices[axis], self.arrays
        if axis != self.compressed:
            return held
        if xp is np:
            return np.repeat(np.arange(len(held) - 1, dtype=held.dtype), np.diff(held))
        numbers = xp.arange(len(self.values), dtype=held.dtype)
        return xp.searchsorted(held[1:], numbers, "right").astype(held.dtype)

    def expanded(self) -> "Entries":
        """The same with no compressed axis."""
        return Entries(self.shape, self.values, tuple(map(self.indices_on, range(len(self.shape)))))

    def compressed_along(self, axis: int) -> "Entries":
        """The entries must be sorted by that axis."""
        if axis == self.compressed:
            return self
        indices, xp = list(self.expanded().indices), self.arrays
        rows = xp.arange(self.shape[axis] + 1, dtype=indices[axis].dtype)
        indices[axis] = xp.searchsorted(indices[axis], rows).astype(rows.dtype, copy=False)
        return Entries(self.shape, self.values, tuple(indices), axis)

    def sorted_along(self, axis: int) -> "Entries":
        """The same entries, with that axis compressed."""
        if axis == self.compressed:
            return self
        order = self.arrays.argsort(self.indices_on(axis), kind="stable")
        return self.take(order).compressed_along(axis)

    def on_axes(self, axes: Sequence[int]) -> "Entries":
        """The entries with these axes in this order. Leaving one out sums over it."""
        if len(set(axes)) < len(axes) and self.compressed is not None:
            return self.expanded().on_axes(axes)
        compressed = axes.index(self.compressed) if self.compressed in axes else None
        shape, indices = (tuple(each[n] for n in axes) for each in (self.shape, self.indices))
        return Entries(shape, self.values, indices, compressed)

    def take(self, chosen: Array) -> "Entries":
        """Some of the entries, by a mask or by their numbers."""
        indices = tuple(index[chosen] for index in self.expanded().indices)
        return Entries(self.shape, self.values[chosen], indices)

    def moved(self, device: Device) -> "Entries":
        indices = tuple(move(index, device) for index in self.indices)
        return self._replace(values=move(self.values, device), indices=indices)


def on_labels(entries: Entries, axes: Labels, labels: Labels) -> Entries:
    """From axes that carry `axes` to one for each of `labels`. A repeat becomes a diagonal."""
    for axis, label in enumerate(axes):
        if (first := axes.index(label)) != axis:
            entries = entries.take(entries.indices_on(first) == entries.indices_on(axis))
    return entries.on_axes([axes.index(label) for label in labels])


def concatenated(pieces: Sequence[Entries]) -> Entries:
    """None of them may be compressed."""
    columns = zip(*((piece.values, *piece.indices) for piece in pieces))
    values, *indices = map(pieces[0].arrays.concatenate, columns)
    return Entries(pieces[0].shape, values, tuple(indices))


def sort_keys(entries: Entries) -> Array:
    """An integer for each entry that orders the entries as their indices do."""
    xp = entries.arrays
    if not entries.shape:
        return xp.zeros(len(entries.values), np.int64)
    if len(entries.shape) == 1:  # Narrow keys are sorted in half the time.
        return entries.indices_on(0)
    keys, count = entries.indices_on(0).astype(np.int64), entries.shape[0]
    for axis, length in enumerate(entries.shape[1:], 1):
        index = entries.indices_on(axis)
        if count * length >= _MOST_KEYS:  # Ranks keep the order, and there are few of them.
            keys, index = (xp.unique(each, return_inverse=True)[1] for each in (keys, index))
            count = length = len(keys)
        keys *= length
        keys += index
        count *= length
    return keys


def coalesced(entries: Entries, semiring: Semiring = SUM_PRODUCT) -> Entries:
    """The entries in order, with those that have the same indices added up."""
    if _has_rising_rows(entries):
        return entries
    xp, keys = entries.arrays, sort_keys(entries)
    if (keys[1:] > keys[:-1]).all():
        return entries
    if xp is np and entries.values.dtype != object and 0 < prod(entries.shape) <= len(keys):
        return _added_in_place(entries, keys, semiring)
    order = xp.argsort(keys, kind="stable")
    keys, is_first = keys[order], xp.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    starts = xp.flatnonzero(is_first)
    values = _add_runs(entries.values[order], starts, keys, semiring)
    return entries.take(order[starts])._replace(values=values)


def _has_rising_rows(entries: Entries) -> bool:
    """Whether they are a CSR matrix whose columns rise in each row. That needs no keys."""
    if entries.compressed != 0 or len(entries.shape) != 2:
        return False
    xp, (pointers, columns) = entries.arrays, entries.indices
    rises = xp.ones(len(columns) + 1, bool)
    xp.greater(columns[1:], columns[:-1], out=rises[1:-1])
    rises[pointers] = True
    return bool(rises.all())


def _added_in_place(entries: Entries, keys: Array, semiring: Semiring) -> Entries:
    """`coalesced` without sorting, for a shape with no more elements than there are entries."""
    size = prod(entries.shape)
    sums, is_present = np.full(size, semiring.zero, entries.values.dtype), np.zeros(size, bool)
    with np.errstate(all="ignore"):
        getattr(np, semiring.add).at(sums, keys, entries.values)
    is_present[keys] = True
    indices = is_present.reshape(entries.shape).nonzero() if entries.shape else ()
    return Entries(entries.shape, sums[is_present], tuple(map(np.ascontiguousarray, indices)))


def _add_runs(values: Array, starts: Array, keys: Array, semiring: Semiring) -> Array:
    """The sum of each run of values with equal keys."""
    if isinstance(values, np.ndarray):
        with np.errstate(all="ignore"):
            return getattr(np, semiring.add).reduceat(values, starts, dtype=values.dtype)
    xp, distance = sys.modules["cupy"], 1  # CuPy's `reduceat` takes differences of running sums.
    while (is_same := keys[distance:] == keys[:-distance]).any():
        own, later = values[:-distance], values[distance:]
        own[...] = xp.where(is_same, getattr(xp, semiring.add)(own, later), own)
        distance *= 2
    return values[starts]


def regrouped(entries: Entries, given: Sequence[int], shape: Shape, new: Sequence[int]) -> Entries:
    """Split or merge axes. Each run of `given[n]` axes becomes a run of `new[n]` axes."""
    indices, old_start, new_start = list[Array](), 0, 0
    for old_count, new_count in zip(given, new):
        rest = sort_keys(entries.on_axes(range(old_start, old_start + old_count)))
        lengths = shape[new_start : new_start + new_count]
        indices += [
            rest // max(prod(lengths[at + 1 :]), 1) % max(length, 1)
            for at, length in enumerate(lengths)
        ]
        old_start, new_start = old_start + old_count, new_start + new_count
    return Entries(shape, entries.values, tuple(indices))


def spread(entries: Entries, shape: Shape) -> Entries:
    """Broadcast: each entry is repeated along the axes that have length 1 and should not."""
    xp = entries.arrays
    for axis, length in enumerate(shape):
        if entries.shape[axis] != length:
            numbers = xp.arange(len(entries.values) * length)
            entries = entries.take(numbers // max(length, 1))
            indices = [index.astype(np.int64, copy=False) for index in entries.indices]
            indices[axis] = numbers % max(length, 1)
            entries = entries._replace(indices=tuple(indices))
    return entries._replace(shape=shape)
