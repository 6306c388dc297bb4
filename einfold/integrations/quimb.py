"""quimb's contractions of plain arrays, and those inside its linear operators, on einfold.

quimb's own setting of a backend would take every kind of array. So the hook goes where only NumPy's
and CuPy's arrive: cotengra's pairwise functions, and autoray's entries for those two libraries.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from einfold.api.axes import tensordot
from einfold.integrations._plain import are_plain, einsum_before
from einfold.lazy import loading

_replaced: dict[str, Callable[..., Any]] = {}
"""cotengra's own functions, by their names."""


def install() -> None:
    """Put einfold under quimb and cotengra, in all threads."""
    if not _replaced:
        contract = _cotengra()
        for name, hook_before in (("einsum", einsum_before), ("tensordot", _tensordot_before)):
            _replaced[name] = getattr(contract, name)
            setattr(contract, name, hook_before(_replaced[name]))
            _wrap_in_autoray(name, hook_before)


def uninstall() -> None:
    """Put back the functions that `install` found."""
    while _replaced:
        name, theirs = _replaced.popitem()
        setattr(_cotengra(), name, theirs)
        _wrap_in_autoray(name, lambda function: function)


def _tensordot_before(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def hook(a: Any, b: Any, axes: Any = 2, **keywords: Any) -> Any:
        if keywords or not are_plain((a, b)):
            return theirs(a, b, axes, **keywords)
        return tensordot(a, b, axes, order="C")  # As NumPy's is, whatever the operands are.

    return hook


def _cotengra() -> Any:
    with loading():
        return import_module("cotengra.contract")  # The package has a function of the same name.


def _wrap_in_autoray(name: str, wrapper: Callable[..., Any]) -> None:
    """autoray applies the wrapper when it first needs the function, so CuPy is not imported."""
    with loading():
        from autoray import register_function

    for library in ("numpy", "cupy"):
        register_function(library, name, wrapper=wrapper)
