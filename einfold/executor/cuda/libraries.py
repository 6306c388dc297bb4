"""NVIDIA's libraries: the driver through `cuda-bindings`, and NVRTC and cuBLAS through ctypes.

CuPy's own wrappers would do for most of this, but they keep every kernel for ever, cannot overlap
launches, and refuse to call cuBLAS while a graph is being recorded.
"""

import ctypes
from functools import cache
from typing import Any

from einfold.errors import DeviceError, OutOfMemoryError
from einfold.lazy import loading


@cache
def driver() -> Any:
    """The module of the driver's functions, each of which returns its status and its outputs."""
    try:
        with loading():
            from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            "the cuda backend needs cuda-bindings, which einfold's extra 'cuda12' or 'cuda13' "
            f"installs: {error}"
        ) from None
    return driver


@cache
def toolkit(name: str) -> ctypes.CDLL:
    """The copy of a library of the CUDA toolkit that CuPy would load."""
    with loading():
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

        try:
            return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
        except DynamicLibNotFoundError as error:
            raise DeviceError(
                f"the cuda backend needs the CUDA toolkit's {name}: {error}"
            ) from None


def call_driver(name: str, *arguments: Any) -> Any:
    """Returns the function's one output, or else a list of them."""
    status, *outputs = getattr(driver(), name)(*arguments)
    if status:
        raise driver_error(name, status)
    return outputs[0] if len(outputs) == 1 else outputs


def driver_error(name: str, status: Any) -> Exception:
    text = driver().cuGetErrorString(status)[1] or b"unknown error"
    is_memory = status == driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY
    kind = OutOfMemoryError if is_memory else DeviceError
    return kind(f"the GPU failed in {name}: {text.decode()} (error {status:d})")


def new_stream() -> Any:
    """A stream that does not wait for the default one."""
    return call_driver("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)


def relaxed_capture() -> Any:
    """The mode in which a thread may allocate, load and free while a graph is being captured."""
    return driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
