"""Machine code for the kernels: built once per machine, kept on disk, linked on demand."""

import ctypes
import os
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding

from einfold.executor.backend import Array, ArrayForm
from einfold.native.store import cache_folder
from einfold.planner.cpu import light, machine
from einfold.planner.cpu.machine import Isa
from einfold.planner.dtypes import DType

# Places in NumPy's C API table, which never change.
_NUMPY_FUNCTIONS = {
    "dtype_from_number": 45,
    "array_or_scalar": 76,
    "new_array": 94,
    "equivalent_dtypes": 182,
    "set_allocator": 304,
}
_ALLOCATOR_FUNCTIONS = ("allocate", "allocate_zeros", "reallocate", "release")
_METH_FASTCALL = 0x80
_CHECKSUM_BYTES = 4
_building = threading.RLock()
# A child must not inherit a half-built library, or the lock of a thread that it does not have.
os.register_at_fork(
    before=_building.acquire, after_in_parent=_building.release, after_in_child=_building.release
)


class Library:
    """Linked machine code. It stays for the life of the process, since workers may be inside."""

    def __init__(self, isa: Isa, dtype: DType | None) -> None:
        code = _object_code(isa, dtype)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target(isa))
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: Callable[[str], int] = self._engine.get_function_address


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _MemoryHandler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        *((name, ctypes.c_void_p) for name in _ALLOCATOR_FUNCTIONS),
    )


class Runtime:
    """The code that every dtype shares: the entry points, the workers and the loops."""

    def __init__(self) -> None:
        python = ctypes.PyDLL(None)  # Not `ctypes.pythonapi`, whose prototypes others may set.
        python.PyCapsule_GetPointer.restype = ctypes.POINTER(ctypes.c_void_p)
        capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
        table = python.PyCapsule_GetPointer(ctypes.py_object(capsule), None)
        symbols = {name: table[place] for name, place in _NUMPY_FUNCTIONS.items()}
        symbols |= {
            "ndarray_type": id(np.ndarray),
            "none": id(None),
            "memory_error": id(MemoryError),
            "interrupted_error": id(InterruptedError),
        }
        for name, address in symbols.items():
            binding.add_symbol(f"einfold_{name}", address)
        self._library = library = Library(machine.GENERIC, None)
        self._new_function = python.PyCFunction_NewEx
        self._new_function.restype = ctypes.py_object
        self._definitions = {
            name: _MethodDefinition(name.encode(), library.address(name), _METH_FASTCALL, None)
            for name in ("run", "fast_path", "fast_path_into")
        }
        self._handler = _MemoryHandler(
            b"einfold", 1, None, *map(library.address, _ALLOCATOR_FUNCTIONS)
        )
        self._capsule_name = b"mem_handler"
        python.PyCapsule_New.restype = ctypes.c_void_p
        self.allocator: int = python.PyCapsule_New(
            ctypes.byref(self._handler), self._capsule_name, None
        )
        self._set_allocator = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(
            symbols["set_allocator"]
        )
        python.Py_IncRef(ctypes.py_object(self))  # Results may be freed after this module is.
        os.register_at_fork(
            after_in_child=ctypes.PYFUNCTYPE(None)(library.address("forget_workers"))
        )

    def recycled(self, form: ArrayForm) -> Array:
        """An uninitialised array from the allocator of `kernels.memory`."""
        usual = self._set_allocator(self.allocator)
        try:
            return np.ndarray(form.shape, form.dtype, strides=form.strides)
        finally:
            self._set_allocator(id(usual))

    def bind(self, entry: str, *closure: object) -> Callable[[tuple[Any, ...], Any], Any]:
        """A built-in function that calls `entry`, and keeps `closure` alive for it."""
        definition = ctypes.byref(self._definitions[entry])
        function: Callable[..., Any] = self._new_function(
            definition, ctypes.py_object(closure), None
        )
        return function


def runtime() -> Runtime:
    with _building:
        return _runtime()


@cache
def kernel_address(isa: Isa, dtype: DType, name: str) -> int:
    # Integers wrap, so the signed kernels serve the unsigned too.
    shared = np.dtype(f"i{dtype.itemsize}") if dtype.kind in "iu" else dtype
    with _building:
        return _kernels(isa, shared).address(name)


@cache
def _runtime() -> Runtime:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return Runtime()


@cache
def _kernels(isa: Isa, dtype: DType) -> Library:
    return Library(isa, dtype)


def _target(isa: Isa) -> binding.TargetMachine:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(isa.llvm_cpu, isa.llvm_features, opt=2, jit=True)


def _object_code(isa: Isa, dtype: DType | None) -> bytes:
    name = "runtime" if dtype is None else f"{isa.semiring.name}-{dtype.name}"
    path = _cache_folder() / f"{isa.name}-{name}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        # LLVM aborts the process on a damaged object file.
        if (
            stored[:_CHECKSUM_BYTES] == _checksum(stored[_CHECKSUM_BYTES:])
            and stored[_CHECKSUM_BYTES:]
        ):
            return stored[_CHECKSUM_BYTES:]

    from einfold.executor.cpu.kernels.build import build

    code = build(isa, dtype, _target(isa))
    with suppress(OSError):  # With nowhere to write, each process builds for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(_checksum(code) + code)
        draft.replace(path)
    return code


@cache
def _cache_folder() -> Path:
    """A folder for this very source, LLVM, Python and processor family."""
    here = Path(__file__).parent
    planned = (Path(str(module.__file__)) for module in (machine, light))
    sources = [*sorted(here.glob("kernels/*.py")), here / "records.py", *planned]
    versions = f"{llvmlite.__version__} {sys.version} {binding.get_process_triple()}"
    digest = _checksum(b"".join([versions.encode(), *map(Path.read_bytes, sources)])).hex()
    return cache_folder() / f"cpu-{digest}"


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
