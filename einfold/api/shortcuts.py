"""The quick ways through a repeated call. Each checks its arrays itself, and may decline."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakMethod

import numpy as np

from einfold.executor.backend import ArrayForm, Shortcut

Shortcuts = tuple[Shortcut, ...]
_KEPT = 8  # One that declines costs a twentieth of a microsecond.


def with_shortcut(shortcuts: Shortcuts, new: Shortcut | None) -> Shortcuts:
    """The latest few, `new` first."""
    if new is None or new in shortcuts:
        return shortcuts
    return (new, *shortcuts[: _KEPT - 1])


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
