"""Safetensors, as einfold writes and reads it: in bodies, and in the server's files.

A file is eight bytes that give the header's length, the JSON header, and the tensors' bytes. A
sparse tensor is several of those, one after another, which the metadata names as one.
"""

import reprlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from einfold.errors import DTypeError, RequestError
from einfold.planner.bind import MOST_AXES
from einfold.planner.dtypes import read_dtype
from einfold.planner.form import Form
from einfold.schemas.forms import (
    SAFETENSORS_CODES,
    Chunk,
    HostTensor,
    TensorForm,
    checked_form,
    chunks_of,
    dense_forms,
    dtype_name,
    form_of,
    tensor_of,
)
from einfold.schemas.sparse import SparseForm, checked_sparse_form
from einfold.schemas.text import NESTING, Text, read_json, write_json

BINARY = "application/octet-stream"
FORMAT_VERSION = 1
PREFIX_BYTES = 8
LONGEST_HEADER = 100_000_000
"""The limit of the safetensors format, in bytes."""
LARGE_BYTES = 4 * 2**20
"""Data past this takes many times as long to send as a round trip does."""
CHECK_HEADER = "einfold-check"
"""Marks a request whose body stops after its safetensors header, and asks only for admission."""

_ALIGNMENT = 64  # Of the data, so that a mapped or buffered file needs no copy.
_HEADERS_KEPT = 256  # Calls repeat, and a header costs more than a small contraction does.
_NAMES = {code: name for name, code in SAFETENSORS_CODES.items() if name != "complex128"}


class Header(NamedTuple):
    """A header whose tensors cover the data exactly."""

    forms: dict[str, TensorForm]
    """The tensors' forms by key, in the order of their bytes."""
    content: dict[str, Any] | None
    """The request or reply under the metadata key `einfold`."""


class _Placed(NamedTuple):
    """A tensor, and where its header says that its bytes are."""

    begin: int
    end: int
    form: Any


class Encoded(NamedTuple):
    """A whole file, whose data is still in the arrays."""

    header: bytes
    arrays: list[HostTensor]

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(array.nbytes for array in self.arrays)

    def chunks(self) -> Iterator[Chunk]:
        yield self.header
        for array in self.arrays:
            yield from chunks_of(array)


def encode(arrays: Mapping[str, HostTensor], content: Mapping[str, Any]) -> Encoded:
    forms = {key: form_of(array) for key, array in arrays.items()}
    return Encoded(write_header(forms, content), list(arrays.values()))


@lru_cache(maxsize=_HEADERS_KEPT)
def sole_header(key: str, form: TensorForm) -> bytes:
    """The header of a file of one tensor, such as a result."""
    return write_header({key: form}, {key: {"tensor": key}})


def write_header(forms: Mapping[str, TensorForm], content: Mapping[str, Any]) -> bytes:
    """All the bytes before the data."""
    dense, sparse = dict[str, Form](), {}
    for key, given in forms.items():
        if isinstance(given, SparseForm):
            dense.update(zip(_part_keys(key, len(given.shape)), given.parts))
            sparse[key] = {"shape": given.shape, "format": given.format}
        else:
            dense[key] = given
    entries, pairs, offset = {}, [], 0
    for key, form in dense.items():
        name, shape, end = dtype_name(form.dtype), list(form.shape), offset + form.nbytes
        if name == "complex128":
            pairs.append(key)
            shape.append(2)
        code = SAFETENSORS_CODES[name]
        entries[key] = {"dtype": code, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    message = {"version": FORMAT_VERSION, **content}
    message |= {name: keys for name, keys in (("complex", pairs), ("sparse", sparse)) if keys}
    text = write_json({"__metadata__": {"einfold": write_json(message)}, **entries}).encode()
    text += b" " * (-(PREFIX_BYTES + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(PREFIX_BYTES, "little") + text


def header_length(prefix: Chunk) -> int:
    return int.from_bytes(prefix[:PREFIX_BYTES], "little")


def read_header(text: Text, max_nesting: int = NESTING) -> Header:
    """Check the JSON that follows the prefix. The sizes that it claims are not allocated."""
    entries = read_json(text, "the safetensors header", max_nesting)
    if not isinstance(entries, dict):
        raise RequestError("the safetensors header must be a JSON object")
    content = _read_content(entries.pop("__metadata__", None), max_nesting)
    pairs = [] if content is None else content.pop("complex", [])
    if not (isinstance(pairs, list) and all(type(key) is str and key in entries for key in pairs)):
        raise RequestError('"complex" must be a list of keys of tensors in the body')
    paired = set(pairs)
    placed = {key: _read_entry(key, entry, key in paired) for key, entry in entries.items()}
    sparse = {} if content is None else content.pop("sparse", {})
    if not isinstance(sparse, dict) or not sparse.keys().isdisjoint(placed):
        raise RequestError('"sparse" must be an object, whose keys no dense tensor has')
    placed |= {key: _take_sparse(key, entry, placed) for key, entry in sparse.items()}
    in_order = dict(sorted(placed.items(), key=lambda item: item[1][:2]))
    _require_adjacent(in_order, 0)
    return Header({key: each.form for key, each in in_order.items()}, content)


def decode(file: memoryview) -> tuple[dict[str, HostTensor], dict[str, Any]]:
    """The tensors of a whole file that einfold wrote, as views if aligned, and its content."""
    offset = PREFIX_BYTES + header_length(file)
    forms, content = read_header(bytes(file[PREFIX_BYTES:offset]))
    if content is None or offset + sum(form.nbytes for form in forms.values()) != len(file):
        raise RequestError("the reply does not hold whole tensors")
    arrays = {}
    for key, form in forms.items():
        parts = []
        for part in dense_forms(form):
            view: Any = np.ndarray(part.shape, part.dtype, file, offset)
            parts.append(np.require(view, requirements="A"))  # The format allows no padding.
            offset += part.nbytes
        arrays[key] = tensor_of(form, parts)
    return arrays, content


def decode_sole(file: memoryview) -> HostTensor:
    """The one tensor of a whole file, as a view."""
    start = PREFIX_BYTES + header_length(file)
    forms = _forms_in(bytes(file[PREFIX_BYTES:start]))
    if len(forms) != 1 or start + forms[0].nbytes != len(file):
        raise RequestError("the reply does not hold exactly one whole tensor")
    if isinstance(forms[0], SparseForm):
        return decode(file)[0].popitem()[1]
    return np.ndarray(forms[0].shape, forms[0].dtype, file, start)


@lru_cache(maxsize=_HEADERS_KEPT)
def _forms_in(header: bytes) -> tuple[TensorForm, ...]:
    return tuple(read_header(header).forms.values())


def _read_content(metadata: Any, max_nesting: int) -> dict[str, Any] | None:
    if not isinstance(metadata, dict) or "einfold" not in metadata:
        return None
    content = None
    if isinstance(metadata["einfold"], str):
        text = metadata["einfold"].encode(errors="surrogatepass")
        content = read_json(text, "the metadata 'einfold'", max_nesting)
    if not isinstance(content, dict):
        raise RequestError("the metadata 'einfold' must be a string that holds a JSON object")
    version = content.pop("version", None)
    if version != FORMAT_VERSION:
        raise RequestError(
            f"the metadata 'einfold' has version {reprlib.repr(version)}, "
            f"and this einfold reads version {FORMAT_VERSION}"
        )
    return content


def _read_entry(key: str, entry: Any, is_paired: bool) -> _Placed:
    owner = f"tensor {reprlib.repr(key)}"
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(number) is int for number in (*shape, begin, end)
        ):
            if code not in _NAMES:
                raise DTypeError(
                    f"{owner} has dtype {reprlib.repr(code)}; the dtypes are {', '.join(_NAMES)}"
                )
            if is_paired and (code != "F64" or not shape or shape.pop() != 2):
                raise RequestError(f"complex {owner} must be F64, with a last axis of length 2")
            dtype = read_dtype("complex128" if is_paired else _NAMES[code])
            return _Placed(begin, end, checked_form(shape, dtype, owner))
    raise RequestError(f"{owner} needs a dtype, a shape of integers and two data_offsets")


def _take_sparse(key: str, entry: Any, placed: dict[str, _Placed]) -> _Placed:
    """A sparse tensor, whose parts it removes from those that are `placed`."""
    owner = f"tensor {reprlib.repr(key)}"
    match entry:
        case {"shape": [*shape], "format": str(name)} if 0 < len(shape) <= MOST_AXES and all(
            type(length) is int for length in shape
        ):
            keys = _part_keys(key, len(shape))
            if missing := [each for each in keys if each not in placed]:
                raise RequestError(f"sparse {owner} lacks its part {reprlib.repr(missing[0])}")
            parts = {each: placed.pop(each) for each in keys}
            form = checked_sparse_form(tuple(shape), name, [x.form for x in parts.values()], owner)
            _require_adjacent(parts, begin := parts[keys[0]].begin)
            return _Placed(begin, begin + form.nbytes, form)
    raise RequestError(f"sparse {owner} needs a format, and a shape of 1 to {MOST_AXES} integers")


def _part_keys(key: str, axes: int) -> list[str]:
    return [*(f"{key}.indices{axis}" for axis in range(axes)), f"{key}.values"]


def _require_adjacent(tensors: Mapping[str, _Placed], offset: int) -> None:
    for key, (begin, end, form) in tensors.items():
        if (begin, end) != (offset, offset + form.nbytes):
            raise RequestError(
                f"tensor {reprlib.repr(key)} has data_offsets [{begin}, {end}], but its shape, "
                f"its dtype and the tensors before it need [{offset}, {offset + form.nbytes}]"
            )
        offset = end
