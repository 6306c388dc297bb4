"""Replacing a function in the modules that keep a name for it, as in `einsum = lib.einsum`."""

import sys
from collections.abc import Callable
from types import ModuleType


def rebind(old: object, new: object, is_wanted: Callable[[str], bool]) -> None:
    """`is_wanted` takes the name of a module that is loaded."""
    for name, module in list(sys.modules.items()):
        if is_wanted(name) and isinstance(module, ModuleType):
            names = vars(module)
            names.update({key: new for key, value in list(names.items()) if value is old})
