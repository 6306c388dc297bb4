"""From source to loaded kernels, with NVRTC, behind bounded caches in memory and on disk."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from pathlib import Path
from threading import Semaphore, Thread, main_thread
from time import perf_counter

from einfold.cache import MIB, Cache, on_release
from einfold.errors import DeviceError
from einfold.executor.cuda import disk
from einfold.executor.cuda.context import Context
from einfold.executor.cuda.libraries import call_driver, toolkit
from einfold.executor.cuda.source import Source
from einfold.log import log
from einfold.planner.cuda.cost import Gpu

_CACHE_BYTES = 32 * MIB  # Over a thousand kernels. One that a contraction still uses stays loaded.
_MAX_DYNAMIC_SHARED_BYTES = 8
_TEMPLATES_WITH_DYNAMIC_SHARED_MEMORY = ("tiled.cu", "merged.cu")
_CORES = os.cpu_count() or 1
_background_cores = Semaphore(max(_CORES // 2, 1))  # The rest are for callers who are waiting.


def compile_source(source: Source, capability: tuple[int, int]) -> bytes:
    """Machine code for one kind of GPU. This needs no GPU, and releases the interpreter's lock."""
    nvrtc, program, size = toolkit("nvrtc"), c_void_p(), c_size_t()
    options = _options(capability)
    nvrtc.nvrtcCreateProgram(byref(program), source.text().encode(), b"einfold.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            nvrtc.nvrtcGetProgramLogSize(program, byref(size))
            nvrtc.nvrtcGetProgramLog(program, text := create_string_buffer(size.value))
            raise DeviceError(f"NVRTC could not compile {source.template}: {text.value.decode()}")
        nvrtc.nvrtcGetCUBINSize(program, byref(size))
        nvrtc.nvrtcGetCUBIN(program, code := create_string_buffer(size.value))
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _options(capability: tuple[int, int]) -> list[bytes]:
    return [b"--std=c++17", b"--gpu-architecture=sm_%d%d" % capability, b"--disable-warnings"]


def _path_on_disk(source: Source, capability: tuple[int, int]) -> Path:
    major, minor = c_int(), c_int()
    toolkit("nvrtc").nvrtcVersion(byref(major), byref(minor))
    return disk.path_for(f"{major.value}.{minor.value} {_options(capability)}\n{source.text()}")


class Compilation:
    """Machine code on its way from the disk or the compiler, as many at once as `cores` allows."""

    def __init__(
        self, sources: Iterable[Source], capability: tuple[int, int], cores: Semaphore
    ) -> None:
        self._capability, self._cores = capability, cores
        self._pending = deque(sources)
        self._codes: dict[Source, bytes] = {}
        self._threads = [Thread(target=self._work) for _ in range(min(len(self._pending), _CORES))]
        for thread in self._threads:
            thread.start()

    def is_done(self) -> bool:
        return not any(map(Thread.is_alive, self._threads))

    def code(self, source: Source) -> bytes:
        """Wait for the threads. What they failed to make is tried again here, for its error."""
        for thread in self._threads:
            thread.join()
        return self._codes.get(source) or self._make(source)

    def _work(self) -> None:
        with suppress(IndexError, DeviceError):
            while True:
                with self._cores:
                    if not main_thread().is_alive():  # A script that has ended needs no more.
                        return
                    source = self._pending.popleft()
                    self._codes[source] = self._make(source)

    def _make(self, source: Source) -> bytes:
        path = _path_on_disk(source, self._capability)
        if not (code := disk.read(path)):
            began = perf_counter()
            disk.write(path, code := compile_source(source, self._capability))
            log("compiled", perf_counter() - began, source.template)
        return code


class Function:
    """A loaded kernel, which is unloaded once nothing refers to it."""

    def __init__(self, code: bytes, shared_bytes: int, context: Context) -> None:
        module, self.handle = c_void_p(), c_void_p()
        with context.outside_capture():
            call_driver("cuModuleLoadData", byref(module), code)
            context.destroy_with(self, "cuModuleUnload", module)
            call_driver("cuModuleGetFunction", byref(self.handle), module, b"contract")
            call_driver("cuFuncSetAttribute", self.handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)


class Kernels:
    """The kernels of one GPU that were loaded last."""

    def __init__(self, gpu: Gpu, context: Context) -> None:
        self._gpu, self._context = gpu, context
        self._loaded: Cache[Source, Function] = Cache(_CACHE_BYTES)
        on_release(self._loaded.clear)

    def count_uncompiled(self, sources: Iterable[Source]) -> int:
        paths = (_path_on_disk(source, self._gpu.capability) for source in self._missing(sources))
        return sum(not os.path.exists(path) for path in paths)

    def start(self, sources: Iterable[Source]) -> Compilation:
        """Compile in the background, for a later `get`."""
        return Compilation(self._missing(sources), self._gpu.capability, _background_cores)

    def get(
        self, sources: Iterable[Source], started: Compilation | None = None
    ) -> dict[Source, Function]:
        """The kernels, compiled and loaded where they are not in the cache."""
        found = {source: self._loaded.get(source) for source in sources}
        functions = {source: function for source, function in found.items() if function}
        missing = found.keys() - functions.keys()
        compilation = started or Compilation(missing, self._gpu.capability, Semaphore(_CORES))
        for source in missing:
            shared_bytes = self._gpu.shared_bytes * (
                source.template in _TEMPLATES_WITH_DYNAMIC_SHARED_MEMORY
            )
            code = compilation.code(source)
            function = Function(code, shared_bytes, self._context)
            nbytes = len(code) + len(source.definitions)
            functions[source] = self._loaded.put(source, function, nbytes)
        return functions

    def _missing(self, sources: Iterable[Source]) -> list[Source]:
        return [source for source in dict.fromkeys(sources) if not self._loaded.get(source)]
