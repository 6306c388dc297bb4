"""Arrays that stay on disk, such as HDF5's and Zarr's, behind the few methods that the engine uses.

Views copy and read nothing. Elements move a piece at a time, along the blocks of the storage.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from math import prod
from operator import add, mul
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfold.executor.backend import Array
from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType
from einfold.planner.lowering import contiguous_strides
from einfold.planner.passes.slices.disk import Blocks, piece_elements

_Index = tuple[slice, ...]


class StoredArray:
    """A view of a `source` that has a shape, a dtype and slicing."""

    def __init__(
        self, source: Any, block: Shape, as_array: Callable[[Any], Array], is_writeable: bool = True
    ) -> None:
        """`block` is the shape that is stored as one, and `as_array` takes what slicing gives."""
        self.source, self._block, self._as_array = source, block, as_array
        self.shape: Shape = tuple(source.shape)
        self.dtype: DType = source.dtype.newbyteorder("=")
        self.flags = SimpleNamespace(aligned=False, writeable=is_writeable)  # No kernel reads it.
        self._strides = [stride * self.dtype.itemsize for stride in contiguous_strides(self.shape)]
        self.blocks = Blocks(self.shape, tuple(self._strides), block)
        # The view's first element in the source, and how far each of its axes moves in each there.
        self._origin = (0,) * self.ndim
        self._steps = [tuple(int(a == b) for b in range(self.ndim)) for a in range(self.ndim)]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """Those that it would have if its source were in memory."""
        return tuple(sum(map(mul, step, self._strides)) for step in self._steps)

    def __getitem__(self, index: Any) -> "StoredArray":
        """The index has integers and plain ranges, and perhaps a last ellipsis."""
        given = [each for each in (index if type(index) is tuple else (index,)) if each is not ...]
        given += [slice(None)] * (self.ndim - len(given))
        origin, axes = self._origin, []
        for each, length, step in zip(given, self.shape, self._steps):
            span = range(length)[each]
            start = span if isinstance(span, int) else span.start
            origin = tuple(at + start * times for at, times in zip(origin, step))
            axes += [] if isinstance(span, int) else [(len(span), step)]
        return self._view(axes, origin)

    def transpose(self, order: Sequence[int]) -> "StoredArray":
        return self._view([(self.shape[axis], self._steps[axis]) for axis in order], self._origin)

    def diagonal(self, offset: int, first: int, second: int) -> "StoredArray":
        others = list(zip(self.shape, self._steps))
        del others[max(first, second)], others[min(first, second)]
        both = self.shape[first], tuple(map(add, self._steps[first], self._steps[second]))
        return self._view([*others, both], self._origin)

    def reshape(self, shape: Shape) -> "StoredArray":
        """It only splits axes."""
        old, axes = [each for each in zip(self.shape, self._steps) if each[0] != 1], []
        rest, step = 1, (0,) * len(self._origin)
        for length in shape:
            if rest == 1 and length != 1:
                rest, step = old.pop(0)
            rest //= length
            axes.append((length, tuple(times * rest for times in step)))
        return self._view(axes, self._origin)

    def read_into(self, target: Array, through: DType | None = None) -> None:
        """Copy its elements to an array on the host, perhaps rounded to another dtype first."""
        for index, piece in self._pieces():
            values = piece._within(piece._read())
            target[(*index, ...)] = (
                values if through is None else values.astype(through, copy=False)
            )

    def astype(self, dtype: DType, order: str = "C", copy: bool = True) -> Array:
        self.read_into(array := np.empty(self.shape, dtype))
        return array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return self.astype(dtype or self.dtype)

    def __setitem__(self, index: Any, values: Any) -> None:
        view = self[index]
        values = np.broadcast_to(values, view.shape)
        view.update(lambda piece, at: np.copyto(piece, values[at], "unsafe"), reads=False)

    def update(self, change: Callable[[Array, Any], object], reads: bool = True) -> None:
        """Call `change(piece, index)` on each piece in memory, and write what it leaves there."""
        for index, piece in self._pieces():
            lengths = piece._lengths()
            has_gaps = piece.size < prod(lengths)
            held = np.array(piece._read()) if reads or has_gaps else np.empty(lengths, self.dtype)
            change(piece._within(held), (*index, ...))
            self.source[piece._box()] = held

    def fill(self, value: Any) -> None:
        self[...] = value

    def min(self) -> Any:
        """The least of 0 and its elements, leaving out NaN."""
        return min(np.fmin.reduce(each, None, initial=0) for each in self.read_in_pieces())

    def read_in_pieces(self) -> Iterator[Array]:
        return (piece._within(piece._read()) for _, piece in self._pieces())

    def shares_storage(self, other: "StoredArray") -> bool:
        """Whether both are views of one array, which may have been opened twice."""
        return bool(_identity(self.source) == _identity(other.source))

    def _view(self, axes: Sequence[tuple[int, Shape]], origin: Shape) -> "StoredArray":
        view = copy(self)
        view.shape, view._steps = tuple(n for n, _ in axes), [step for _, step in axes]
        view._origin = origin
        return view

    def _lengths(self) -> list[int]:
        """Those of the least box in the source that holds the view."""
        axes = list(zip(self.shape, self._steps))
        return [1 + sum((n - 1) * step[at] for n, step in axes) for at in range(len(self._origin))]

    def _box(self) -> _Index:
        return tuple(slice(at, at + n) for at, n in zip(self._origin, self._lengths()))

    def _read(self) -> Array:
        return self._as_array(self.source[self._box()])

    def _within(self, box: Array) -> Array:
        """The view of an array that holds its box."""
        strides = [sum(map(mul, step, box.strides)) for step in self._steps]
        return as_strided(box, self.shape, strides)

    def _pieces(self) -> Iterator[tuple[_Index, "StoredArray"]]:
        """Halve it at the edges of blocks, until each piece is small or lies within one block."""
        most, waiting = piece_elements(self.size), [tuple(slice(0, n) for n in self.shape)]
        while waiting:
            piece = self[index := waiting.pop()]
            cut = piece._cut() if prod(piece._lengths()) > most else None
            if cut is None:
                yield index, piece
                continue
            axis, middle = cut[0], index[cut[0]].start + cut[1]
            for half in slice(middle, index[axis].stop), slice(index[axis].start, middle):
                waiting.append((*index[:axis], half, *index[axis + 1 :]))

    def _cut(self) -> tuple[int, int] | None:
        """An axis and an index on it, near the middle of the slowest axis that spans two blocks."""
        for at, (start, length, block) in enumerate(
            zip(self._origin, self._lengths(), self._block)
        ):
            first, last = start // block, (start + length - 1) // block
            if first < last:
                axis = max(range(self.ndim), key=lambda n: (self.shape[n] - 1) * self._steps[n][at])
                edge = (first + last + 1) // 2 * block
                return axis, min(
                    divide_up(edge - start, self._steps[axis][at]), self.shape[axis] - 1
                )
        return None


def _identity(source: Any) -> object:
    if place := getattr(source, "store_path", None):  # It is Zarr's.
        root = getattr(place.store, "root", None)
        return (root / place.path).resolve() if isinstance(root, Path) else str(place)
    return source.id if hasattr(source, "file") and hasattr(source, "id") else id(source)
