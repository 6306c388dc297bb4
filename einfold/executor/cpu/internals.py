"""All that the compiled code assumes of CPython's and NumPy's objects, and a check of it.

Every compiled NumPy extension relies on the same layouts. The offsets are in bytes.
"""

import ctypes
from typing import Any

import numpy as np

from einfold.errors import DeviceError
from einfold.executor.interruption import look
from einfold.native.words import WORD
from einfold.planner.dtypes import DType

_HEAD = object.__basicsize__
TYPE, LENGTH = _HEAD - WORD, _HEAD
TUPLE_ITEMS, BYTES_DATA = tuple.__basicsize__, bytes.__basicsize__ - 1
DATA, RANK, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = range(_HEAD, _HEAD + 7 * WORD, WORD)
"""Of an array. The rank and the flags are C `int`s."""
IS_C_CONTIGUOUS, IS_ALIGNED, IS_WRITEABLE = 0x1, 0x100, 0x400
DTYPE_CODE = _HEAD + WORD
"""The word of a dtype that has its kind, its character, its byte order and its number."""
UINT8 = 2
# Places in NumPy's table of C functions, which never change.
_NUMPY_FUNCTIONS = {
    "dtype_from_number": 45,
    "array_or_scalar": 76,
    "new_array": 94,
    "set_base": 282,
    "set_allocator": 304,
}
_OBJECTS = {
    **{f"{kind.__name__}_type": kind for kind in (np.ndarray, int, float, complex, bytes)},
    "none": None,
    "false": False,
    "memory_error": MemoryError,
    "interrupted_error": InterruptedError,
    "look": look,
}
ALLOCATOR_FUNCTIONS = ("allocate", "allocate_zeros", "reallocate", "release")


class MemoryHandler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        *((name, ctypes.c_void_p) for name in ALLOCATOR_FUNCTIONS),
    )


def dtype_code(dtype: DType) -> int:
    return _word(id(dtype) + DTYPE_CODE)


def addresses(python: ctypes.PyDLL) -> dict[str, int]:
    """NumPy's functions and the objects that the compiled code names."""
    python.PyCapsule_GetPointer.restype = ctypes.POINTER(ctypes.c_void_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = python.PyCapsule_GetPointer(ctypes.py_object(capsule), None)
    functions = {name: table[place] for name, place in _NUMPY_FUNCTIONS.items()}
    return functions | {name: id(each) for name, each in _OBJECTS.items()}


def require_layouts() -> None:
    """Raise unless some sample objects read, at these offsets, as Python shows them."""
    array, data = np.empty((3, 5), np.int16).T, b"sample"
    pair = (array, data)

    def at(instance: object, offset: int, kind: Any = ctypes.c_int64) -> Any:
        return kind.from_address(id(instance) + offset).value

    holds = (
        (at(array, TYPE), at(array, DATA)) == (id(np.ndarray), array.ctypes.data)
        and (at(array, RANK, ctypes.c_int), at(array, DTYPE)) == (2, id(array.dtype))
        and at(array, FLAGS, ctypes.c_int) == array.flags.num
        and (_word(at(array, SHAPE) + WORD), _word(at(array, STRIDES) + WORD)) == (3, 10)
        and at(array.dtype, DTYPE_CODE, ctypes.c_char * 3) == b"ih="
        and at(array.dtype, DTYPE_CODE + 4, ctypes.c_int) == array.dtype.num
        and (at(pair, LENGTH), at(pair, TUPLE_ITEMS + WORD)) == (2, id(data))
        and (at(data, LENGTH), at(data, BYTES_DATA, ctypes.c_char * 6)) == (6, data)
    )
    if not holds:
        raise DeviceError(
            f"this Python, with NumPy {np.__version__}, lays out its objects in a way that "
            "einfold's kernels do not know; use backend='numpy', or upgrade einfold"
        )


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value
