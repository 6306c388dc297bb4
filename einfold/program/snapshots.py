"""A constant is what its array held when the traced function used it, so tracing copies it."""

from copy import copy
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfold.engine.operands import Kind, kind_of
from einfold.executor.backend import Array
from einfold.executor.devices import current, device_of

SMALL_BYTES = 4096
"""An array up to this size takes less time to copy than to look up."""
_latest: WeakValueDictionary[tuple[Any, ...], Array] = WeakValueDictionary()
"""By an array's place in memory, its last snapshot, for as long as a trace holds that."""


def snapshot(array: Any) -> Any:
    """A copy that nothing will change. The uses of a large array share one while it is unchanged,
    so a loop over one matrix copies it once."""
    kind = Kind.PLAIN if type(array) is np.ndarray else kind_of(array)
    if kind is Kind.TRACED:  # A handle, whose elements are on a server.
        return array.captured()
    if kind is not Kind.PLAIN:  # Each of these copies passes derivatives on.
        return array if kind is Kind.JAX else array.clone() if kind is Kind.TORCH else copy(array)
    if array.nbytes <= SMALL_BYTES:
        return array.copy()
    with current(device_of(array)):
        taken = _latest.get(place := _place(array))
        if taken is None or (taken is not array and not _have_equal_bits(taken, array)):
            taken = _copied(array)
            _latest[place] = _latest[_place(taken)] = taken
    return taken


def _place(array: Array) -> tuple[Any, ...]:
    is_host = isinstance(array, np.ndarray)
    address = array.__array_interface__["data"][0] if is_host else array.data.ptr
    return device_of(array), address, array.shape, array.strides, array.dtype


def _copied(array: Array) -> Array:
    """A view that repeats elements, as a broadcast does, stays as small as its memory."""
    if isinstance(array, np.ndarray) and not array.flags.forc:
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
        span = sum(map(abs, reaches)) + array.itemsize
        if span < array.nbytes:
            first = array[tuple(slice(-1, None) if n < 0 else slice(1) for n in reaches)]
            memory = as_strided(first.view(np.uint8), (span,), (1,)).copy()
            offset = -sum(n for n in reaches if n < 0)
            return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    return array.copy(order="K")


def _have_equal_bits(first: Array, second: Array) -> bool:
    """As values, NaN would differ from itself, and 0 would equal -0."""
    distinct = (*(slice(None if stride else 1) for stride in second.strides), None)
    words = f"u{min(first.itemsize, 8)}"
    return bool((first[distinct].view(words) == second[distinct].view(words)).all())
