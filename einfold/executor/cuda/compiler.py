"""From source to loaded kernels, with NVRTC, behind bounded caches in memory and on disk."""

import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from pathlib import Path
from threading import Lock, Semaphore, Thread, main_thread

from einfold.errors import DeviceError
from einfold.executor.cuda import disk
from einfold.executor.cuda.libraries import call_driver, driver, toolkit
from einfold.executor.cuda.source import Source
from einfold.planner.cuda.cost import Gpu

_KERNELS_KEPT = 1024  # Of some 20 KiB each. A kernel that a contraction still uses stays loaded.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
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
            nvrtc.nvrtcGetProgramLog(program, log := create_string_buffer(size.value))
            raise DeviceError(f"NVRTC could not compile {source.template}: {log.value.decode()}")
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
            disk.write(path, code := compile_source(source, self._capability))
        return code


class Function:
    """A kernel on the current GPU, which is unloaded once nothing refers to it."""

    def __init__(self, code: bytes, shared_bytes: int) -> None:
        module, self.handle = c_void_p(), c_void_p()
        call_driver("cuModuleLoadData", byref(module), code)
        weakref.finalize(self, driver().cuModuleUnload, module).atexit = False
        call_driver("cuModuleGetFunction", byref(self.handle), module, b"contract")
        call_driver("cuFuncSetAttribute", self.handle, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)


class Functions:
    """The kernels of one GPU that were used last."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._kept: OrderedDict[Source, Function] = OrderedDict()
        self._lock = Lock()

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
        found = {source: self._kept.get(source) for source in sources}
        functions = {source: function for source, function in found.items() if function}
        compilation = started or Compilation(
            found.keys() - functions.keys(), self._gpu.capability, Semaphore(_CORES)
        )
        for source in found.keys() - functions.keys():
            shared_bytes = self._gpu.shared_bytes * (
                source.template in _TEMPLATES_WITH_DYNAMIC_SHARED_MEMORY
            )
            functions[source] = Function(compilation.code(source), shared_bytes)
        with self._lock:
            for source, function in functions.items():
                self._kept[source] = function
                self._kept.move_to_end(source)
            while len(self._kept) > _KERNELS_KEPT:
                self._kept.popitem(last=False)
        return functions

    def _missing(self, sources: Iterable[Source]) -> list[Source]:
        return [source for source in dict.fromkeys(sources) if source not in self._kept]
