"""Tensors as NumPy or CuPy arrays on the same memory, and back."""

import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from ctypes import CDLL, c_char, c_size_t, c_void_p
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import torch

from einfold.adapters.torch.dtypes import numpy_dtype, torch_dtype
from einfold.adapters.torch.errors import raise_if_out_of_memory
from einfold.adapters.torch.state import has_memory, is_recording, require_dense, unwrap_if_dead
from einfold.errors import ArgumentError, DeviceError, TraceError
from einfold.executor.backend import Array, ArrayForm
from einfold.lazy import loading

_LEAST_ON_HUGE_PAGES = 2**22  # Bytes. That many hold a whole huge page wherever they start.
_madvise = CDLL(None).madvise


class _HostMemory(c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """A buffer that starts at a tensor's address. Its length only has to be enough."""

    owner: Any


def form_of(tensor: Any) -> ArrayForm:
    dtype = numpy_dtype(tensor.dtype)
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    return ArrayForm(tuple(tensor.shape), strides, dtype)


def address_of(tensor: Any) -> int:
    """The address of a tensor that has elements."""
    if not (address := tensor.data_ptr()):
        raise ArgumentError(f"the storage of a {type(tensor).__name__} has been freed")
    return address  # type: ignore[no-any-return]


def host_array(tensor: Any, form: ArrayForm) -> Array:
    """A CPU tensor that has elements. `Tensor.numpy` would stop its storage from ever resizing."""
    memory = _HostMemory.from_address(address_of(tensor))
    memory.owner = tensor
    shape, strides, dtype = form
    return np.ndarray(shape, dtype, memory, 0, strides)


def to_array(tensor: Any) -> Array:
    """A lazily conjugated or negated view is copied, since its memory holds other values."""
    require_dense(tensor)
    if not (tensor.is_cpu or tensor.is_cuda):
        raise DeviceError(f"a tensor must be on the CPU or on a CUDA GPU, not on {tensor.device}")
    tensor = unwrap_if_dead(tensor.resolve_conj().resolve_neg())
    if not has_memory(tensor):
        raise ArgumentError(
            f"a {type(tensor).__name__} has no memory of its own to contract; "
            "for batched derivatives use torch.func, not vectorize=True"
        )
    form = form_of(tensor)
    if tensor.is_cuda:
        return gpu().to_array(tensor, form, tensor.numel() and address_of(tensor))
    return host_array(tensor, form) if tensor.numel() else np.empty(form.shape, form.dtype)


def to_tensor(result: Any) -> Any:
    """A tensor on the array's memory where that can be. It is no view of another tensor."""
    array = np.asarray(result) if isinstance(result, np.generic) else result
    dtype = torch_dtype(array.dtype)
    if not isinstance(array, np.ndarray):
        return gpu().to_tensor(array, dtype)
    is_whole = all(stride >= 0 and not stride % array.itemsize for stride in array.strides)
    if not (is_whole and array.flags.writeable and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is torch.bfloat16:  # `from_numpy` does not know it.
        return torch.from_numpy(array.view(np.int16)).view(dtype).detach()
    return torch.from_numpy(array)


def allocator(form: ArrayForm, device: Any) -> Callable[[], Any]:
    """A function that gives a new tensor of a form that has no gaps."""
    shape, dtype = form.shape, torch_dtype(form.dtype)
    if 0 in shape:
        return partial(torch.empty, shape, dtype=dtype, device=device)
    strides = [stride // dtype.itemsize for stride in form.strides]
    new = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    is_large = device.type == "cpu" and prod(shape) * dtype.itemsize >= _LEAST_ON_HUGE_PAGES
    return partial(_on_huge_pages, new) if is_large and sys.platform == "linux" else new


def _on_huge_pages(new: Callable[[], Any]) -> Any:
    """PyTorch takes a large block fresh from the system, which clears it a page at a time. With
    small pages that can take longer than the contraction."""
    tensor = new()
    gap = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise(c_void_p(tensor.data_ptr() + gap), c_size_t(tensor.nbytes - gap), mmap.MADV_HUGEPAGE)
    return tensor


def on_memory(
    function: Callable[[Sequence[Array]], Sequence[Array]], operands: Sequence[Any]
) -> tuple[Any, ...]:
    """The results of a function of arrays as tensors, unseen by autograd."""
    if is_recording():
        raise TraceError(
            "PyTorch can record einfold's einsums, but not a program or a second derivative of a "
            "window or a semiring, and would take its result for a constant"
        )
    try:
        with as_torch_would(operands):
            return tuple(map(to_tensor, function(unwrapped(operands))))
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error, operands)
        raise


def unwrapped(operands: Sequence[Any]) -> list[Any]:
    """The operands, with each tensor as an array."""
    return [to_array(x) if isinstance(x, torch.Tensor) else x for x in operands]


def as_torch_would(operands: Sequence[Any]) -> AbstractContextManager[Any]:
    """A context in which CuPy works on the tensors' GPU with PyTorch's stream and allocator, or
    else the CPU's kernels on PyTorch's threads."""
    for operand in operands:
        if isinstance(operand, torch.Tensor) and operand.is_cuda:
            return gpu().borrowing(operand.get_device())  # type: ignore[no-any-return]
    return threads()


@cache
def threads() -> AbstractContextManager[None]:
    with loading():
        from einfold.executor.cpu.team import Team

    return Team(torch._C.__file__, torch.get_num_threads)


@cache
def gpu() -> Any:
    """The module that needs CuPy."""
    with loading():
        from einfold.executor.cuda.backend import current_device

        current_device()  # It explains a missing CuPy.
        from einfold.adapters.torch import cuda

    return cuda
