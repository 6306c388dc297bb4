"""PySCF's `lib.einsum` and `lib.contract`, on einfold."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from einfold.api.einsum import einsum

_replaced: list[tuple[Callable[..., Any], Callable[..., Any]]] = []
"""Each of PySCF's functions, and what stands in for it."""


def install() -> None:
    """Replace the functions, in the modules of PySCF that are loaded and in those to come."""
    from pyscf.lib import numpy_helper

    if not _replaced:
        _replaced.append((numpy_helper.einsum, _einsum))
        _replaced.append((numpy_helper.contract, _contract))
        for theirs, ours in _replaced:
            _rebind(theirs, ours)


def uninstall() -> None:
    """Put PySCF's own functions back."""
    while _replaced:
        theirs, ours = _replaced.pop()
        _rebind(ours, theirs)


def _rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Many modules keep a name of their own, as in `einsum = lib.einsum`."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "pyscf" and module is not None:
            names = vars(module)
            names.update({key: new for key, value in names.items() if value is old})


def _einsum(
    scripts: str, *tensors: Any, alpha: Any = 1, beta: Any = 0, out: Any = None, **keywords: Any
) -> Any:
    """`alpha * einsum(...) + beta * out`. The tensors, and `out`, may be HDF5 datasets."""
    options = {name: keywords[name] for name in ("dtype", "order", "casting") if name in keywords}
    if len(tensors) > 1:  # Results go on to C code by their address. Views stay views.
        options.setdefault("order", "C")
    arrays = map(np.asarray, tensors)
    if isinstance(out, np.ndarray) and (alpha, beta) == (1, 0):
        return einsum(scripts, *arrays, out=out, **options)
    result = einsum(scripts, *arrays, **options)
    if alpha != 1:
        result = result * alpha
    if out is None:
        return result
    out[...] = result if beta == 0 else result + beta * out[...]
    return out


def _contract(
    subscripts: str, A: Any, B: Any, alpha: Any = 1, beta: Any = 0, out: Any = None, **keywords: Any
) -> Any:
    return _einsum(subscripts, A, B, alpha=alpha, beta=beta, out=out, **keywords)
