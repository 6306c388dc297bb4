"""JSON: documents, and arrays inside them."""

import json
import reprlib
from collections import Counter
from collections.abc import Iterator
from math import isfinite, prod
from typing import Any, TypeAlias

import numpy as np

from einfold.engine.sparse.arrays import SparseArray
from einfold.errors import DTypeError, LimitError, RequestError, ShapeError
from einfold.planner.bind import MOST_AXES
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.schemas.forms import HostArray, HostTensor, write_form

Text: TypeAlias = bytes | bytearray

JSON = "application/json"
NESTING = MOST_AXES + 8
"""A depth that is enough for the nested list of any array, inside a request."""

NON_FINITE = {"nan", "inf", "-inf"}
_EXACT_BELOW = 2**53  # From here on, neighbouring integers are read as the same float.
_NUMBERS_PER_CHUNK = 4096  # A few milliseconds of holding the interpreter's lock.

_write_document = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_write_numbers = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Named(float):
    """`Infinity` or `NaN`, as Python writes them. Any other infinite float has overflowed."""


def write_json(document: Any) -> str:
    try:
        return _write_document(document)
    except ValueError as error:  # Python neither writes nor reads an integer of over 4,300 digits.
        raise RequestError(f"a number cannot be written as JSON: {error}") from None


def read_json(text: Text, owner: str, max_nesting: int = NESTING) -> Any:
    """Parse a document that may be malformed, or nested too deep."""
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_Named)
        may_be_deep = text.count(b"[") + text.count(b"{") > max_nesting
        too_deep = may_be_deep and _is_deeper(document, max_nesting)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise RequestError(f"{owner} is not valid JSON: {error}") from None
    if too_deep:
        raise LimitError(f"{owner} is nested deeper than max_nesting={max_nesting}", "max_nesting")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} is repeated")
    return members


def _is_deeper(document: Any, most: int) -> bool:
    level = [[document]]
    for _ in range(most + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in members for value in values if type(value) in (list, dict)]
        if not level:
            return False
    return True


def write_number(number: complex) -> Any:
    """A Python number as an element of an array is written."""
    if isinstance(number, complex):
        return [write_number(number.real), write_number(number.imag)]
    return number if isinstance(number, int) or isfinite(number) else str(number)


def read_number(data: Any, owner: str) -> complex:
    """The number that `write_number` was given, of the same type."""
    if isinstance(data, int):
        return data
    array = array_from_lists(data, owner, np.dtype(np.float64))
    if array.shape not in ((), (2,)):
        raise ShapeError(f"{owner} must be a number or an [re, im] pair")
    return complex(*array) if array.ndim else float(array)


def array_from_lists(data: Any, owner: str, dtype: DType | None = None) -> HostArray:
    """A nested list of real numbers, in `dtype` or else in the one that NumPy gives it."""
    cells = np.array(data, dtype=object)
    values, kinds = _numbers(cells, owner)
    if dtype is not None:
        return _convert(values, kinds, dtype, owner).reshape(cells.shape)
    if kinds & {float, _Named, str} or not kinds:
        return _convert(values, kinds, np.dtype(np.float64), owner).reshape(cells.shape)
    array = np.array(values.tolist()).reshape(cells.shape)
    if array.dtype == object:
        raise DTypeError(f"{owner} has an integer that does not fit 64 bits")
    if array.dtype.kind == "f" and array.reshape(-1).tolist() != values.tolist():
        raise DTypeError(
            f"{owner} has integers past int64, which NumPy would round to float64; "
            'give it as {"shape", "dtype", "data"}'
        )
    return array


def array_from_flat(data: list[Any], form: Form, owner: str) -> HostArray:
    """Flat, row-major data: numbers, or `[re, im]` pairs if the dtype is complex."""
    count, is_complex = prod(form.shape), form.dtype.kind == "c"
    if len(data) != count:
        raise ShapeError(
            f"{owner} has shape {form.shape}, which needs {count} elements "
            f"in one flat list, but its data has {len(data)}"
        )
    cells = np.array(data, dtype=object)
    if count and cells.shape[1:] != ((2,) if is_complex else ()):
        expected = "[re, im] pairs" if is_complex else "numbers"
        raise ShapeError(f"the data of {owner} must be a flat list of {expected}")
    part = np.finfo(form.dtype).dtype if is_complex else form.dtype
    return _convert(*_numbers(cells, owner), part, owner).view(form.dtype).reshape(form.shape)


def _numbers(cells: HostArray, owner: str) -> tuple[HostArray, set[type]]:
    """The cells in one row, and the types among them."""
    values = cells.reshape(-1)
    kinds = set(map(type, values))
    if list in kinds:
        raise ShapeError(
            f"{owner} is not an array: its lists differ in length, or nest over {MOST_AXES} deep"
        )
    if not kinds <= {bool, int, float}:
        for value in values:
            if not isinstance(value, int | float) and str(value) not in NON_FINITE:
                raise DTypeError(
                    f"{owner} holds {reprlib.repr(value)}, which is neither a number "
                    'nor one of "nan", "inf" and "-inf"'
                )
    return values, kinds


def _convert(values: HostArray, kinds: set[type], dtype: DType, owner: str) -> HostArray:
    """The values in `dtype`. A floating dtype rounds them, and any other loss is an error."""
    if dtype.kind in "iu" and float in kinds:
        for value in values:
            if type(value) is float and _EXACT_BELOW <= abs(value) < 2**64:
                raise DTypeError(
                    f"{owner} has about {value:g}, which may have lost digits as a float; "
                    f"for {dtype}, write it with no point and no exponent"
                )
    try:
        if dtype.kind in "biu":
            array = np.array(values.tolist(), dtype)
            fits = str not in kinds and array.tolist() == values.tolist()
        else:
            wide = values.astype(np.float64)
            with np.errstate(all="ignore"):
                array = wide.astype(dtype, copy=False)
                fits = set(map(type, values[np.isinf(array)])) <= {_Named, str}
    except (OverflowError, ValueError):
        fits = False
    if not fits:
        raise DTypeError(f"{owner} has a value that {dtype} cannot hold")
    return array


def json_chunks(array: HostTensor) -> Iterator[str]:
    """`{"shape", "dtype", "data"}` for a C-contiguous array, a little at a time. A sparse one has
    its `"format"` and `"indices"` too."""
    yield write_json(write_form(Form(array.shape, array.dtype)))[:-1]
    if isinstance(array, SparseArray):
        yield f',"format":"{array.format}","indices":['
        for axis, indices in enumerate(array.entries.indices):
            yield "," * bool(axis)
            yield from _list_chunks(indices)
        yield "]"
    yield ',"data":'
    yield from _list_chunks(array.data if isinstance(array, SparseArray) else array.reshape(-1))
    yield "}"


def _list_chunks(flat: HostArray) -> Iterator[str]:
    yield "["
    for start in range(0, flat.size, _NUMBERS_PER_CHUNK):
        piece = flat[start : start + _NUMBERS_PER_CHUNK]
        if piece.dtype.kind == "c":
            piece = piece.view(piece.real.dtype).reshape(-1, 2)
        text = _write_numbers(piece.tolist())[1:-1]
        text = text.replace("NaN", '"nan"').replace("-Infinity", '"-inf"')
        yield "," * bool(start) + text.replace("Infinity", '"inf"')
    yield "]"
