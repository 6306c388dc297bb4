"""Transfers between the host and a GPU that overlap each other and the kernels.

A GPU copies by itself only from and to pinned memory. Any other array goes through a ring of pinned
blocks. A second thread fills those ahead of the loops, a second stream uploads them, and meanwhile
the chunk before is multiplied.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from math import prod
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from einfold.cache import MIB
from einfold.executor.backend import Array, Backend
from einfold.executor.slices.host_copies import copy_on_all_cores
from einfold.executor.slices.transfers import Transfers
from einfold.executor.sums import combine
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, is_rounded_first

_BLOCK_BYTES = 16 * MIB  # It crosses the bus in a third of a millisecond, which hides its start.
_BLOCKS = 4  # In each direction.
_LEAST_ROW_BYTES = 1024  # Shorter rows cross the bus more slowly than staged blocks do.
_MOST_PITCH = 2**31 - 1


class _Download(NamedTuple):
    """A piece of the result that is on its way to a block, until the event."""

    block: Array
    event: Any
    piece: Array
    staged: Array
    factors: Array | None


class Streaming(Transfers):
    """Those of one run on a GPU, whose operands and result are on the host."""

    def __init__(self, promoted: DType, backend: Backend, others: Mapping[int, Array]) -> None:
        """`others` are the second buffers of the operands that have two."""
        super().__init__(promoted)
        self._cuda, self._others = backend.arrays.cuda, dict(others)
        self._kernels = self._cuda.get_current_stream()
        self._uploads = self._cuda.Stream(non_blocking=True)
        self._latest: dict[int, Array] = {}
        self._freed: dict[int, Any] = {}  # When each operand's idle buffer is no longer read.
        use_device = self._cuda.Device(backend.device).use
        self._stager, self._turn = ThreadPoolExecutor(1, "einfold-stage", use_device), Lock()
        self._unstaged: Iterator[tuple[Array, DType]] = iter(())
        self._staged: deque[Callable[[], tuple[Array, int]]] = deque()
        self._downloads: deque[_Download] = deque()
        self._upload_blocks: list[Array] = []  # Else CuPy could lend one out while it is read.

    def expect(self, chunks: Iterable[tuple[Array, DType]]) -> None:
        self._unstaged = (
            (chunk[index], dtype)
            for chunk, dtype in chunks
            if not self._pinned_rows(chunk, dtype)
            for index in _pieces(chunk.shape, dtype)
        )
        for _ in range(_BLOCKS):
            self._stage_next(None, None)

    def fill(self, number: int, chunk: Array, buffer: Array) -> Array:
        queued = self._kernels.record()
        self._uploads.wait_event(self._freed.get(number, queued))
        if number in self._others:
            buffer = self._others[number] if self._latest.get(number) is buffer else buffer
            self._latest[number], self._freed[number] = buffer, queued
        address, runtime = buffer.data, self._cuda.runtime
        if rows := self._pinned_rows(chunk, buffer.dtype):
            pitch, width, height = rows
            places = address.ptr, width, chunk.ctypes.data, pitch
            runtime.memcpy2DAsync(*places, width, height, runtime.memcpyDefault, self._uploads.ptr)
            uploaded = self._uploads.record()
        for _ in () if rows else _pieces(chunk.shape, buffer.dtype):
            block, nbytes = self._staged.popleft()()
            address.copy_from_host_async(block.ctypes.data, nbytes, self._uploads)
            self._stage_next(block, uploaded := self._uploads.record())
            address = address + nbytes
        self._kernels.wait_event(uploaded)
        return buffer[: chunk.size]

    def deliver(self, total: Array, block: Array, factors: Array | None, spare: Array) -> None:
        address, runtime = total.data, self._cuda.runtime
        if factors is None and (rows := self._pinned_rows(block, total.dtype)):
            pitch, width, height = rows
            places = block.ctypes.data, pitch, address.ptr, width
            runtime.memcpy2DAsync(*places, width, height, runtime.memcpyDefault, self._kernels.ptr)
            return
        for index in _pieces(total.shape, total.dtype):
            pinned = self._new_block() if len(self._downloads) < _BLOCKS else self._finish_oldest()
            staged = np.ndarray((piece := block[index]).shape, total.dtype, pinned)
            address.copy_to_host_async(staged.ctypes.data, staged.nbytes, self._kernels)
            event = self._kernels.record()
            self._downloads.append(_Download(pinned, event, piece, staged, factors))
            address = address + staged.nbytes

    def wait(self) -> None:
        while self._downloads:
            self._finish_oldest()
        self._kernels.synchronize()

    def close(self) -> None:
        self._stager.shutdown(cancel_futures=True)
        self._uploads.synchronize()
        self._kernels.synchronize()

    def _stage_next(self, block: Array | None, uploaded: Any) -> None:
        """Have the next piece copied to a new block, or to one that is free after an event."""
        if (unstaged := next(self._unstaged, None)) is not None:
            if block is None:
                self._upload_blocks.append(block := self._new_block())
            stage = partial(self._stage, *unstaged, block, uploaded)
            # A library that reads from a disk may be unsafe in threads, or locked by the caller.
            is_in_memory = isinstance(unstaged[0], np.ndarray)
            self._staged.append(self._stager.submit(stage).result if is_in_memory else stage)

    def _stage(self, piece: Array, dtype: DType, block: Array, uploaded: Any) -> tuple[Array, int]:
        if uploaded:
            uploaded.synchronize()
        staged = np.ndarray(piece.shape, dtype, block)
        if not (self._is_ready(piece, dtype) and copy_on_all_cores(piece, staged, self._turn)):
            with np.errstate(all="ignore"):
                self.write(piece, staged)
        return block, staged.nbytes

    def _finish_oldest(self) -> Array:
        """Put a piece in the result. Returns the block that it came through."""
        block, event, piece, staged, factors = self._downloads.popleft()
        event.synchronize()
        if factors is not None:
            combine(piece, staged, factors)
        elif not copy_on_all_cores(staged, piece, self._turn):
            piece[...] = staged
        return block

    def _new_block(self) -> Array:
        memory = self._cuda.alloc_pinned_memory(_BLOCK_BYTES)
        return np.frombuffer(memory, np.uint8, _BLOCK_BYTES)

    def _is_ready(self, array: Array, dtype: DType) -> bool:
        """Whether its bytes are in memory, and are those that a buffer of this dtype takes."""
        is_same = isinstance(array, np.ndarray) and array.dtype == dtype
        return is_same and not is_rounded_first(dtype, self._promoted, dtype)

    def _pinned_rows(self, array: Array, dtype: DType) -> tuple[int, int, int] | None:
        """`_as_rows`, if the GPU can copy the array by itself."""
        if not self._is_ready(array, dtype):
            return None
        runtime = self._cuda.runtime
        ends = np.lib.array_utils.byte_bounds(array)
        kinds = (runtime.pointerGetAttributes(at).type for at in (ends[0], ends[1] - 1))
        return _as_rows(array) if all(kind == runtime.memoryTypeHost for kind in kinds) else None


def _as_rows(array: Array) -> tuple[int, int, int] | None:
    """The array in C order as evenly spaced rows: their pitch and width in bytes, and count."""
    axes = [each for each in zip(array.shape, array.strides) if each[0] > 1]
    width, height = array.itemsize, 1
    while axes and axes[-1][1] == width:
        width *= axes.pop()[0]
    pitch = axes[-1][1] if axes else width
    while axes and axes[-1][1] == pitch * height:
        height *= axes.pop()[0]
    return (
        (pitch, width, height)
        if not axes and _LEAST_ROW_BYTES <= width <= pitch <= _MOST_PITCH
        else None
    )


def _pieces(shape: Shape, dtype: DType) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into stretches of C order, each of which fits a block."""
    most = _BLOCK_BYTES // dtype.itemsize
    if prod(shape) <= most:
        yield (...,)
        return
    axis = next(at for at in range(len(shape)) if prod(shape[at + 1 :]) <= most)
    rows = most // prod(shape[axis + 1 :])
    for *outer, start in product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        yield (*outer, slice(start, start + rows))
