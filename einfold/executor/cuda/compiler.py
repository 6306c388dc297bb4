"""From source to loaded kernels, with NVRTC, behind a bounded cache."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_void_p, create_string_buffer
from threading import Lock

from einfold.errors import DeviceError
from einfold.executor.cuda.libraries import call_driver, driver, toolkit
from einfold.executor.cuda.source import Source
from einfold.planner.cuda.cost import Gpu

_KERNELS_KEPT = 1024  # Of some 20 KiB each. A kernel that a contraction still uses stays loaded.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_TEMPLATES_WITH_DYNAMIC_SHARED_MEMORY = ("tiled.cu", "merged.cu")


def compile_source(source: Source, capability: tuple[int, int]) -> bytes:
    """Machine code for one kind of GPU. This needs no GPU, and releases the interpreter's lock."""
    nvrtc, program, size = toolkit("nvrtc"), c_void_p(), c_size_t()
    options = [b"--std=c++17", b"--gpu-architecture=sm_%d%d" % capability, b"--disable-warnings"]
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

    def count_missing(self, sources: Iterable[Source]) -> int:
        return len({source for source in sources if source not in self._kept})

    def get(self, sources: Iterable[Source]) -> dict[Source, Function]:
        """The kernels, compiled on all cores where they are not in the cache."""
        found = {source: self._kept.get(source) for source in sources}
        functions = {source: function for source, function in found.items() if function}
        if missing := [source for source in found if source not in functions]:
            with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
                codes = pool.map(compile_source, missing, [self._gpu.capability] * len(missing))
                for source, code in zip(missing, codes):
                    is_dynamic = source.template in _TEMPLATES_WITH_DYNAMIC_SHARED_MEMORY
                    functions[source] = Function(code, self._gpu.shared_bytes * is_dynamic)
        with self._lock:
            for source, function in functions.items():
                self._kept[source] = function
                self._kept.move_to_end(source)
            while len(self._kept) > _KERNELS_KEPT:
                self._kept.popitem(last=False)
        return functions
