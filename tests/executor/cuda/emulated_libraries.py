"""NVIDIA's libraries for a CPU: the driver, NVRTC as a C++ compiler, and cuBLAS in NumPy."""

import ctypes
import itertools
import struct
import subprocess
import tempfile
import threading
from ctypes import POINTER, c_void_p
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfold.executor.cuda import cublas
from einfold.executor.cuda.source import _read
from einfold.planner.dtypes import read_dtype

_HARDWARE = Path(__file__).with_name("emulated_hardware.h").read_text()
# Python's memory is aligned to 16 bytes, so the sanitizer traps where a GPU would.
_COMPILE = """g++ -std=c++17 -w -shared -fPIC -fno-gnu-unique
    -fsanitize=alignment -fsanitize-undefined-trap-on-error"""
_one_kernel_at_a_time = threading.Lock()


@cache
def compile_for_cpu(text):
    text = text.replace(_read("hardware.cuh"), _HARDWARE) + "ENTRY"
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        command = [*_COMPILE.split(), "-x", "c++", "-", "-o", file.name]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(file.name).launch


class Library:
    """Its methods succeed by returning nothing. A call that it lacks does nothing."""

    def __getattribute__(self, name):
        if not name.startswith(("cu", "nvrtc")):
            return object.__getattribute__(self, name)
        method = getattr(type(self), name, lambda *arguments: 0)
        return lambda *arguments: method(self, *arguments) or 0


class Nvrtc(Library):
    """Its machine code is the source, which is compiled if it is ever launched."""

    def __init__(self):
        self.compiled = []
        """The thread that asked for each kernel."""
        self.in_background = threading.Event()
        """While it is clear, other threads than the main one wait in the compiler."""
        self.in_background.set()
        self._texts, self._numbers = {}, itertools.count(1)

    def nvrtcCreateProgram(self, program, text, *rest):
        program._obj.value = next(self._numbers)
        self._texts[program._obj.value] = text

    def nvrtcCompileProgram(self, *arguments):
        if threading.current_thread() is not threading.main_thread():
            self.in_background.wait()
        self.compiled.append(threading.current_thread())

    def nvrtcGetCUBINSize(self, program, size):
        size._obj.value = len(self._texts[program.value])

    def nvrtcGetCUBIN(self, program, code):
        code.raw = self._texts[program.value]


class Driver(Library):
    """Work runs at once, unless its stream is being captured. Memory that is new or has been freed
    holds NaN, and a kernel that has been unloaded cannot run."""

    def __init__(self):
        self.launched = []
        """The source of each kernel that has run."""
        self.graph_launches = 0
        self.used_bytes = 0
        self.captures = {}
        self._blocks, self._objects, self._numbers = {}, {}, itertools.count(16)

    def new(self, handle, thing=None):
        number = next(self._numbers)
        self._objects[number] = thing
        if handle is not None:
            handle._obj.value = number
        return number

    def submit(self, stream, work):
        if capture := self.captures.get(stream):
            capture.nodes.append((work, capture.last))
            capture.last = [len(capture.nodes)]
        else:
            work()

    def malloc(self, nbytes):
        block = np.full(max(nbytes, 1), 0xFF, np.uint8)
        self._blocks[block.ctypes.data] = block
        self.used_bytes += block.size
        return block.ctypes.data

    def free(self, address):
        self._blocks[address].fill(0xFF)
        self.used_bytes -= self._blocks[address].size

    def cuMemAlloc_v2(self, address, nbytes):
        address._obj.value = self.malloc(nbytes.value)

    def cuMemFree_v2(self, address):
        self.free(address.value)

    def cuMemcpyHtoDAsync_v2(self, address, data, nbytes, stream):
        ctypes.memmove(address, data, nbytes.value)

    def cuStreamCreate(self, stream, flags):
        self.new(stream)

    def cuModuleLoadData(self, module, code):
        self.new(module, code.decode())

    def cuModuleGetFunction(self, function, module, name):
        function._obj.value = module.value

    def cuModuleUnload(self, module):
        del self._objects[module.value]

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        blocks, _, _, threads, _, _, shared_bytes, stream = struct.unpack_from("7I4xQ", config)
        module, argument = function.value, arguments._obj._objects
        assert len(argument) <= 4096

        def run():
            self.launched.append(text := self._objects[module])
            with _one_kernel_at_a_time:
                compile_for_cpu(text)(blocks, threads, shared_bytes, argument)

        self.submit(stream, run)

    def cuStreamBeginCapture_v2(self, stream, mode):
        graph = self.captures[stream.value] = SimpleNamespace(nodes=[], last=[], watchers=[])
        graph.number = self.new(None, graph)

    def cuStreamGetCaptureInfo_v2(self, stream, status, number, graph, nodes, count):
        capture = self.captures[stream.value]
        if number is not None:
            number._obj.value = graph._obj.value = capture.number
        else:
            last = (c_void_p * len(capture.last))(*capture.last)
            nodes._obj.contents = ctypes.cast(last, POINTER(c_void_p)).contents
            count._obj.value = len(last)

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, count, flags):
        self.captures[stream.value].last = list(nodes or ())

    def cuStreamEndCapture(self, stream, graph):
        graph._obj.value = self.captures.pop(stream.value).number

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self.new(executable, self._objects[graph.value])

    def cuGraphLaunch(self, graph, stream):
        """In an order that respects the stated dependencies and no others."""
        nodes, done = dict(enumerate(self._objects[graph.value].nodes, 1)), set()
        self.graph_launches += 1
        while nodes:
            done.add(latest := max(n for n, (_, after) in nodes.items() if done >= {*after}))
            nodes.pop(latest)[0]()

    def cuUserObjectCreate(self, watcher, pointer, destructor, *rest):
        self.new(watcher, lambda: destructor(pointer))

    def cuGraphRetainUserObject(self, graph, watcher, *rest):
        self._objects[graph.value].watchers.append(self._objects[watcher.value])

    def cuGraphDestroy(self, graph):
        for watcher in self._objects.pop(graph.value).watchers:
            watcher()


class Cublas(Library):
    """The calls of cuBLAS that einfold makes, as its manual defines them."""

    def __init__(self, driver):
        self._driver = driver

    def cublasSetStream_v2(self, handle, stream):
        self._stream = stream.value or 0
        return 0

    def cublasGemmEx(self, *given):
        zero = ctypes.c_longlong(0)
        spread = (*given[:10], zero, *given[10:13], zero, *given[13:17], zero, 1, *given[17:])
        return self.cublasGemmStridedBatchedEx(*spread)

    def cublasGemmStridedBatchedEx(self, handle, a_transposed, b_transposed, m, n, k, alpha, *rest):
        a, b, c, batch = rest[0:4], rest[4:8], rest[9:13], rest[13]

        def matrices(address, code, leading, stride, rows, columns, transposed=False):
            if transposed:
                return matrices(address, code, leading, stride, columns, rows).swapaxes(1, 2)
            assert leading >= rows
            (dtype,) = (read_dtype(n) for n, each in cublas._DATA_TYPES.items() if each == code)
            start = np.frombuffer(
                (ctypes.c_char * dtype.itemsize).from_address(address.value), "u1"
            )
            strides = np.array([stride.value, 1, leading, 0]) * dtype.itemsize + [0, 0, 0, 1]
            return as_strided(start, (batch, rows, columns, dtype.itemsize), strides).view(dtype)[
                ..., 0
            ]

        left, right = matrices(*a, m, k, a_transposed), matrices(*b, k, n, b_transposed)
        wide = np.result_type(left.dtype, np.float32)

        alpha, beta = (np.frombuffer(each, wide, 1)[0] for each in (alpha, rest[8]))

        def multiply():
            result = matrices(*c, m, n)
            old = beta * result.astype(wide) if beta else 0
            result[...] = alpha * (left.astype(wide) @ right.astype(wide)) + old

        self._driver.submit(self._stream, multiply)
        return 0
