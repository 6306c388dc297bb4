"""The quick ways through a repeated call. Each checks its arrays itself, and may decline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakMethod

import numpy as np

from einfold.executor.backend import Array, ArrayForm, Shortcut
from einfold.planner.dtypes import DType

Shortcuts = tuple[Shortcut, ...]
_KEPT = 8  # One that declines costs a twentieth of a microsecond.
_NUMBERS = frozenset(
    {bool, int, float, complex, *(np.dtype(code).type for code in "?bBhHiIlLefdFD")}
)


def with_shortcut(shortcuts: Shortcuts, new: Shortcut | None) -> Shortcuts:
    """The latest few, `new` first."""
    if new is None or new in shortcuts:
        return shortcuts
    return (new, *shortcuts[: _KEPT - 1])


def taking_numbers(shortcut: Shortcut, like: Sequence[Any]) -> Shortcut:
    """A shortcut that also takes numbers, if there are any among the operands `like`."""
    if _NUMBERS.isdisjoint(map(type, like)):
        return shortcut
    return lambda operands: shortcut(
        tuple([np.asarray(each) if type(each) in _NUMBERS else each for each in operands])
    )


def converting_shortcut(
    shortcut: Shortcut, forms: Mapping[int, ArrayForm], dtype: DType, count: int
) -> Shortcut:
    """Casts the operands at some of `count` positions, of these forms, for another shortcut."""
    expected = tuple(forms.items())

    def converting(operands: Sequence[Any]) -> Any:
        if len(operands) != count:
            return None
        arrays = list(operands)
        for at, form in expected:
            array = arrays[at]
            if type(array) is not np.ndarray or (array.shape, array.strides, array.dtype) != form:
                return None
            arrays[at] = array.astype(dtype)
        return shortcut(tuple(arrays))

    return converting


def view_shortcut(form: ArrayForm, view_of: Callable[[Array], Array]) -> Shortcut:
    """For a result that is a view of one NumPy operand, whatever its strides."""
    shape, _, dtype = form

    def shortcut(operands: Sequence[Any]) -> Any:
        if len(operands) == 1 and type(array := operands[0]) is np.ndarray:
            return view_of(array) if array.shape == shape and array.dtype == dtype else None
        return None

    return shortcut


def host_shortcut(forms: Sequence[ArrayForm], method: WeakMethod[Any]) -> Shortcut:
    """For NumPy operands that no backend's shortcut takes, such as those that need converting.

    The method's owner keeps the shortcut, so a strong reference would be a cycle.
    """

    def shortcut(operands: Sequence[Any]) -> Any:
        run = method()
        if run is None or len(operands) != len(forms):
            return None
        for array, form in zip(operands, forms):
            if type(array) is not np.ndarray or (array.shape, array.strides, array.dtype) != form:
                return None
            if not array.flags.aligned:
                return None
        try:
            result = run(operands)
        except MemoryError:  # The general path fails in the same way, with a better message.
            return None
        return result if result.ndim else result[()]

    return shortcut
