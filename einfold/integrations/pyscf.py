"""PySCF's `lib.einsum` and `lib.contract`, on einfold."""

from collections.abc import Callable
from numbers import Complex
from typing import Any

import numpy as np

from einfold.api.einsum import einsum
from einfold.integrations._plain import are_plain
from einfold.integrations._rebinding import rebind
from einfold.lazy import loading

_replaced: list[tuple[Callable[..., Any], Callable[..., Any]]] = []
"""Each of PySCF's functions, and the hook that replaces it."""


def install() -> None:
    """Replace the functions, in the modules of PySCF that are loaded and in those to come."""
    with loading():
        from pyscf.lib import numpy_helper

    if not _replaced:
        _replaced.append((numpy_helper.einsum, _einsum_before(numpy_helper.einsum)))
        _replaced.append((numpy_helper.contract, _contract_before(numpy_helper.contract)))
        for theirs, ours in _replaced:
            rebind(theirs, ours, _is_pyscfs)


def uninstall() -> None:
    """Put PySCF's own functions back."""
    while _replaced:
        theirs, ours = _replaced.pop()
        rebind(ours, theirs, _is_pyscfs)


def _is_pyscfs(module: str) -> bool:
    return module.partition(".")[0] == "pyscf"


def _einsum_before(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """PySCF's own function gets the other calls, and brings their pairs to `contract`. Products
    are in C order, because they go on to C code by their address."""

    def hook(scripts: str, *tensors: Any, **keywords: Any) -> Any:
        if (
            len(tensors) > 1
            and (not keywords or keywords.keys() == {"optimize"})
            and are_plain(tensors)
        ):
            return einsum(scripts, *tensors, order="C")
        return theirs(scripts, *tensors, **keywords)

    return hook


def _contract_before(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def hook(
        subscripts: str,
        A: Any,
        B: Any,
        alpha: Any = 1,
        beta: Any = 0,
        out: Any = None,
        **keywords: Any,
    ) -> Any:
        """`alpha * einsum(...) + beta * out`."""
        pair = np.asarray(A), np.asarray(B)  # As PySCF does, since they may be HDF5 datasets.
        is_plain = are_plain(pair if out is None else (*pair, out))
        if is_plain and isinstance(alpha, Complex) and isinstance(beta, Complex):
            alpha, beta = 1 if alpha == 1 else alpha, 0 if out is None else beta
            dtype = np.result_type(*pair, alpha, beta)  # Here NumPy's scalars widen it too.
            if out is None or out.dtype == dtype:
                factors = {"alpha": alpha, "beta": beta}
                return einsum(subscripts, *pair, out=out, dtype=dtype, order="C", **factors)
        return theirs(subscripts, *pair, alpha, beta, out, **keywords)

    return hook
