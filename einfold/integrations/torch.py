"""einfold under `torch.einsum`, for models that cannot be edited.

Importing this module also registers einfold's operations, which `torch.export.load` needs.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from string import ascii_letters
from typing import Any

import torch

from einfold.adapters.torch import library, state  # noqa: F401  It registers the operations.
from einfold.adapters.torch.dtypes import AUTOCAST
from einfold.api.einsum import einsum
from einfold.errors import DTypeError, EquationError, ShapeError
from einfold.integrations._rebinding import rebind

_theirs = torch.functional.einsum
_CHARACTERS = ascii_letters + " ,.->"
_HAS_CUPY = find_spec("cupy") is not None


def install() -> None:
    """Put einfold under `torch.einsum`, in all threads, also where a module has imported it."""
    torch.jit._builtins._register_builtin(_hook, "aten::einsum")  # TorchScript keeps its own.
    rebind(_theirs, _hook, _is_outside)


def uninstall() -> None:
    """Put PyTorch's own function back."""
    rebind(_hook, _theirs, _is_outside)


def _is_outside(module: str) -> bool:
    """PyTorch's inner modules keep their own einsum, by which subclasses and tracers know it."""
    return not module.startswith(("torch.", "einfold."))


def _hook(*arguments: Any) -> Any:
    operands: Sequence[Any] = arguments[1:]
    if len(operands) == 1 and type(operands[0]) in (list, tuple):
        operands = operands[0]
    if len(operands) < 2 or not _is_pytorchs(arguments[0]) or not _are_plain(operands):
        return _theirs(*arguments)
    try:
        return einsum(arguments[0], *operands)
    except (DTypeError, EquationError, ShapeError):
        return _theirs(*arguments)  # It raises the error that the model expects.


def _is_pytorchs(equation: Any) -> bool:
    """Whether it is text with none of the notation that einfold adds."""
    if type(equation) is not str or equation.strip(_CHARACTERS):
        return False
    output = equation.partition("->")[2].replace(".", "").replace(" ", "")
    return len(set(output)) == len(output)


def _are_plain(operands: Sequence[Any]) -> bool:
    """Whether these are dense, inexact tensors whose product PyTorch would take too, in a call
    that is not being recorded for use without einfold."""
    first = operands[0]
    for tensor in operands:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return False
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.device != first.device:
            return False
        if tensor.dtype is not first.dtype:
            is_cast = tensor.dtype in AUTOCAST and first.dtype in AUTOCAST
            if not (is_cast and torch.is_autocast_enabled(first.device.type)):
                return False
    is_inexact = first.is_floating_point() or first.is_complex()
    is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return is_inexact and not is_recorded and (first.is_cpu or (first.is_cuda and _HAS_CUPY))
