"""NVIDIA's libraries for a CPU: the driver, NVRTC as a C++ compiler, and cuBLAS in NumPy."""

import ctypes
import itertools
import subprocess
import tempfile
import threading
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfold.executor.cuda import cublas
from einfold.executor.cuda.source import read_kernel
from einfold.planner.dtypes import read_dtype

_HARDWARE = Path(__file__).with_name("emulated_hardware.h").read_text()
# Python's memory is aligned to 16 bytes, so the sanitizer traps where a GPU would.
_COMPILE = """g++ -std=c++17 -w -shared -fPIC -fno-gnu-unique -fno-threadsafe-statics
    -fsanitize=alignment -fsanitize-undefined-trap-on-error"""
_LINK = ["-nostdlib", "-lgcc"]  # Searching the others takes a fifth of the time. Python has them.
_one_kernel_at_a_time = threading.Lock()


@cache
def compile_for_cpu(text):
    text = text.replace(read_kernel("hardware.cuh"), _HARDWARE) + "ENTRY"
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        command = [*_COMPILE.split(), "-x", "c++", "-", *_LINK, "-o", file.name]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(file.name).launch


class Library:
    """Its methods succeed by returning nothing. A call that it lacks does nothing."""

    def __getattribute__(self, name):
        if not name.startswith(("cublas", "nvrtc")):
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


class Driver:
    """Work runs at once, unless its stream is being captured. Memory that is new or has been freed
    holds NaN, and a kernel that has been unloaded cannot run."""

    def __init__(self):
        self.launched = []
        """The source of each kernel that has run."""
        self.graph_launches = 0
        self.used_bytes = 0
        self.captures = {}
        self._blocks, self._objects, self._numbers = {}, {}, itertools.count(16)

    def __getattribute__(self, name):
        """Structures and constants are the real ones. A function that it lacks does nothing."""
        if name.startswith("CU"):
            return getattr(import_module("cuda.bindings.driver"), name)
        if not name.startswith("cu"):
            return object.__getattribute__(self, name)
        assert hasattr(import_module("cuda.bindings.driver"), name)
        method = getattr(type(self), name, lambda *arguments: None)
        return lambda *arguments: (0, *(method(self, *arguments) or ()))

    def new(self, thing=None):
        number = next(self._numbers)
        self._objects[number] = thing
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

    def cuMemAlloc(self, nbytes):
        return [self.malloc(nbytes)]

    def cuMemFree(self, address):
        self.free(address)

    def cuMemcpyHtoDAsync(self, address, data, nbytes, stream):
        ctypes.memmove(address, data, nbytes)

    def cuMemcpyDtoHAsync(self, target, address, nbytes, stream):
        ctypes.memmove(target, address, nbytes)

    def cuStreamCreate(self, flags):
        return [self.new()]

    def cuModuleLoadData(self, code):
        return [self.new(code.decode())]

    def cuModuleGetFunction(self, module, name):
        return [module]

    def cuModuleUnload(self, module):
        del self._objects[module]

    def cuLaunchKernelEx(self, config, module, pointers, extra):
        sizes = config.gridDimX, config.blockDimX, config.sharedMemBytes
        argument = _bytes_at(ctypes.c_void_p.from_address(pointers).value)
        assert len(argument) <= 4096

        def run():
            self.launched.append(text := self._objects[module])
            with _one_kernel_at_a_time:
                compile_for_cpu(text)(*sizes, argument)

        self.submit(int(config.hStream), run)

    def cuStreamBeginCapture(self, stream, mode):
        graph = self.captures[stream] = SimpleNamespace(nodes=[], last=[], watchers=[])
        graph.number = self.new(graph)

    def cuStreamGetCaptureInfo(self, stream):
        capture = self.captures[stream]
        return 1, capture.number, capture.number, capture.last, [], len(capture.last)

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, *rest):
        self.captures[stream].last = nodes

    def cuStreamEndCapture(self, stream):
        return [self.captures.pop(stream).number]

    def cuGraphInstantiate(self, graph, flags):
        return [self.new(self._objects[graph])]

    def cuGraphLaunch(self, graph, stream):
        """In an order that respects the stated dependencies and no others."""
        nodes, done = dict(enumerate(self._objects[graph].nodes, 1)), set()
        self.graph_launches += 1
        while nodes:
            done.add(latest := max(n for n, (_, after) in nodes.items() if done >= {*after}))
            nodes.pop(latest)[0]()

    def cuUserObjectCreate(self, pointer, destructor, *rest):
        return [self.new(lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor)(pointer))]

    def cuGraphRetainUserObject(self, graph, watcher, *rest):
        self._objects[graph].watchers.append(self._objects[watcher])

    def cuGraphDestroy(self, graph):
        for watcher in self._objects.pop(graph).watchers:
            watcher()


def _bytes_at(address):
    """The `bytes` whose data starts here, since a pointer alone does not tell their length."""
    return ctypes.cast(address - b"".__sizeof__() + 1, ctypes.py_object).value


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
            new = alpha * (left.astype(wide) @ right.astype(wide)) if alpha else 0
            result[...] = new + old

        self._driver.submit(self._stream, multiply)
        return 0
