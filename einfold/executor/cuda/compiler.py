"""From source to machine code, with NVRTC, behind the cache on disk."""

import os
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from pathlib import Path
from time import perf_counter

from einfold.errors import DeviceError
from einfold.executor.cuda import disk
from einfold.executor.cuda.libraries import toolkit
from einfold.executor.cuda.source import Source
from einfold.log import log


def machine_code(source: Source, capability: tuple[int, int]) -> bytes:
    path = _path_on_disk(source, capability)
    if not (code := disk.read(path)):
        began = perf_counter()
        disk.write(path, code := compile_source(source, capability))
        log("compiled", perf_counter() - began, source.template)
    return code


def is_on_disk(source: Source, capability: tuple[int, int]) -> bool:
    return os.path.exists(_path_on_disk(source, capability))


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
    architecture = b"--gpu-architecture=sm_%d%d" % capability
    return [b"--std=c++17", b"--device-as-default-execution-space", architecture, b"-w"]


def _path_on_disk(source: Source, capability: tuple[int, int]) -> Path:
    """The key is the kernel's whole text, with the compiler's version and options."""
    major, minor = c_int(), c_int()
    toolkit("nvrtc").nvrtcVersion(byref(major), byref(minor))
    return disk.path_for(f"{major.value}.{minor.value} {_options(capability)}\n{source.text()}")
