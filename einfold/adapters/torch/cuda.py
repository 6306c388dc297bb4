"""CuPy inside PyTorch: on its memory, on its current stream, and drawing from its allocator.

With one stream nothing needs to wait, and with one allocator neither library can hoard memory that
the other needs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import torch

from einfold.cache import on_release
from einfold.executor.backend import Array, ArrayForm


class _Handle(NamedTuple):
    """A stream as CuPy adopts one. PyTorch's own speak this protocol only in recent releases."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@contextmanager
def borrowing(device: int) -> Iterator[None]:
    # `torch.cuda.current_stream` takes as long as a launch.
    stream = _adopted(device, torch._C._cuda_getCurrentRawStream(device))
    with cupy.cuda.Device(device), stream, cupy.cuda.using_allocator(_allocate):
        yield


def to_array(tensor: Any, form: ArrayForm, address: int) -> Array:
    """The address of an empty tensor is 0."""
    shape, strides, dtype = form
    if not address:
        with cupy.cuda.Device(tensor.get_device()):
            return cupy.empty(shape, dtype)
    span = dtype.itemsize + sum([(length - 1) * stride for length, stride in zip(shape, strides)])
    return cupy.ndarray(shape, dtype, _pointer_to(tensor, span), strides)


def to_tensor(array: Array, dtype: Any) -> Any:
    """A tensor on PyTorch's own storage. One that came through DLPack would ignore
    `record_stream`, and its memory could be reused while another stream still reads it."""
    tensor = torch.empty(0, dtype=dtype, device=array.device.id)
    if not array.size:
        return tensor.new_empty(array.shape)
    is_ours = isinstance(getattr(array.data.mem, "_owner", None), torch.Tensor)
    if not is_ours or min(array.strides, default=0) < 0:
        array = array.copy("K")  # `borrowing` holds here, so the copy is in PyTorch's memory.
    storage = array.data.mem._owner.untyped_storage()
    offset = (array.data.ptr - storage.data_ptr()) // array.itemsize
    return tensor.set_(storage, offset, array.shape, [n // array.itemsize for n in array.strides])


@lru_cache(maxsize=256)
def _adopted(device: int, stream: int) -> Any:
    """CuPy ties a stream to the device on which it is first used, so the device is in the key."""
    return cupy.cuda.Stream.from_external(_Handle(stream)) if stream else cupy.cuda.Stream.null


on_release(_adopted.cache_clear)


def _allocate(nbytes: int) -> Any:
    try:
        return _pointer_to(torch.empty(nbytes, dtype=torch.uint8, device="cuda"), nbytes)
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


def _pointer_to(tensor: Any, nbytes: int) -> Any:
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), nbytes, tensor, tensor.get_device())
    return cupy.cuda.MemoryPointer(memory, 0)
