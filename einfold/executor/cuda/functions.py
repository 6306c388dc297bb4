"""The kernels that are loaded on one GPU."""

import os
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future
from functools import partial

from einfold.cache import MIB, Cache, on_release
from einfold.executor.cuda.background import Background
from einfold.executor.cuda.compiler import is_on_disk, machine_code
from einfold.executor.cuda.context import Context
from einfold.executor.cuda.libraries import call_driver, driver
from einfold.executor.cuda.source import Family, Source, family_sources
from einfold.planner.cuda.cost import Gpu

_CACHE_BYTES = 32 * MIB  # Over a thousand kernels. One that a contraction still uses stays loaded.
_CORES = os.cpu_count() or 1


class Function:
    """A loaded kernel, which is unloaded once nothing refers to it."""

    def __init__(self, code: bytes, shared_bytes: int, context: Context) -> None:
        limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with context.outside_capture():
            module = call_driver("cuModuleLoadData", code)
            context.destroy_with(self, "cuModuleUnload", module)
            self.handle = call_driver("cuModuleGetFunction", module, b"contract")
            call_driver("cuFuncSetAttribute", self.handle, limit, shared_bytes)


class Functions:
    """The general kernels are few and stay loaded. The specialised ones are in a bounded cache."""

    def __init__(self, gpu: Gpu, context: Context) -> None:
        self._gpu, self._context = gpu, context
        self._general: dict[Source, Function] = {}
        self._specialised: Cache[Source, Function] = Cache(_CACHE_BYTES)
        self._families: dict[Family, object] = {}
        self._half_the_cores = Background("einfold-nvrtc", max(_CORES // 2, 1))
        self._all_cores = Background("einfold-nvrtc", _CORES)  # For a caller who is waiting.
        on_release(self._specialised.clear)

    @property
    def general_count(self) -> int:
        """It grows whenever one more general kernel is ready."""
        return len(self._general)

    def get(self, source: Source) -> Function:
        """The kernel, compiled and loaded now if it must be."""
        function = self._general.get(source) or self._specialised.get(source)
        if function is not None:
            return function
        code = machine_code(source, self._gpu.capability)
        function = Function(code, source.shared_bytes, self._context)
        if source.is_general:
            return self._general.setdefault(source, function)
        return self._specialised.put(source, function, len(code) + len(source.definitions))

    def get_if_compiled(self, source: Source) -> Function | None:
        if source in self._general or is_on_disk(source, self._gpu.capability):
            return self.get(source)
        return None

    def get_all(self, sources: Iterable[Source]) -> list[Function]:
        """It does what `get` does, on all cores."""
        futures = {each: self._all_cores.submit(partial(self.get, each)) for each in sources}
        functions = []
        for source, future in futures.items():
            try:
                functions.append(future.result())
            except CancelledError:  # The main thread has ended.
                functions.append(self.get(source))
        return functions

    def get_later(self, source: Source) -> "Future[Function]":
        return self._half_the_cores.submit(partial(self.get, source))

    def build_family(self, family: Family) -> None:
        """Get a family's kernels in the background, unless that has been asked for before."""
        if self._families.setdefault(family, mark := object()) is mark:
            for source in family_sources(family, self._gpu):
                self.get_later(source)
