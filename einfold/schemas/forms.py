"""The shapes and dtypes that can cross the wire, and an array's bytes in row-major order."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np

from einfold.engine.sparse.arrays import SparseArray
from einfold.errors import DTypeError, ShapeError
from einfold.planner.bind import MOST_AXES
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.form import Form
from einfold.schemas.sparse import SparseForm, parts_of, sparse_form_of

HostArray: TypeAlias = np.ndarray[Any, Any]
HostTensor: TypeAlias = HostArray | SparseArray
TensorForm: TypeAlias = Form | SparseForm
Chunk: TypeAlias = bytes | memoryview

SAFETENSORS_CODES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "complex128": "F64",  # The format has no code for it: it travels as pairs.
}
CHUNK_BYTES = 2**20  # Long enough to hide the cost of a send, short enough to stay in cache.


def write_form(form: TensorForm) -> dict[str, Any]:
    data: dict[str, Any] = {"shape": list(form.shape), "dtype": dtype_name(form.dtype)}
    if isinstance(form, SparseForm):
        data.update(entries=form.entries, format=form.format, index_dtype=form.index_dtype.name)
    return data


@lru_cache(maxsize=64)
def dtype_name(dtype: DType) -> str:
    """The dtype's name on the wire. Raises for a dtype that cannot cross it."""
    return _checked_name(dtype.name)


def wire_dtype(name: str) -> DType:
    """The dtype of a name from the wire."""
    return read_dtype(_checked_name(name))


def _checked_name(name: str) -> str:
    if name not in SAFETENSORS_CODES:
        raise DTypeError(
            f"dtype {reprlib.repr(name)} cannot be used over HTTP; "
            f"the dtypes are {', '.join(SAFETENSORS_CODES)}"
        )
    return name


def read_form(data: Mapping[str, Any]) -> TensorForm:
    """The inverse of `write_form`."""
    form = Form(tuple(data["shape"]), read_dtype(data["dtype"]))
    if "entries" not in data:
        return form
    return SparseForm(*form, data["entries"], data["format"], read_dtype(data["index_dtype"]))


def form_of(array: HostTensor) -> TensorForm:
    if isinstance(array, SparseArray):
        return sparse_form_of(array)
    return Form(array.shape, array.dtype)


def dense_forms(form: TensorForm) -> list[Form]:
    """Those of the arrays whose bytes make up a tensor, in their order."""
    return form.parts if isinstance(form, SparseForm) else [form]


def tensor_of(form: TensorForm, arrays: Sequence[HostArray]) -> HostTensor:
    """The tensor that arrays of its `dense_forms` make up."""
    return form.array_of(arrays) if isinstance(form, SparseForm) else arrays[0]


def checked_form(shape: Sequence[int], dtype: DType, owner: str) -> Form:
    """A form that NumPy can represent. Even an empty array's strides must fit 64 bits."""
    if len(shape) > MOST_AXES:
        raise ShapeError(f"{owner} has {len(shape)} axes; an array can have {MOST_AXES}")
    if any(length < 0 for length in shape):
        raise ShapeError(f"{owner} has shape {tuple(shape)}, with a negative length")
    if prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ShapeError(f"{owner} has shape {tuple(shape)}, which is too large for any array")
    return Form(tuple(shape), dtype)


def bytes_of(array: HostArray) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def chunks_of(array: HostTensor) -> Iterator[memoryview]:
    """The elements in row-major order. An array with gaps is copied one chunk at a time."""
    if isinstance(array, SparseArray):
        for part in parts_of(array):
            yield from chunks_of(part)
        return
    if array.nbytes <= CHUNK_BYTES:
        yield bytes_of(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
        return
    rows = CHUNK_BYTES * len(array) // array.nbytes
    for start in range(0, len(array), rows or 1):
        yield from chunks_of(array[start : start + rows] if rows else array[start])


def clean_bools(array: HostArray) -> HostArray:
    """Make every true element of an array that was read from bytes a 1, as kernels assume."""
    if array.dtype == bool:
        np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))
    return array
