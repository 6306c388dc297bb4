"""Arrays in `.npy`, `.npz`, safetensors, HDF5 and Zarr files. A header is checked before use."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.lib.stride_tricks import as_strided

from einfold.errors import ArgumentError, DTypeError, EinfoldError
from einfold.executor.backend import dense_form
from einfold.lazy import loading
from einfold.planner.form import Form
from einfold.schemas.binary import LONGEST_HEADER, PREFIX_BYTES, header_length, read_header
from einfold.schemas.forms import SAFETENSORS_CODES, HostArray, checked_form
from einfold.schemas.text import read_json

_ZIP, _HDF5 = b"PK", b"\x89HDF\r\n\x1a\n"
HDF5_SUFFIXES = (".h5", ".hdf5")
_CODES = set(SAFETENSORS_CODES.values())
_NAMES_SHOWN = 8
_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    TokenError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


class FileError(EinfoldError, OSError):
    """A file cannot be read or written."""


class ArrayInFile(NamedTuple):
    """An array whose elements have not been read."""

    form: Form
    order: str
    load: Callable[[], Any]
    is_stored: bool = False
    """Whether `load` gives a dataset of HDF5 or Zarr, and so reads no elements."""

    def placeholder(self) -> Any:
        """An array of this form and these strides, for planning. It must never be read."""
        if self.is_stored:
            return self.load()
        shape, strides, dtype = dense_form(*self.form, self.order)
        return as_strided(np.empty(1, dtype), shape, strides)


_Contents = dict[str, "ArrayInFile | str"]
"""A file's arrays by name. One that cannot be an operand has the reason in its place."""


def arrays_in(word: str) -> list[ArrayInFile]:
    """What `FILE` or `FILE:NAME` names. Only `numpy.savez(file, a, b)` gives arrays an order."""
    path = file_of(word)
    with file_errors(path):
        arrays = contents(path)
        name = word[len(path) + 1 :]
        name = name if name in arrays else name.strip("/")  # As a path in HDF5 is often written.
        picked = [arrays[each] for each in _picked(arrays, name)]
        for each in picked:
            if isinstance(each, str):
                raise DTypeError(each)
    return [each for each in picked if isinstance(each, ArrayInFile)]


def file_of(word: str) -> str:
    """The longest part before a colon that is a file, or else the whole word."""
    parts = word.split(":")
    paths = (":".join(parts[:count]) for count in range(len(parts), 0, -1))
    return next(filter(os.path.exists, paths), word)


def _picked(arrays: _Contents, name: str) -> list[str]:
    usable = [each for each, array in arrays.items() if isinstance(array, ArrayInFile)] or list(
        arrays
    )
    numbered = [f"arr_{n}" for n in range(len(arrays))]
    if name in arrays:
        return [name]
    if not name and arrays and set(arrays) == set(numbered):
        return numbered
    if not name and len(usable) == 1:
        return usable
    names = [repr(each) for each in usable if each]
    held = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
    if name:
        raise ArgumentError(f"it holds no array named {name!r}{f', only {held}' * bool(held)}")
    raise ArgumentError(f"it holds {held}; pick one as FILE:NAME" if held else "it holds no array")


@contextmanager
def file_errors(path: str | os.PathLike[str], action: str = "read") -> Iterator[None]:
    """Turn whatever goes wrong in the block into an error that names the file."""
    try:
        yield
    except (OSError, EinfoldError, *_DAMAGE) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot {action} {os.fspath(path)!r}: {cause}") from None


def contents(path: str) -> _Contents:
    if any(os.path.exists(os.path.join(path, n)) for n in ("zarr.json", ".zarray", ".zgroup")):
        return _zarr(path)
    with open(path, "rb") as file:
        start, size = file.read(PREFIX_BYTES + 1), file.seek(0, os.SEEK_END)
        file.seek(0)
        if start.startswith(npy.MAGIC_PREFIX):
            form, order = _npy_header(file, size)
            return {"": _mapped(path, file.tell(), form, order)}
        if start[PREFIX_BYTES:] == b"{" and header_length(start) <= LONGEST_HEADER:
            return _safetensors(path, file, size)
        if start.startswith(_ZIP):
            return _npz(path)
    if start.startswith(_HDF5) or path.lower().endswith(HDF5_SUFFIXES):
        return _hdf5(path)
    raise FileError("it is not a .npy, .npz or safetensors file, nor HDF5 or Zarr")


def library(name: str, extra: str) -> Any:
    try:
        with loading():
            return import_module(name)
    except ImportError:
        raise FileError(f"that needs {name}, which einfold's extra {extra!r} installs") from None


def _hdf5(path: str) -> _Contents:
    h5py = library("h5py", "hdf5")
    arrays: _Contents = {}

    def load(name: str) -> Any:
        with file_errors(path):
            return h5py.File(path)[name]  # The dataset keeps its file open.

    with h5py.File(path) as file:
        names: list[str] = []
        file.visit_links(names.append)
        for name in names:
            if isinstance(member := file.get(name), h5py.Dataset):
                arrays[name] = _stored(name, member, partial(load, name))
    return arrays


def _zarr(path: str) -> _Contents:
    zarr = library("zarr", "zarr")
    root = zarr.open(path, mode="r")
    members = [("", root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
    return {
        name: _stored(name, member, partial(zarr.open_array, path, path=name, mode="r"))
        for name, member in members
        if isinstance(member, zarr.Array)
    }


def _stored(name: str, array: Any, load: Callable[[], Any]) -> ArrayInFile | str:
    if array.dtype.kind not in "biufc" or array.shape is None:
        return f"{name!r} holds no numbers"
    return ArrayInFile(checked_form(array.shape, array.dtype, repr(name)), "C", load, True)


def _npy_header(file: IO[bytes], size: int) -> tuple[Form, str]:
    is_first = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.kind not in "biufc":
        hint = "; a .npy file cannot hold bfloat16, but safetensors can" * (dtype.str[1:] == "V2")
        raise DTypeError(f"its elements are {dtype}, not numbers{hint}")
    form = checked_form(shape, dtype, "its array")
    _require_size(file.tell() + form.nbytes, size)
    return form, "F" if is_fortran else "C"


def _safetensors(path: str, file: IO[bytes], size: int) -> _Contents:
    offset = PREFIX_BYTES + header_length(file.read(PREFIX_BYTES))
    _require_size(offset, size)
    entries, refusals = read_json(file.read(offset - PREFIX_BYTES), "its header"), {}
    for name, entry in entries.items():  # A dtype that einfold lacks spoils only its own tensor.
        match entry:
            case {"dtype": str(code), "data_offsets": [int(begin), int(end)]} if code not in _CODES:
                entry.update(dtype="U8", shape=[end - begin])
                refusals[name] = f"{name!r} has dtype {code!r}, which einfold does not take"
    arrays: _Contents = {}
    for name, form in read_header(json.dumps(entries).encode()).forms.items():
        if isinstance(form, Form):
            arrays[name] = refusals.get(name) or _mapped(path, offset, form, "C")
        else:
            arrays[name] = f"{name!r} is sparse, and a command reads only dense arrays"
        offset += form.nbytes
    _require_size(offset, size)
    return arrays


def _npz(path: str) -> _Contents:
    def load(member: str) -> HostArray:
        with file_errors(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return npy.read_array(file)

    arrays: _Contents = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name, suffix = os.path.splitext(member.filename)
            if suffix == ".pkl":
                raise FileError("it holds a pickle, as torch.save writes; save it as safetensors")
            if suffix == ".npy":
                with archive.open(member) as file:
                    try:
                        header = _npy_header(file, member.file_size)
                        arrays[name] = ArrayInFile(*header, partial(load, member.filename))
                    except DTypeError as error:
                        arrays[name] = f"{name!r}: {error}"
    return arrays


def _mapped(path: str, offset: int, form: Form, order: str) -> ArrayInFile:
    """An array that is mapped and not read, so that it may be larger than memory."""

    def load() -> HostArray:
        if not form.nbytes:
            return np.empty(*form)
        with file_errors(path):
            memory = np.memmap(path, np.uint8, "r", offset, form.nbytes)
        return np.ndarray(form.shape, form.dtype, memory, order="F" if order == "F" else "C")

    return ArrayInFile(form, order, load)


def _require_size(needed: int, size: int) -> None:
    if needed > size:
        raise FileError(f"it is cut short: its header needs {needed:,} bytes, and it has {size:,}")
