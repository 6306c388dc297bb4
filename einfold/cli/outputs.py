"""Writing a result. The file appears whole, or what was there stays."""

import os
import posixpath
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from einfold.cli.inputs import HDF5_SUFFIXES, FileError, contents, file_errors, file_of, library
from einfold.engine.operands import is_sparse
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.schemas.binary import Encoded, sole_header
from einfold.schemas.forms import SAFETENSORS_CODES, HostArray, form_of
from einfold.server.disk import sync

_KEY = "result"
_SAFETENSORS = ".safetensors"
_IN_HDF5 = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, HDF5_SUFFIXES))}))(?::(.*))?", re.IGNORECASE
)
_WRITERS: dict[str, Callable[[IO[bytes], HostArray], None]] = {
    ".npy": np.save,
    ".npz": lambda file, array: np.savez(file, result=array),
    _SAFETENSORS: lambda file, array: file.writelines(
        Encoded(sole_header(_KEY, form_of(array)), [array]).chunks()
    ),
}


@contextmanager
def output_dataset(path: Path | None, form: Form) -> Iterator[Any]:
    """For `FILE.h5` or `FILE.h5:NAME`, a dataset that gets that name once the block has filled it.
    The file's other datasets stay. For any other path it gives None."""
    if not (match := _IN_HDF5.fullmatch(str(path))):
        yield None
        return
    file_path, name = Path(match[1]), match[2] or _KEY
    with ExitStack() as if_it_fails, ExitStack() as opened:
        with file_errors(file_path, "write"):
            h5py = library("h5py", "hdf5")
            if form.dtype.kind not in "biufc":
                raise FileError(f"it cannot hold {form.dtype}")
            if not file_path.exists():
                if_it_fails.callback(file_path.unlink, missing_ok=True)
            file = opened.enter_context(h5py.File(file_path, "a"))
            if isinstance(file.get(name), h5py.Group):
                raise FileError(f"{name!r} is a group, whose datasets would all be lost")
            group = file.require_group(posixpath.dirname(name) or "/")
            dataset = group.create_dataset(None, *form)
        yield dataset
        with file_errors(file_path, "write"):
            file.pop(name, None)
            file[name] = dataset
            opened.close()
        if_it_fails.pop_all()


def check_output(path: Path, dtype: DType, words: Sequence[str]) -> None:
    """Raise now whatever can be known before the work. `words` name the operands."""
    with file_errors(path, "write"):
        if path.is_dir():
            raise FileError("it is a directory")
        if path.exists() and not path.is_file():
            raise FileError("it is not a regular file")
        files = filter(os.path.exists, map(file_of, words))
        if path.exists() and any(map(path.samefile, files)) and len(contents(str(path))) > 1:
            raise FileError("an operand is one of several arrays in it, which would all be lost")
        if path.suffix.lower() not in _WRITERS:
            raise FileError(f"its name must end in one of {', '.join([*_WRITERS, *HDF5_SUFFIXES])}")
        is_safetensors = path.suffix.lower() == _SAFETENSORS
        if dtype.hasobject or (is_safetensors and dtype.name not in SAFETENSORS_CODES):
            raise FileError(f"it cannot hold {dtype}")
        if dtype.name == "bfloat16" and not is_safetensors:
            raise FileError(f"only a {_SAFETENSORS} file can hold bfloat16")
        with _temporary_beside(path):
            pass


def write(path: Path, result: Any) -> None:
    """A sparse result, which comes from a server, is written as `scipy.sparse.save_npz` does."""
    with file_errors(path, "write"), _temporary_beside(path) as file:
        if not is_sparse(result):
            _WRITERS[path.suffix.lower()](file, np.asarray(result))
        elif path.suffix.lower() == ".npz":
            sys.modules["scipy.sparse"].save_npz(file, result)
        else:
            raise FileError("only an .npz file can hold a sparse result")
        file.flush()
        sync(file.fileno())
        if path.exists():
            shutil.copymode(path, file.name)
        os.replace(file.name, path.resolve())


@contextmanager
def _temporary_beside(path: Path) -> Iterator[IO[bytes]]:
    """A new file on the same disk, which is removed unless it has been renamed."""
    temporary = path.resolve().with_name(f".einfold-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            yield file
    finally:
        temporary.unlink(missing_ok=True)
