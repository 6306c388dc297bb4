"""The `Scaler` of a GPU. It queues kernels, and waits only when it is asked what they found."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.fast_paths import address_of
from einfold.executor.cuda.launches import launcher
from einfold.executor.cuda.libraries import call_driver
from einfold.executor.cuda.source import RESCALE_THREADS, rescale_source
from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cuda.lower import MOST_ADDRESSES
from einfold.planner.dtypes import DType

_WHOLE, _MEASURE, _SHIFT = range(3)
_STRIP = 2**14  # Real numbers. One block gets through these in about the time of a launch.
_MOST_STRIPS = 512  # About as many blocks as the largest GPUs run at once.


class CudaScaler:
    def __init__(self, device: Device, dtype: DType, count: int) -> None:
        self._device, self._real = device, np.finfo(dtype).dtype
        self._parts = dtype.itemsize // self._real.itemsize
        self._memory = device.allocate((count + 2 * _MOST_STRIPS) * self._real.itemsize)
        self._of_strips = self._memory.ptr + count * self._real.itemsize
        self._count = 0
        with device.current() as stream:
            self._stream = stream.ptr

    def rescale(self, array: Array, ceiling: int) -> None:
        address, length = address_of(array), array.shape[0] * self._parts
        if length <= _STRIP:
            self._launch(_WHOLE, ceiling, address, length, length, [address])
        else:
            strip = round_up(divide_up(length, _MOST_STRIPS), _STRIP)
            for phase in (_MEASURE, _SHIFT):
                self._launch(phase, ceiling, address, strip, length, [])
        self._count += 1

    def copy_rows(self, sources: Sequence[Array], matrix: Array) -> None:
        length, addresses = matrix.shape[1] * self._parts, list(map(address_of, sources))
        for first in range(0, len(addresses), MOST_ADDRESSES):
            some = addresses[first : first + MOST_ADDRESSES]
            target = address_of(matrix) + first * length * self._real.itemsize
            self._launch(_WHOLE, 0, target, length, length * len(some), some)
            self._count += len(some)

    def largest(self) -> Array:
        found = np.empty(self._count, self._real)
        arguments = found.ctypes.data, self._memory.ptr, found.nbytes, self._stream
        call_driver("cuMemcpyDtoHAsync", *arguments)
        call_driver("cuStreamSynchronize", self._stream)
        return found

    def _launch(
        self, phase: int, ceiling: int, target: int, strip: int, length: int, sources: list[int]
    ) -> None:
        found = self._memory.ptr + self._count * self._real.itemsize
        blocks = divide_up(length, strip)
        fields = phase, ceiling, target, strip, length, found, self._of_strips, blocks
        layout = f"{len(fields) + len(sources)}q{8 * (MOST_ADDRESSES - len(sources))}x"
        launch = _launcher(self._device, self._real, blocks)
        launch(self._stream, struct.pack(layout, *fields, *sources))


@lru_cache(maxsize=256)
def _launcher(device: Device, real: DType, blocks: int) -> Callable[[int, bytes], None]:
    function = device.functions.get(rescale_source(real.itemsize))
    return launcher(function, blocks, RESCALE_THREADS, 0, early=False)
