"""The runtime and the kernels, as machine code in this process."""

import ctypes
import os
from collections.abc import Iterable
from functools import cache, partial
from threading import RLock
from time import perf_counter

import numpy as np
from llvmlite import binding

from einfold.cache import on_release
from einfold.executor.backend import Array, ArrayForm
from einfold.executor.cpu import internals
from einfold.executor.cpu.numbering import KERNEL_COUNT, Family, numbers_of, symbol
from einfold.executor.cpu.records import HEADER_BYTES, Header
from einfold.lazy import loading
from einfold.log import log
from einfold.native.deferred import Deferred
from einfold.native.library import PYTHON, LinkedCode
from einfold.native.store import ObjectFile
from einfold.native.words import from_bytes

_making = RLock()  # Only held inside `loading`, so never across a fork.


class Runtime(LinkedCode):
    """The code that every dtype shares: the entry points, the workers and the loops."""

    def __init__(self) -> None:
        internals.require_layouts()
        addresses = internals.addresses(PYTHON)
        for each, address in addresses.items():
            binding.add_symbol(f"einfold_{each}", address)
        super().__init__(ObjectFile("einfold.executor.cpu.runtime.build").wait())
        functions = map(self.address, internals.ALLOCATOR_FUNCTIONS)
        self._handler = internals.MemoryHandler(b"einfold", 1, None, *functions)
        self._capsule_name = name = b"mem_handler"  # The capsule does not copy it.
        PYTHON.PyCapsule_New.restype = ctypes.py_object
        self.allocator = PYTHON.PyCapsule_New(ctypes.byref(self._handler), name, None)
        """The allocator of `runtime.memory`, as NumPy takes it."""
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
        self._set_allocator = prototype(addresses["set_allocator"])
        os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(self.address("forget_workers")))
        on_release(self.built_in("release_memory"))

    def recycled(self, form: ArrayForm) -> Array:
        """An uninitialised array from `allocator`."""
        usual = self._set_allocator(self.allocator)
        try:
            return np.ndarray(form.shape, form.dtype, strides=form.strides)
        finally:
            self._set_allocator(usual)


class KernelTable:
    """The address of each kernel of a family. Building them all takes seconds, so that is done in
    the background, and meanwhile each is built when a program first needs it."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._addresses = (ctypes.c_int64 * KERNEL_COUNT)()
        self.address = ctypes.addressof(self._addresses)
        self.code = self._deferred(0)
        self._conversions = {0}  # Those whose kernels need no loading.

    def load_for(self, program: bytes, conversions: Iterable[int]) -> None:
        for conversion in set(conversions) - self._conversions:
            self._deferred(conversion).wait()  # These are only a few small kernels.
            self._conversions.add(conversion)
        if self.code.is_linked or self.code.request():
            return
        header = Header(*from_bytes(program[:HEADER_BYTES]))
        used = from_bytes(program[header.used : header.used_end])
        with loading(), _making:
            if missing := [number for number in used if not self._addresses[number]]:
                from einfold.executor.cpu.kernels.build import build_some

                began = perf_counter()
                self._link(missing, build_some(self._family, missing))
                subject = f"{len(missing)} {self._family.dtype} kernels"
                log("compiled", perf_counter() - began, subject)

    def _deferred(self, conversion: int) -> Deferred:
        isa, dtype, semiring = self._family
        names = isa.name, dtype.name, semiring.name, str(conversion)
        file = ObjectFile("einfold.executor.cpu.kernels.build", names)
        return Deferred(file, partial(self._link, numbers_of(conversion)))

    def _link(self, numbers: Iterable[int], code: bytes) -> None:
        library = LinkedCode(code)
        for number in numbers:
            self._addresses[number] = library.address(symbol(number))


@cache
def runtime() -> Runtime:
    with loading(), _making:
        return _runtime()


_runtime = cache(Runtime)  # Two threads may both miss the cache above.
_tables: dict[Family, KernelTable] = {}


def kernel_table(family: Family) -> KernelTable:
    if family.dtype.kind == "u":  # Integers wrap, so the signed kernels serve the unsigned too.
        family = family._replace(dtype=np.dtype(f"i{family.dtype.itemsize}"))
    return _tables.get(family) or _tables.setdefault(family, KernelTable(family))
