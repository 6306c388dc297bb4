"""TensorLy's mode products and its MTTKRP, each as one einsum.

TensorLy keeps its default algebra, and gets back every call that is unusual in any way: another
kind of array, a repeated or negative mode, or shapes that do not fit.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from einfold.api.einsum import einsum
from einfold.integrations._plain import are_plain, einsum_before
from einfold.lazy import loading

_replaced: list[tuple[Any, str, Callable[..., Any]]] = []
"""The class that had each function, its name there, and the function."""


def install() -> None:
    """Put einfold under TensorLy's default algebra, and under its current backend's `einsum`."""
    with loading():
        import tensorly
        from tensorly.tenalg.core_tenalg import CoreTenalgBackend

    uninstall()
    for name, ours in _PRODUCTS.items():
        _replace(CoreTenalgBackend, name, partial(_before, ours))
    if tensorly.get_backend() in ("numpy", "cupy"):
        _replace(tensorly.backend.current_backend(), "einsum", einsum_before)


def uninstall() -> None:
    """Put back all that `install` replaced."""
    while _replaced:
        owner, name, theirs = _replaced.pop()
        owner.register_method(name, theirs)


def _replace(owner: Any, name: str, hook_before: Callable[..., Any]) -> None:
    _replaced.append((owner, name, getattr(owner, name)))
    owner.register_method(name, hook_before(getattr(owner, name)))


def _before(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def hook(*arguments: Any, **keywords: Any) -> Any:
        result = ours(*arguments, **keywords)
        return theirs(*arguments, **keywords) if result is None else result

    return hook


def _suit(arrays: Sequence[Any]) -> bool:
    """The first is the tensor. Another backend would turn plain arrays into its own."""
    return (
        are_plain(arrays)
        and arrays[0].ndim <= len(ascii_lowercase)
        and sys.modules["tensorly"].get_backend() == type(arrays[0]).__module__
    )


def _conjugated(array: Any) -> Any:
    return array.conj() if array.dtype.kind == "c" else array


def _mode_dot(tensor: Any, matrix_or_vector: Any, mode: Any, transpose: bool = False) -> Any:
    """Unlike `multi_mode_dot`, TensorLy's `mode_dot` conjugates and transposes only a matrix."""
    is_matrix = getattr(matrix_or_vector, "ndim", None) == 2
    return _multi_mode_dot(tensor, [matrix_or_vector], [mode], None, transpose and is_matrix)


def _multi_mode_dot(
    tensor: Any,
    matrix_or_vec_list: Any,
    modes: Any = None,
    skip: Any = None,
    transpose: bool = False,
) -> Any:
    """`skip` counts among the factors in the order of their modes."""
    if not isinstance(matrix_or_vec_list, list | tuple) or not isinstance(
        modes, list | tuple | range | None
    ):
        return None
    modes = range(len(matrix_or_vec_list)) if modes is None else modes
    by_mode = {mode: x for mode, x in zip(modes, matrix_or_vec_list) if type(mode) is int}
    factors = {mode: by_mode[mode] for at, mode in enumerate(sorted(by_mode)) if at != skip}
    if not factors or len(by_mode) != len(modes) or not _suit([tensor, *factors.values()]):
        return None
    shape = tensor.shape
    terms, output = [ascii_lowercase[: len(shape)]], list(ascii_lowercase[: len(shape)])
    for mode, factor in factors.items():
        if not 0 <= mode < len(shape) or not 0 < factor.ndim <= 2:
            return None
        if factor.shape[0 if transpose else -1] != shape[mode]:
            return None
        old, output[mode] = output[mode], ascii_uppercase[mode] * (factor.ndim - 1)
        terms.append(old + output[mode] if transpose else output[mode] + old)
    if not any(output):  # TensorLy has its own way with a scalar.
        return None
    operands = map(_conjugated, factors.values()) if transpose else factors.values()
    return einsum(f"{','.join(terms)}->{''.join(output)}", tensor, *operands)


def _mttkrp(tensor: Any, cp_tensor: Any, mode: Any) -> Any:
    """The tensor, unfolded along `mode`, times the Khatri-Rao product of the other factors."""
    weights, factors = cp_tensor
    # With only one other factor, TensorLy leaves the weights out.
    if type(mode) is not int or not 0 <= mode < len(factors) or len(factors) < 3:
        return None
    others = [factors[at] for at in range(len(factors)) if at != mode]
    operands = others if weights is None else [*others, weights]
    if not _suit([tensor, *operands]) or tensor.ndim != len(factors):
        return None
    rank, shape, labels = others[0].shape[-1:], tensor.shape, ascii_lowercase[: len(factors)]
    wanted = [(length, *rank) for length in shape[:mode] + shape[mode + 1 :]]
    if [x.shape for x in operands] != (wanted if weights is None else [*wanted, rank]) or not rank:
        return None
    terms = "R,".join(labels[:mode] + labels[mode + 1 :]) + ("R" if weights is None else "R,R")
    return einsum(f"{labels},{terms}->{labels[mode]}R", tensor, *map(_conjugated, operands))


_PRODUCTS: dict[str, Callable[..., Any]] = {
    "mode_dot": _mode_dot,
    "multi_mode_dot": _multi_mode_dot,
    "unfolding_dot_khatri_rao": _mttkrp,
}
