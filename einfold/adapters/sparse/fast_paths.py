"""A short way for a recurring call that is one gather.

The usual way takes as long as a CPU does for a hundred thousand entries, or a GPU for some
millions. This one takes only the operands' addresses. It still checks the indices in every call.
"""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from einfold.engine.operands import Kind, kind_of
from einfold.engine.sparse.executable import executable_for
from einfold.engine.template import Template
from einfold.executor.allocation import allocate
from einfold.executor.backend import dense_form
from einfold.executor.backends import get_backend
from einfold.executor.sparse.addresses import Memory
from einfold.executor.sparse.entries import Entries
from einfold.planner.bind import Shape


class Library(Memory, Protocol):
    def parts(self, operands: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        """All that must be equal in another call, and the dense arrays that the operands are made
        of: for a sparse one its values, and then its indices by axis. There are none if the call
        cannot take this path."""


class ScipyArrays:
    def parts(self, operands: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        kinds, parts = _as_in_scipy(operands, np.ndarray)
        return (*kinds, *[(x.shape, x.strides, x.dtype) for x in parts]), parts

    def address(self, array: Any) -> int:
        return array.ctypes.data  # type: ignore[no-any-return]

    def empty(self, shape: Shape, like: Any) -> Any:
        return allocate(get_backend("cpu"), dense_form(shape, like.dtype))

    def stream(self) -> int:
        return 0


class CupyArrays:
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def parts(self, operands: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        kinds, parts = _as_in_scipy(operands, self._cupy.ndarray)
        forms = [(x.shape, x.strides, x.dtype, x.data.device_id) for x in parts]
        return (*kinds, *forms, self._cupy.cuda.runtime.getDevice()), parts

    def address(self, array: Any) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def empty(self, shape: Shape, like: Any) -> Any:
        return self._cupy.empty(shape, like.dtype)

    def stream(self) -> int:
        return self._cupy.cuda.get_current_stream().ptr  # type: ignore[no-any-return]


def _as_in_scipy(operands: Sequence[Any], dense: type) -> tuple[list[Any], list[Any]]:
    kinds, parts = list[Any](), []
    for x in operands:
        if type(x) is dense:
            parts.append(x)
        elif kind_of(x) is not Kind.SPARSE or not hasattr(x, "tocsr") or hasattr(x, "fill_value"):
            return [], []
        elif x.format in ("csr", "csc"):
            parts += x.data, *(x.indptr, x.indices)[:: 1 if x.format == "csr" else -1]
        else:
            parts += [x.data, *x.coords] if hasattr(x, "coords") else [None]
        kinds += type(x), x.shape
    return (kinds, parts) if {dense}.issuperset(map(type, parts)) else ([], [])


def offer_fast_path(
    template: Template, operands: Sequence[Any], arrays: Sequence[Any], library: Library
) -> None:
    """After a call with no `out` and no factors, and while its GPU is the current one. `arrays` are
    what the engine was given."""
    found = not template.options.is_watched and executable_for(template, arrays).by_address(arrays)
    if not found:
        return
    (gather, (sparse, *dense), shape), (expected, parts) = found, library.parts(operands)
    read = [n for x in arrays for n in ((x.values, *x.indices) if type(x) is Entries else (x,))]
    addresses = [x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr for x in read]
    if addresses != list(map(library.address, parts)):  # Something had to be copied.
        return
    axes = len(arrays[sparse].shape)
    inputs = [sparse, *(at + axes * (at > sparse) for at in dense)]  # Among the parts.

    def contract(given: Sequence[Any], out: Any) -> Any:
        kind, parts = library.parts(given)
        if kind != expected or out is not None:
            return None
        held, result = list(map(library.address, parts)), library.empty(shape, parts[sparse])
        is_done = gather(library, [held[n] for n in inputs], held[sparse + 1 :][:axes], result)
        return result if is_done else None  # The usual way names the index that is wrong.

    template.add_fast_path(contract)
