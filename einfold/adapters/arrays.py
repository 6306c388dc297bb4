"""Operands as the plain NumPy or CuPy arrays that the engine takes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Array
from einfold.executor.devices import is_cupy


def is_tensor(value: Any) -> bool:
    """Whether this is a tensor of PyTorch, found out without importing that."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_arrays(operands: Sequence[Any]) -> list[Array]:
    """Each operand as a plain NumPy or CuPy array."""
    arrays = list(operands)
    for position, operand in enumerate(operands):
        if type(operand) is np.ndarray or is_cupy(operand):
            continue
        if is_tensor(operand):
            from einfold.adapters.torch.memory import to_array

            arrays[position] = to_array(operand)
        else:
            try:
                arrays[position] = np.asarray(operand)
            except ValueError as error:
                raise ShapeError(f"operand {position} is not an array: {error}") from None
    return arrays
