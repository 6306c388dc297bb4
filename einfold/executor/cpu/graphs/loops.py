"""The inner loop of each elementwise function: einfold's own, or else NumPy's.

A loop takes its length and its strides as arguments, so no size or program ever needs a compiler.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from einfold.executor.host import instruction_set
from einfold.native.library import PYTHON, LinkedCode, keep_for_ever
from einfold.native.store import ObjectFile
from einfold.planner.dtypes import DType

_SLOW_IN_NUMPY = (np.exp, np.log, np.tanh, np.sqrt, np.add, np.subtract, np.multiply, np.divide)
# With the dtypes that they are for. NumPy 2.4 gets the others wrong at some strides of the result.
_OWN: dict[Any, str] = dict.fromkeys((*_SLOW_IN_NUMPY, np.isnan, np.isfinite), "fd")
_OWN[np.negative] = "bBhHiIlLqQfd"
_ADDED_DTYPE = 2  # What `isbuiltin` is for another library's dtype.
_CALL_INFO = b"numpy_1.24_ufunc_call_info"  # NumPy renames the capsule if its layout changes.
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", PYTHON)
)


class Loop(NamedTuple):
    """It is called as `address(context, addresses, length, strides, data)`."""

    address: int
    context: int = 0
    data: int = 0
    takes_rows: bool = False


class _CallInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("address", "context", "data")),
        ("needs_python", ctypes.c_bool),
    )


def has_loop(function: Any, dtypes: tuple[DType, ...]) -> bool:
    """The dtypes are the operands' and then the result's. This compiles nothing."""
    are_numpys = all(
        dtype.isbuiltin != _ADDED_DTYPE for dtype in dtypes
    )  # Others may need the GIL.
    if function == "cast":
        source, target = (dtype.kind if dtype.char != "e" else "e" for dtype in dtypes)
        is_defined = {source, target} <= set("biuf") and not (source == "f" and target in "iu")
        return are_numpys and is_defined
    return isinstance(function, str) or (are_numpys and _numpys(function, dtypes) is not None)


@cache
def loop_of(function: Any, dtypes: tuple[DType, ...]) -> Loop:
    if function in ("copy", "where"):  # Only the elements' sizes matter. These are at most 8.
        return _own(function, *(f"u{dtype.itemsize}" for dtype in dtypes))
    if isinstance(function, str):
        return _own(function, *(dtype.name for dtype in dtypes))
    if dtypes[0].char in _OWN.get(function, ""):
        return _own(function.__name__, *(dtype.name for dtype in dtypes))
    return _numpys(function, dtypes)  # type: ignore[return-value]


@cache
def _own(*names: str) -> Loop:
    file = ObjectFile("einfold.executor.cpu.graphs.build", (instruction_set().name, *names))
    return Loop(LinkedCode(file.wait()).address("loop"), takes_rows=True)


@cache
def _numpys(ufunc: Any, dtypes: tuple[DType, ...]) -> Loop | None:
    """None unless NumPy has a loop for just these dtypes that can run without the GIL."""
    try:
        resolved, capsule = ufunc._resolve_dtypes_and_context(dtypes)
        ufunc._get_strided_loop(capsule)
        found = _CallInfo.from_address(_pointer_in(capsule, _CALL_INFO))
    except (AttributeError, TypeError, ValueError):
        return None
    if found.needs_python or resolved != dtypes:
        return None
    keep_for_ever(capsule)
    return Loop(found.address, found.context, found.data)
