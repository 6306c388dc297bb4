"""The quick ways through a repeated call. Each checks its arrays itself, and may decline."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfold.executor.backend import ArrayForm, Shortcut

Shortcuts = tuple[Shortcut, ...]
_KEPT = 8  # One that declines costs a twentieth of a microsecond.


def with_shortcut(shortcuts: Shortcuts, new: Shortcut | None) -> Shortcuts:
    """The latest few, `new` first."""
    if new is None or new in shortcuts:
        return shortcuts
    return (new, *shortcuts[: _KEPT - 1])


def view_shortcut(form: ArrayForm, make_view: Callable[[Any], Any]) -> Shortcut:
    """For a transpose or a diagonal of one operand."""

    def shortcut(operands: Sequence[Any]) -> Any:
        if len(operands) == 1 and type(array := operands[0]) is np.ndarray:
            return make_view(array) if (array.shape, array.strides, array.dtype) == form else None
        return None

    return shortcut
