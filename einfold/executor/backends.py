"""The three backends, each loaded on first use, and which one a call gets."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from einfold.executor.backend import Backend
from einfold.executor.devices import Device
from einfold.lazy import loading
from einfold.planner.dtypes import DType, is_numpy_only

if TYPE_CHECKING:
    from einfold.executor.cuda.device import Device as Gpu
    from einfold.executor.cuda.first_calls import FirstCalls
    from einfold.executor.graphs import Fuser


def choose_backend(name: str, device: Device, *dtypes: DType) -> Backend:
    """The backend for operands on `device`, given their dtypes and the result's."""
    if any(map(is_numpy_only, dtypes)):
        return get_backend("numpy")
    if name == "auto":
        name = "cpu" if device is None else "cuda"
    if name != "cuda":
        return get_backend(name)
    with loading():
        from einfold.executor.cuda.backend import current_device

    return get_backend(name, current_device() if device is None else device)


@cache
def get_backend(name: str, device: Device = None) -> Backend:
    """`device` is the number of the GPU, for `"cuda"`."""
    with loading():
        if device is not None:
            from einfold.executor.cuda.backend import CudaBackend

            return CudaBackend(device)
        if name == "cpu":
            from einfold.executor.cpu.backend import CpuBackend

            return CpuBackend()
        from einfold.executor.reference import ReferenceBackend

        return ReferenceBackend()


@cache
def get_fuser(device: Device) -> "Fuser":
    """What runs several operations as one on a GPU, or on the host."""
    with loading():
        if device is None:
            from einfold.executor.cpu.graphs.runner import CpuFuser

            return CpuFuser(get_backend("cpu"))
        from einfold.executor.cuda.programs.runner import GpuFuser

    return GpuFuser(get_backend("cuda", device), open_gpu(device))


def open_gpu(number: int) -> "Gpu":
    """The state that all contractions on one GPU share."""
    with loading():
        from einfold.executor.cuda.backend import open_device

    return open_device(number)


@cache
def open_first_calls(number: int) -> "FirstCalls":
    with loading():
        from einfold.executor.cuda.first_calls import FirstCalls

    return FirstCalls(open_gpu(number))


def making_constants(device: Device) -> AbstractContextManager[None]:
    """A context in which `device` is current, for arrays that later calls read on any stream."""
    return nullcontext() if device is None else open_gpu(device).making_constants()
