"""The shortcuts that `einsum` has learnt, by a key that stands for an equation and its options.

A call tries its key's latest few, which cost next to nothing when they decline. After that it
looks for an older one by its operands' shapes, strides and dtypes.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from einfold.api.placement import is_cupy
from einfold.api.shortcuts import Shortcuts, with_shortcut
from einfold.executor.backend import Shortcut

# A sweep over a tensor network comes back to a call after a thousand or so others.
_KEPT = 2048

latest: dict[Hashable, Shortcuts] = {}
_by_forms: dict[Hashable, Shortcut] = {}


def recall(key: Hashable, arrays: tuple[Any, ...]) -> Any:
    """The result by an older shortcut, or None."""
    shortcut = _by_forms.get(_with_forms(key, arrays))
    if shortcut is None or (result := shortcut(arrays)) is None:
        return None
    _keep(latest, key, with_shortcut(latest.get(key, ()), shortcut))
    return result


def learn(key: Hashable, arrays: tuple[Any, ...], shortcut: Shortcut) -> None:
    _keep(latest, key, with_shortcut(latest.get(key, ()), shortcut))
    _keep(_by_forms, _with_forms(key, arrays), shortcut)


def _with_forms(key: Hashable, arrays: tuple[Any, ...]) -> Hashable:
    return key, *[
        (a.shape, a.strides, a.dtype) for a in arrays if type(a) is np.ndarray or is_cupy(a)
    ]


def _keep(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _KEPT and key not in cache:
        cache.clear()  # In one step, since other threads may be using it.
    cache[key] = value
