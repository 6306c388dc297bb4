"""einfold under other libraries. Each module has an `install()` and an `uninstall()`."""

from importlib import import_module
from typing import TYPE_CHECKING

from einfold.lazy import loading

__all__ = ["pyscf", "quimb", "tensorly", "torch"]

if TYPE_CHECKING:
    from einfold.integrations import pyscf, quimb, tensorly, torch
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with loading():
            return import_module(f"{__name__}.{name}")
