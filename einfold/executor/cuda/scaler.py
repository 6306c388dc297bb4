"""Scaling by powers of two on a GPU: of single arrays, and between the launches of a list."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfold.executor.backend import Array, ArrayForm, dense_form
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.factors import NO_FACTORS
from einfold.executor.cuda.fast_paths import address_of
from einfold.executor.cuda.launches import bind_rescale
from einfold.executor.cuda.libraries import call_driver
from einfold.executor.cuda.runner import CudaRunner
from einfold.planner.cuda.launch_list import LaunchList, Place
from einfold.planner.cuda.rescale import MOST_STRIPS, rescales
from einfold.planner.dtypes import DType


class CudaScaler:
    """A `Scaler`. It queues kernels, and waits only when it is asked what they found."""

    def __init__(self, device: Device, dtype: DType, count: int) -> None:
        self._device, self._real = device, np.finfo(dtype).dtype
        self._parts = dtype.itemsize // self._real.itemsize
        self._memory = device.allocate((count + 2 * MOST_STRIPS) * self._real.itemsize)
        self._of_strips = self._memory.ptr + count * self._real.itemsize
        self._count = 0
        with device.current() as stream:
            self._stream = stream.ptr

    def rescale(self, array: Array, ceiling: int) -> None:
        self._launch([address_of(array)], [address_of(array)], array.shape[0], ceiling)

    def copy_rows(self, sources: Sequence[Array], matrix: Array) -> None:
        rows = [address_of(matrix) + at * matrix.strides[0] for at in range(len(sources))]
        self._launch(list(map(address_of, sources)), rows, matrix.shape[1], 0)

    def largest(self) -> Array:
        return _download(self._memory.ptr, self._count, self._real, self._stream)

    def _launch(self, sources: list[int], targets: list[int], elements: int, ceiling: int) -> None:
        lengths = [elements * self._parts] * len(sources)
        positions = range(self._count, self._count + len(sources))
        for kernel, taken in rescales(self._real.itemsize, ceiling, lengths, positions):
            addresses = [each[at] for each in (sources, targets) for at in taken]
            places = [Place(0, at) for at in (*addresses, self._memory.ptr, self._of_strips)]
            bind_rescale(kernel, places, self._device)(self._stream, [0], NO_FACTORS)
        self._count += len(sources)


class RescalingLaunches:
    """A `RescalingWay` that is one launch list, with `count` tensors to rescale."""

    def __init__(self, launch_list: LaunchList, device: Device, dtype: DType, count: int) -> None:
        self._device, self._runner = device, CudaRunner(launch_list, device, False)
        self._largest = dense_form((count,), np.finfo(dtype).dtype)
        self.nbytes, self.specialise = self._runner.nbytes, self._runner.specialise

    def run(self, operands: Sequence[Array], result: Array, stream: Any = None) -> Array:
        if stream is None:
            with self._device.current() as current:
                return self.run(operands, result, current)
        self._runner.run_on(stream, [*operands, largest := self._new_largest()], result)
        return self._read(largest, stream)

    def fast_path(
        self, operands: Sequence[ArrayForm], result: ArrayForm
    ) -> Callable[[Sequence[Array]], tuple[Array, Array] | None]:
        """From a call's operands to its result and what `run` returns, if it has these forms."""
        path = self._runner.fast_path([*operands, self._largest], (), result, False)
        number, cuda = self._device.number, self._device.cupy.cuda
        assert path

        def run_if_same(arrays: Sequence[Array]) -> tuple[Array, Array] | None:
            if cuda.runtime.getDevice() != number:
                return None
            if (made := path((*arrays, largest := self._new_largest()), None)) is None:
                return None
            return made, self._read(largest, cuda.get_current_stream(number))

        return run_if_same

    def _new_largest(self) -> Array:
        shape, strides, dtype = self._largest
        memory = self._device.allocate(shape[0] * dtype.itemsize)
        return self._device.cupy.ndarray(shape, dtype, memory, strides)

    def _read(self, largest: Array, stream: Any) -> Array:
        return _download(largest.data.ptr, largest.shape[0], largest.dtype, stream.ptr)


def _download(address: int, count: int, dtype: DType, stream: int) -> Array:
    found = np.empty(count, dtype)
    call_driver("cuMemcpyDtoHAsync", found.ctypes.data, address, found.nbytes, stream)
    call_driver("cuStreamSynchronize", stream)
    return found
