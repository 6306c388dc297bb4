"""What the contractions on one GPU share: its context, its memory, kernels, cuBLAS and graphs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

from einfold.cache import on_release
from einfold.errors import OutOfMemoryError
from einfold.executor.cuda.background import Background
from einfold.executor.cuda.captures import Captures
from einfold.executor.cuda.context import Context, UnpooledMemory
from einfold.executor.cuda.cublas import Cublas
from einfold.executor.cuda.functions import Functions
from einfold.executor.cuda.graphs import ReplayCache
from einfold.executor.cuda.libraries import call_driver, new_stream
from einfold.planner.cuda.cost import Gpu
from einfold.planner.render import format_bytes

_Memory = TypeVar("_Memory")


class Device:
    """One GPU. It lasts as long as the process."""

    def __init__(self, number: int, cupy: ModuleType) -> None:
        self.number, self.cupy = number, cupy
        facts = cupy.cuda.runtime.getDeviceProperties(number)
        self.capacity: int = facts["totalGlobalMem"]
        self.gpu = Gpu(
            (facts["major"], facts["minor"]),
            facts["multiProcessorCount"],
            facts["sharedMemPerBlockOptin"],
            facts["l2CacheSize"],
        )
        self.context = Context(number)
        self.functions = Functions(self.gpu, self.context)
        self.planning = Background("einfold-specialise", 1)
        self.cublas = Cublas(self.context)
        self.replays = ReplayCache()
        self.captures = Captures()
        with self.context.outside_capture():
            self._upload_stream = new_stream()
        on_release(self.replays.clear)  # A background thread may keep their owner alive.
        on_release(self.captures.drop_ended)

    @contextmanager
    def current(self) -> Iterator[Any]:
        """Make this the calling thread's GPU, for CuPy and for the driver. It gives the stream."""
        with self.cupy.cuda.Device(self.number):
            call_driver("cuCtxSetCurrent", self.context.handle)
            yield self.cupy.cuda.get_current_stream()

    def allocate(self, nbytes: int) -> Any:
        """Memory from CuPy's current allocator, for use on the current stream."""
        try:
            return self.cupy.cuda.alloc(nbytes)
        except MemoryError:
            return self._after_making_room(self.cupy.cuda.alloc, nbytes)

    def upload(self, data: bytes) -> UnpooledMemory:
        """A copy that any stream may read at once. It waits for no work of the caller's."""
        memory, stream = self.allocate_unpooled(len(data)), self._upload_stream
        with self.context.outside_capture():
            call_driver("cuMemcpyHtoDAsync", memory.ptr, data, len(data), stream)
            call_driver("cuStreamSynchronize", stream)
        return memory

    @contextmanager
    def making_constants(self) -> Iterator[None]:
        """The arrays that are made within it may afterwards be read on any stream."""
        cuda = self.cupy.cuda

        def allocate(nbytes: int) -> Any:
            owner = self.allocate_unpooled(nbytes)
            return cuda.MemoryPointer(cuda.UnownedMemory(owner.ptr, nbytes, owner, self.number), 0)

        with self.current() as stream, cuda.using_allocator(allocate):
            yield
            if not stream.is_capturing():
                stream.synchronize()

    def free_bytes(self) -> int:
        """What a call can allocate, with the blocks that CuPy and PyTorch hold but do not use."""
        with self.current():
            pool = self.cupy.get_default_memory_pool()
            free: int = self.cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            if torch := _torch_if_on_a_gpu():
                free += torch.cuda.memory_reserved(self.number)
                free -= torch.cuda.memory_allocated(self.number)
            return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def empty_pools(self) -> None:
        """Hand the blocks that CuPy and PyTorch do not use back to the driver."""
        with self.current():
            self.cupy.get_default_memory_pool().free_all_blocks()
        if torch := _torch_if_on_a_gpu():
            torch.cuda.empty_cache()

    def allocate_unpooled(self, nbytes: int) -> UnpooledMemory:
        """Memory from the driver, which belongs to no stream and to no library's allocator."""
        try:
            return UnpooledMemory(self.context, nbytes)
        except MemoryError:
            return self._after_making_room(lambda n: UnpooledMemory(self.context, n), nbytes)

    def _after_making_room(self, allocate: Callable[[int], _Memory], nbytes: int) -> _Memory:
        self.replays.clear()
        self.captures.drop_ended()
        self.empty_pools()
        try:
            return allocate(nbytes)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"out of memory: GPU {self.number} has no room for {format_bytes(nbytes)}. {error}"
            ) from None


def _torch_if_on_a_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None
