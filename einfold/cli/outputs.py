"""Writing a result. The file appears whole, or what was there stays."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from einfold.cli.inputs import FileError, explaining
from einfold.planner.dtypes import DType
from einfold.schemas.binary import Encoded, sole_header
from einfold.schemas.forms import HostArray, dtype_name, form_of

_KEY = "result"
_SAFETENSORS = ".safetensors"
_WRITERS: dict[str, Callable[[IO[bytes], HostArray], None]] = {
    ".npy": np.save,
    ".npz": lambda file, array: np.savez(file, result=array),
    _SAFETENSORS: lambda file, array: file.writelines(
        Encoded(sole_header(_KEY, form_of(array)), [array]).chunks()
    ),
}


def check_output(path: Path, dtype: DType) -> None:
    """Raise now whatever can be known before the work."""
    with explaining(path, "write"):
        if path.is_dir():
            raise FileError("it is a directory")
        if path.suffix.lower() not in _WRITERS:
            raise FileError(f"its name must end in one of {', '.join(_WRITERS)}")
        if path.suffix.lower() == _SAFETENSORS:
            dtype_name(dtype)
        elif dtype.name == "bfloat16":
            raise FileError(f"only a {_SAFETENSORS} file can hold bfloat16")
        with _draft_of(path):
            pass


def write(path: Path, result: HostArray) -> None:
    with explaining(path, "write"), _draft_of(path) as file:
        _WRITERS[path.suffix.lower()](file, np.asarray(result))
        file.flush()
        os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, file.name)
        os.replace(file.name, path.resolve())


@contextmanager
def _draft_of(path: Path) -> Iterator[IO[bytes]]:
    """A new file on the same disk, which is removed unless it has been renamed."""
    draft = path.resolve().with_name(f".einfold-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            yield file
    finally:
        draft.unlink(missing_ok=True)
