"""A GPU for machines without one: the real kernels, compiled as C++, and cuBLAS in NumPy."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfold.executor.cuda import cublas, launches
from einfold.executor.cuda.source import _read
from einfold.planner.cuda.commands import join
from einfold.planner.cuda.cost import H100
from einfold.planner.cuda.lower import lower
from einfold.planner.dtypes import read_dtype

_HARDWARE = Path(__file__).with_name("emulated_hardware.h").read_text()
# Python's memory is aligned to 16 bytes, so the sanitizer traps where a GPU would.
_COMPILE = """g++ -std=c++17 -w -shared -fPIC -fno-gnu-unique
    -fsanitize=alignment -fsanitize-undefined-trap-on-error"""


@cache
def compile_for_cpu(source):
    text = source.text().replace(_read("hardware.cuh"), _HARDWARE) + "ENTRY"
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        command = [*_COMPILE.split(), "-x", "c++", "-", "-o", file.name]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(file.name).launch


def _launcher(function, blocks, threads, shared_bytes, early):
    return lambda stream, argument: function(blocks, threads, shared_bytes, argument)


class NumpyBlas:
    """The calls of cuBLAS that einfold makes, as its manual defines them."""

    def __getattr__(self, name):
        return lambda *arguments: 0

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
        matrices(*c, m, n)[...] = left.astype(wide) @ right.astype(wide)
        return 0


class EmulatedBackend:
    """Lowers for an H100, and runs the launches one by one on NumPy's arrays."""

    name, device, arrays, capacity, gpu = "cuda", None, np, 2**32, H100

    def __init__(self, monkeypatch):
        monkeypatch.setattr(launches, "launcher", _launcher)
        monkeypatch.setattr(cublas, "toolkit", lambda name: NumpyBlas())
        self.functions = SimpleNamespace(get=lambda all: {n: compile_for_cpu(n) for n in all})
        self.cublas = cublas.Cublas()
        self.general = False
        self.programs = []

    def storage_dtype(self, dtype):
        return dtype

    def lower(self, problem):
        return lower(problem, self.gpu)

    def join(self, schedule):
        return join(schedule, self.gpu)

    def upload(self, data):
        array = np.frombuffer(data, np.uint8).copy()
        return SimpleNamespace(ptr=array.ctypes.data, array=array)

    def load(self, schedule):
        self.programs.append(schedule.code)
        return SimpleNamespace(
            run=lambda *arrays: self._run(schedule.code, *arrays),
            fast_path=lambda *forms: None,
            nbytes=0,
        )

    def _run(self, program, operands, result):
        workspace = self.upload(b"\xff" * program.workspace_bytes)
        addresses = [array.ctypes.data for array in (*operands, result)] + [workspace.ptr]
        variant = frozenset(slot for slot, address in enumerate(addresses) if address % 16)
        bound = launches.bind_program(program, "general" if self.general else variant, self)
        if program.graphed:
            table = self.upload(bytes(8 * program.slots))
            launches.bind_address_writer(program.slots, self)(0, table.ptr, addresses)
            slots = [~(table.ptr + 8 * slot) for slot in range(program.slots - 1)] + [
                workspace.ptr,
                table.ptr,
            ]
            for at in latest_first(program.launches[: program.graphed]):
                bound[at](0, slots)
        for launch in bound[program.graphed :]:
            launch(0, addresses)


def latest_first(graph):
    """An order that respects the stated dependencies and no others."""
    order = []
    while len(order) < len(graph):
        ready = (n for n, each in enumerate(graph) if n not in order and {*each.after} <= {*order})
        order.append(max(ready))
    return order
