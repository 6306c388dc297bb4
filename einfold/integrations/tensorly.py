"""TensorLy's tensor algebra on einfold."""

from typing import Any, NamedTuple

from einfold.api.einsum import einsum
from einfold.errors import OptionError

_BACKENDS = ("numpy", "pytorch", "cupy")


class _Replaced(NamedTuple):
    backend: Any
    einsum: Any
    algebra: str


_replaced: list[_Replaced] = []


def install() -> None:
    """Give TensorLy's current backend einfold's `einsum`, and use its einsum tensor algebra."""
    import tensorly

    backend = tensorly.backend.current_backend()
    if backend.backend_name not in _BACKENDS:
        raise OptionError(
            f"TensorLy's backend is {backend.backend_name}; einfold serves {', '.join(_BACKENDS)}"
        )
    _replaced.append(_Replaced(backend, backend.einsum, tensorly.tenalg.get_backend()))
    backend.register_method("einsum", einsum)
    tensorly.tenalg.set_backend("einsum")


def uninstall() -> None:
    """Put back all that `install` replaced."""
    import tensorly

    while _replaced:
        replaced = _replaced.pop()
        replaced.backend.register_method("einsum", replaced.einsum)
        tensorly.tenalg.set_backend(replaced.algebra)
