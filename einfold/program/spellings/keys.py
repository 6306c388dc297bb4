"""What a key in brackets selects: slices, arrays of indices, and slices at a traced offset."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from einfold.errors import IndexingError, ShapeError, TraceError
from einfold.executor.devices import move
from einfold.options import shown
from einfold.planner.bind import Shape
from einfold.program.checks import broadcast_shapes, integers
from einfold.program.primitives.elementwise import Add, Multiply, Negative, Subtract, where
from einfold.program.primitives.indexing import Put, Scatter, scatter, take
from einfold.program.primitives.shapes import reshape, transpose
from einfold.program.primitives.slices import SetSlice, Span, is_whole, sliced, span_of
from einfold.program.promotion import Cast, astype
from einfold.program.tracer import Tracer, as_array, as_tracer, provides


class Selection:
    """The elements that a key picks from an array of some shape.

    The slices that are known come first. Then the axes that have indices move to the front and
    merge into one, along which a single gather or scatter does the rest.
    """

    def __init__(self, shape: Shape, key: Any) -> None:
        self._spans: list[Span] = []
        self._indices: dict[int, Tracer] = {}
        """By axis. They broadcast together, but a traced slice's have an axis of their own."""
        windows: dict[int, Tracer] = {}
        entries, are_adjacent = _entries(shape, key)
        places: list[int | None] = []  # For each axis of the result, the array's that it is.
        first_array = None
        for entry in entries:
            axis = len(self._spans)
            if entry is None or isinstance(entry, slice):
                places.append(None if entry is None else axis)
            if entry is None:
                continue
            if type(entry) is Tracer:
                self._indices[axis], entry = entry, slice(None)
                first_array = len(places) if first_array is None else first_array
            elif isinstance(entry, slice) and Tracer in map(type, (entry.start, entry.stop)):
                windows[axis], entry = _window(entry, shape[axis]), slice(None)
            self._spans.append(span_of(entry, axis, shape[axis]))
        try:
            common = broadcast_shapes((), *(x.shape for x in self._indices.values()))
        except ShapeError as error:
            raise IndexingError(f"the arrays of indices do not fit: {error}") from None
        self.is_view = not common and bool(places or any(x is ... for x in _listed(key)))
        """Whether NumPy would give a view, and not a new array or a scalar."""
        for axis, window in windows.items():
            self._indices = {n: x[..., None] for n, x in self._indices.items()} | {axis: window}
        # The result's axes as the gather gives them, each by its place in NumPy's result.
        at = (first_array or 0) * are_adjacent
        names = [*places[:at], *(-1 - n for n in range(len(common))), *places[at:]]
        lengths: dict[int | None, int] = {None: 1}
        lengths |= {n: span.length for n, span in enumerate(self._spans)}
        lengths |= {n: len(x) for n, x in windows.items()}
        lengths |= {-1 - n: length for n, length in enumerate(common)}
        self.shape = tuple(lengths[name] for name in names)
        first = [names.index(name) for name in (*range(-1, -1 - len(common), -1), *windows)]
        self._order = [*first, *(n for n in range(len(names)) if n not in first)]
        self._axes = [*self._indices, *(n for n in range(len(shape)) if n not in self._indices)]

    def read(self, a: Tracer) -> Tracer:
        a = sliced(a, self._spans)
        if not self._indices:
            return reshape(a, self.shape)
        rows = reshape(take(*self._merged(a), 0), [self.shape[n] for n in self._order])
        return transpose(rows, np.argsort(self._order))

    def written(self, a: Tracer, values: Tracer, kind: type[Scatter] = Put) -> Tracer:
        """A copy of `a` in which `values`, of this shape, have been scattered."""
        part = sliced(a, self._spans)
        if self._indices:
            table, indices = self._merged(part)
            rows = reshape(transpose(values, self._order), (indices.size, *table.shape[1:]))
            indices = reshape(indices, (indices.size, *[1] * (table.ndim - 1)))
            table = scatter(kind, table, indices, rows, 0, "raise")
            values = reshape(table, [part.shape[n] for n in self._axes])
            values = transpose(values, np.argsort(self._axes))
        else:
            values = reshape(values, part.shape)
            values = values if kind is Put else kind.ufunc(part, values)
        return values if is_whole(self._spans, a.shape) else SetSlice(tuple(self._spans))(a, values)

    def _merged(self, a: Tracer) -> tuple[Tracer, Tracer]:
        """The array with the indexed axes as its first, and the indices along that."""
        a, (first, *others) = transpose(a, self._axes), self._indices.values()
        if not others:
            return a, first
        lengths, merged = a.shape[: len(self._indices)], astype(0, np.int64)
        for length, indices in zip(lengths, self._indices.values()):
            merged = merged * length + take(np.arange(length), indices)  # This checks them.
        return reshape(a, (prod(lengths), *a.shape[len(lengths) :])), merged


@provides(np.ndarray.__getitem__, views=True)
def _subscript(a: Tracer, key: Any) -> Tracer:
    selection, now = Selection(a.shape, key), as_tracer(a)
    result = selection.read(now).apart()
    if selection.is_view:
        result.memory, result.source = now.memory, (a, key)
    return result


def _listed(key: Any) -> Sequence[Any]:
    return key if isinstance(key, tuple) else [key]


def _entries(shape: Shape, key: Any) -> tuple[list[Any], bool]:
    """None, an integer, a slice or a tracer of indices for each place, with the ellipsis spelled
    out. And whether nothing stands between the indices, which then keep their place."""
    entries = list(map(_read_entry, _listed(key)))
    indices = [at for at, x in enumerate(entries) if not isinstance(x, slice | type(...) | None)]
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    used = sum(x.ndim if type(x) is np.ndarray else x is not None for x in entries) - len(ellipses)
    if used > len(shape) or len(ellipses) > 1:
        raise IndexingError(f"{shown(key)} has too many indices or ellipses for shape {shape}")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(shape) - used)
    spelled: list[Any] = []
    for entry in entries:
        if type(entry) is np.ndarray:
            axis = sum(x is not None for x in spelled)
            if entry.shape != shape[axis : axis + entry.ndim]:
                raise IndexingError(f"a mask of shape {entry.shape} does not fit shape {shape}")
            spelled += map(as_tracer, entry.nonzero())
        else:
            spelled.append(entry)
    return spelled, not indices or indices[-1] - indices[0] < len(indices)


def _read_entry(entry: Any) -> Any:
    """A mask stays a NumPy array."""
    if isinstance(entry, slice | type(...) | None | int | np.integer) and type(entry) is not bool:
        return entry
    indices = as_tracer(entry)
    if indices.dtype.kind in "iu" or (type(entry) is list and not indices.size):
        return indices if indices.size else astype(indices, np.int64)
    if indices.dtype != bool:
        raise IndexingError(f"indices must be integers, not {indices.dtype}")
    if indices.array is None or not indices.ndim:
        raise TraceError(
            f"indexing with a mask needs the value of {indices} for the result's shape; "
            "use numpy.where"
        )
    return move(as_array(indices.array), None)


def _window(entry: slice, length: int) -> Tracer:
    """The indices of a slice that starts at a traced offset."""
    (step,) = integers([1 if entry.step is None else entry.step], "a slice's step")
    difference = Counter(_linear_form(entry.stop))
    difference.subtract(_linear_form(entry.start))
    width = difference.pop(None, 0)
    if entry.start is None or entry.stop is None or any(difference.values()) or step < 1:
        raise TraceError(
            "a slice at a traced offset needs a length that is known, as in x[i : i + 3], "
            "and a step above 0"
        )
    start = astype(entry.start, np.int64)
    # NumPy would give another length for a slice that runs up to 0. It becomes an error.
    start = where((start < 0) & (start + width >= 0), start - length - width, start)
    return start + np.arange(0, width, step)


def _linear_form(bound: Any) -> dict[int | None, int]:
    """A bound as a multiple of each traced integer, by its serial, plus the number under None."""
    if type(bound) is not Tracer:
        return {None: 0 if bound is None else integers([bound], "a slice")[0]}
    if bound.shape or bound.dtype.kind not in "iu":
        raise IndexingError(f"a slice must be given in integers, not as {bound}")
    if isinstance(bound.array, np.ndarray):
        return {None: int(bound.array)}
    is_linear = isinstance(bound.primitive, Add | Subtract | Negative | Multiply | Cast)
    if is_linear and all(x.dtype.kind in "iu" for x in bound.operands):
        *others, last = map(_linear_form, bound.operands)
        factor = -1 if isinstance(bound.primitive, Subtract | Negative) else 1
        if isinstance(bound.primitive, Multiply):
            number, last = sorted((*others, last), key=lambda form: set(form) != {None})
            if set(number) != {None}:
                return {bound.serial: 1}
            others, factor = [], number[None]
        total = Counter(*others)
        total.update({term: factor * times for term, times in last.items()})
        return total
    return {bound.serial: 1}
