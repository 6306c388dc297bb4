"""Errors that code written for either library catches."""

from collections.abc import Sequence
from typing import Any

import torch

from einfold import errors

_HOST_FAILURE = "DefaultCPUAllocator: can't allocate memory"


class InferenceError(errors.ArgumentError, RuntimeError):
    """PyTorch raises a `RuntimeError` for the same mistake."""


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):  # type: ignore[misc]
    """It is both libraries' error, so that a search for the largest batch size catches it."""


def raise_if_out_of_memory(error: Exception, tensors: Sequence[Any]) -> None:
    """Raise either library's lack of memory as both. Lightning and Accelerate also look for
    PyTorch's words in the message."""
    message = str(error)
    is_lack = isinstance(error, MemoryError | torch.OutOfMemoryError) or _HOST_FAILURE in message
    if is_lack and not isinstance(error, OutOfMemoryError):
        is_on_gpu = any(getattr(x, "is_cuda", False) for x in tensors)
        words = "CUDA out of memory." if is_on_gpu else _HOST_FAILURE
        raise OutOfMemoryError(message if words in message else f"{words} {message}") from None
