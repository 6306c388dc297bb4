"""Tensors as NumPy or CuPy arrays on the same memory, and back."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from einfold.errors import ArgumentError, DeviceError, DTypeError, EinfoldError, TraceError
from einfold.executor.backend import Array
from einfold.lazy import loading
from einfold.planner.dtypes import DType, read_dtype

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
_DTYPES = {getattr(torch, name) for name in _NAMES.split()}
_NOTHING = nullcontext()


@cache
def numpy_dtype(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise DTypeError(f"einfold cannot multiply and add {dtype}")
    return read_dtype(dtype)


def on_memory(
    function: Callable[[Sequence[Array]], Sequence[Array]], operands: Sequence[Any]
) -> tuple[Any, ...]:
    """The results of a function of arrays as tensors, unseen by autograd."""
    with as_torch_would(operands):
        return tuple(map(to_tensor, function(unwrapped(operands))))


def unwrapped(operands: Sequence[Any]) -> list[Any]:
    """The operands of a call that is about to run, with each tensor as an array."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch._C._get_tracing_state() or (proxies and proxies.get_proxy_mode()):
        raise TraceError(
            "torch.jit.trace, torch.export and make_fx cannot record einfold's work, "
            "and would take its result for a constant"
        )
    try:
        return [to_array(x) if isinstance(x, torch.Tensor) else x for x in operands]
    except RuntimeError as error:
        if isinstance(error, EinfoldError):
            raise
        raise ArgumentError(
            "a tensor has no memory of its own to contract; for batched derivatives use "
            f"torch.func, not vectorize=True. PyTorch says: {error}"
        ) from None


def to_array(tensor: Any) -> Array:
    """A lazily conjugated or negated view is copied, since its memory holds other values."""
    dtype = numpy_dtype(tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentError("a tensor must be dense, not sparse or nested")
    if tensor.is_cuda:
        return _cuda().to_array(tensor.resolve_conj().resolve_neg(), dtype)
    if not tensor.is_cpu:
        raise DeviceError(f"a tensor must be on the CPU or on a CUDA GPU, not on {tensor.device}")
    if tensor.dtype is torch.bfloat16:
        return tensor.resolve_neg().view(torch.int16).numpy().view(dtype)
    return tensor.numpy(force=True)


def to_tensor(result: Any) -> Any:
    array = np.asarray(result) if isinstance(result, np.generic) else result
    if min(array.strides or [0]) < 0 or not getattr(array.flags, "writeable", True):
        array = array.copy()  # A tensor can be neither reversed nor read-only.
    is_bfloat = array.dtype.type.__name__ == "bfloat16"  # The ways across do not know it.
    array = array.view(np.int16) if is_bfloat else array
    if array.dtype.char in "OgG":
        raise DTypeError(f"the result has dtype {array.dtype}, which PyTorch lacks")
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else _cuda().to_tensor(array)
    return tensor.view(torch.bfloat16).detach() if is_bfloat else tensor


def as_torch_would(operands: Sequence[Any]) -> AbstractContextManager[Any]:
    """A context in which CuPy works on the tensors' GPU with PyTorch's stream and allocator."""
    for operand in operands:
        if isinstance(operand, torch.Tensor) and operand.is_cuda:
            return _cuda().borrowing(operand.get_device())  # type: ignore[no-any-return]
    return _NOTHING


@cache
def _cuda() -> Any:
    with loading():
        from einfold.executor.cuda.backend import current_device

        current_device()  # It explains a missing CuPy.
        from einfold.adapters.torch import cuda

    return cuda
