"""The public functions and the live `Contraction`s by name, since a graph of `torch.compile` can
hold a string but not an object."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

functions: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()
