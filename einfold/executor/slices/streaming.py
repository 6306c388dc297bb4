"""Transfers between the host and a GPU that overlap each other and the kernels.

A GPU copies by itself only from pinned memory. Unless a chunk is there already, the host's cores
copy each piece of it to one of a ring of pinned blocks. A second stream uploads it. The host runs
ahead: it stages one chunk while the last is uploaded and the one before is multiplied.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from einfold.cache import MIB, cached
from einfold.executor.backend import Array, ArrayForm, Backend, Runner
from einfold.executor.backends import get_backend
from einfold.executor.slices.transfers import Transfers
from einfold.executor.sums import combine
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, is_numpy_only, is_rounded_first
from einfold.planner.lowering import Problem
from einfold.planner.passes.commands import View, copy_problem

_BLOCK_BYTES = 16 * MIB  # It crosses the bus in a third of a millisecond, which hides its start.
_BLOCKS = 4  # In each direction.
_BYTES_WORTH_ALL_CORES = MIB // 4
_LEAST_ROW_BYTES = 1024  # Shorter rows cross the bus more slowly than staged blocks do.
_MOST_PITCH = 2**31 - 1


class Streaming(Transfers):
    """Those of one run on a GPU, whose operands and result are on the host."""

    def __init__(self, promoted: DType, backend: Backend, others: Mapping[int, Array]) -> None:
        """`others` are the second buffers of the operands that have two."""
        super().__init__(promoted)
        self._cuda, self._others = backend.arrays.cuda, dict(others)
        self._kernels = self._cuda.get_current_stream()
        self._uploads = self._cuda.Stream(non_blocking=True)
        self._up, self._down = _Ring(self._cuda), _Ring(self._cuda)
        runtime = self._cuda.runtime
        self._copy_rows, self._either_way = runtime.memcpy2DAsync, runtime.memcpyDefault
        self._latest: dict[int, Array] = {}
        self._freed: dict[int, Any] = {}  # When each operand's idle buffer is no longer read.

    def fill(self, number: int, chunk: Array, buffer: Array) -> Array:
        queued = self._kernels.record()
        self._uploads.wait_event(self._freed.get(number, queued))
        if number in self._others:
            buffer = self._others[number] if self._latest.get(number) is buffer else buffer
            self._latest[number], self._freed[number] = buffer, queued
        if rows := self._pinned_rows(chunk, buffer.dtype):
            pitch, width, height = rows
            places = buffer.data.ptr, width, chunk.ctypes.data, pitch
            self._copy_rows(*places, width, height, self._either_way, self._uploads.ptr)
            self._kernels.wait_event(self._uploads.record())
        else:
            self._kernels.wait_event(self._upload_in_pieces(chunk, buffer))
        return buffer[: chunk.size]

    def deliver(self, total: Array, block: Array, factors: Array | None, spare: Array) -> None:
        address = total.data
        if factors is None and (rows := self._pinned_rows(block, total.dtype)):
            pitch, width, height = rows
            places = block.ctypes.data, pitch, address.ptr, width
            self._copy_rows(*places, width, height, self._either_way, self._kernels.ptr)
            return
        for index in _pieces(total.shape, _BLOCK_BYTES // total.itemsize):
            piece = block[index]
            staged = self._down.take(piece.shape, total.dtype)
            address.copy_to_host_async(staged.ctypes.data, staged.nbytes, self._kernels)
            self._down.lend(self._kernels.record(), partial(_put, staged, piece, factors))
            address = address + staged.nbytes

    def wait(self) -> None:
        self._down.drain()
        self._kernels.synchronize()

    def close(self) -> None:
        self._uploads.synchronize()
        self._kernels.synchronize()

    def _upload_in_pieces(self, chunk: Array, buffer: Array) -> Any:
        """Returns the event at which the last has arrived."""
        address, dtype = buffer.data, buffer.dtype
        for index in _pieces(chunk.shape, _BLOCK_BYTES // dtype.itemsize):
            piece = chunk[index]
            staged = self._up.take(piece.shape, dtype)
            if not (self._is_ready(piece, dtype) and _copy_on_all_cores(piece, staged)):
                self.write(piece, staged)
            address.copy_from_host_async(staged.ctypes.data, staged.nbytes, self._uploads)
            self._up.lend(uploaded := self._uploads.record())
            address = address + staged.nbytes
        return uploaded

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


class _Ring:
    """Pinned blocks, which are used in turn."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._lent: deque[tuple[Array, Any, Callable[[], None] | None]] = deque()

    def take(self, shape: Shape, dtype: DType) -> Array:
        """An array in a block that the GPU no longer uses."""
        if len(self._lent) < _BLOCKS:
            memory = self._cuda.alloc_pinned_memory(_BLOCK_BYTES)
            self._taken = np.frombuffer(memory, np.uint8, _BLOCK_BYTES)
        else:
            self._taken = self._reclaim()
        return np.ndarray(shape, dtype, self._taken)

    def lend(self, event: Any, then: Callable[[], None] | None = None) -> None:
        """The GPU has the block that was taken until the event. `then` runs before its next use."""
        self._lent.append((self._taken, event, then))

    def drain(self) -> None:
        while self._lent:
            self._reclaim()

    def _reclaim(self) -> Array:
        block, event, then = self._lent.popleft()
        event.synchronize()
        if then:
            then()
        return block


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


def _pieces(shape: Shape, most: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into stretches of C order, of at most so many elements."""
    if prod(shape) <= most:
        yield (...,)
        return
    axis = next(at for at in range(len(shape)) if prod(shape[at + 1 :]) <= most)
    rows = most // prod(shape[axis + 1 :])
    for *outer, start in product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        yield (*outer, slice(start, start + rows))


def _put(staged: Array, block: Array, factors: Array | None) -> None:
    if factors is not None:
        combine(block, staged, factors)
    elif not _copy_on_all_cores(staged, block):
        block[...] = staged


def _copy_on_all_cores(source: Array, target: Array) -> bool:
    """One core copies at a fifth of the bus's speed. Returns whether the CPU's kernels took it."""
    dtype = target.dtype
    is_readable = (x.dtype == dtype and x.flags.aligned for x in (source, target))
    if target.size * dtype.itemsize < _BYTES_WORTH_ALL_CORES or not all(is_readable):
        return False
    runner = _copier(*(ArrayForm(x.shape, x.strides, dtype) for x in (source, target)))
    if runner:
        runner.run([source], target)
    return bool(runner)


@cached(MIB, lambda runner, *_: runner.nbytes if runner else 0)
def _copier(source: ArrayForm, target: ArrayForm) -> Runner | None:
    cpu, dtype = get_backend("cpu"), target.dtype
    if not dtype.isnative or is_numpy_only(dtype) or cpu.storage_dtype(dtype) != dtype:
        return None
    if any(stride % dtype.itemsize for stride in (*source.strides, *target.strides)):
        return None
    read, written = (
        View(0, dtype, 0, form.shape, tuple(stride // dtype.itemsize for stride in form.strides))
        for form in (source, target)
    )
    return cpu.load(
        cpu.lower(copy_problem(read, written, Problem((), (), (), dtype, None, "highest")))
    )
