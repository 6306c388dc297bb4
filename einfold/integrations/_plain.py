"""A hook may change speed and nothing else, so it takes only calls whose meaning is certain."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfold.api.einsum import einsum
from einfold.executor.devices import is_cupy

_FLOATS = "fdFD"  # In other dtypes the hosts' own steps may round, wrap or widen.


def are_plain(arrays: Sequence[Any]) -> bool:
    """Whether these are all NumPy's or all CuPy's arrays, of single or double precision."""
    kind = type(arrays[0])
    if kind is not np.ndarray and not (is_cupy(arrays[0]) and kind.__module__ == "cupy"):
        return False
    for array in arrays:  # noqa: SIM110  `all` takes twice as long.
        if type(array) is not kind or array.dtype.char not in _FLOATS:
            return False
    return True


def einsum_before(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """An einsum that gives einfold the products of plain arrays, and the host all the rest."""

    def hook(equation: Any, *operands: Any, **keywords: Any) -> Any:
        if keywords or len(operands) < 2 or type(equation) is not str or not are_plain(operands):
            return theirs(equation, *operands, **keywords)
        return einsum(equation, *operands)

    return hook
