"""What the contractions on one GPU share: its context, its kernels, cuBLAS and recorded graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from typing import Any

import cupy

from einfold.errors import OutOfMemoryError
from einfold.executor.cuda.compiler import Functions
from einfold.executor.cuda.cublas import Cublas
from einfold.executor.cuda.graphs import Graphs
from einfold.executor.cuda.libraries import call_driver
from einfold.planner.cuda.cost import Gpu
from einfold.planner.render import format_bytes

_SHARE_FOR_GRAPHS = 8  # Graphs hold on to their workspaces, up to an eighth of the memory.


class Device:
    def __init__(self, number: int) -> None:
        self.number = number
        facts = cupy.cuda.runtime.getDeviceProperties(number)
        self.capacity: int = facts["totalGlobalMem"]
        self.gpu = Gpu(
            (facts["major"], facts["minor"]),
            facts["multiProcessorCount"],
            facts["sharedMemPerBlockOptin"],
            facts["l2CacheSize"],
        )
        self.functions = Functions(self.gpu)
        self.cublas = Cublas()
        self.graphs = Graphs(self.capacity // _SHARE_FOR_GRAPHS)
        handle, self._context = c_int(), c_void_p()
        call_driver("cuDeviceGet", byref(handle), number)
        call_driver("cuDevicePrimaryCtxRetain", byref(self._context), handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's GPU, for CuPy and for the driver."""
        with cupy.cuda.Device(self.number):
            call_driver("cuCtxSetCurrent", self._context)
            yield

    def allocate(self, nbytes: int) -> Any:
        """Memory from CuPy's allocator, for use on the current stream."""
        try:
            return cupy.cuda.alloc(nbytes)
        except MemoryError as error:
            if self.graphs.shrink():
                return self.allocate(nbytes)
            raise OutOfMemoryError(
                f"out of memory: GPU {self.number} has no room for {format_bytes(nbytes)}. {error}"
            ) from None

    def upload(self, data: bytes) -> Any:
        """A copy on the GPU that any stream may read, for as long as it is referred to."""
        memory = cupy.cuda.Memory(len(data))  # Not pooled: freeing it waits for its readers.
        stream = cupy.cuda.Stream(non_blocking=True)
        call_driver(
            "cuMemcpyHtoDAsync_v2",
            c_void_p(memory.ptr),
            data,
            c_void_p(len(data)),
            c_void_p(stream.ptr),
        )
        stream.synchronize()
        return memory
