"""TensorLy's tensor algebra on einfold."""

from functools import partial
from typing import Any, NamedTuple

from einfold.api.einsum import einsum
from einfold.errors import OptionError

_BACKENDS = ("numpy", "pytorch", "cupy")


class _Replaced(NamedTuple):
    backend: Any
    einsum: Any
    algebra: str
    mode_dot: Any


_replaced: list[_Replaced] = []


def install() -> None:
    """Give TensorLy's current backend einfold's `einsum`, and use its einsum tensor algebra."""
    import tensorly

    backend = tensorly.backend.current_backend()
    if backend.backend_name not in _BACKENDS:
        raise OptionError(
            f"TensorLy's backend is {backend.backend_name}; einfold serves {', '.join(_BACKENDS)}"
        )
    previous = tensorly.tenalg.get_backend()
    tensorly.tenalg.set_backend("einsum")
    algebra = tensorly.tenalg.current_backend()
    _replaced.append(_Replaced(backend, backend.einsum, previous, algebra.mode_dot))
    backend.register_method("einsum", einsum)
    algebra.register_method("mode_dot", partial(_mode_dot, algebra.mode_dot))


def uninstall() -> None:
    """Put back all that `install` replaced."""
    import tensorly

    while _replaced:
        replaced = _replaced.pop()
        replaced.backend.register_method("einsum", replaced.einsum)
        tensorly.tenalg.set_backend("einsum")
        tensorly.tenalg.register_backend_method("mode_dot", replaced.mode_dot)
        tensorly.tenalg.set_backend(replaced.algebra)


def _mode_dot(
    theirs: Any, tensor: Any, matrix_or_vector: Any, mode: int, transpose: bool = False
) -> Any:
    """Unlike the default algebra, the einsum one gives a wrong result for a negative mode."""
    return theirs(tensor, matrix_or_vector, range(tensor.ndim)[mode], transpose)
