"""NVIDIA's C libraries, called through ctypes.

CuPy's own wrappers would do for most of this, but they keep every kernel for ever, cannot overlap
launches, and refuse to call cuBLAS while a graph is being recorded.
"""

import ctypes
from ctypes import byref, c_char_p
from functools import cache
from typing import Any

from einfold.errors import DeviceError, OutOfMemoryError
from einfold.lazy import loading

_DRIVER_OUT_OF_MEMORY = 2


@cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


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


def call_driver(name: str, *arguments: Any) -> None:
    if status := getattr(driver(), name)(*arguments):
        raise driver_error(name, status)


def driver_error(name: str, status: int) -> Exception:
    text = c_char_p(b"unknown error")
    driver().cuGetErrorString(status, byref(text))
    kind = OutOfMemoryError if status == _DRIVER_OUT_OF_MEMORY else DeviceError
    return kind(f"the GPU failed in {name}: {(text.value or b'').decode()} (error {status})")
